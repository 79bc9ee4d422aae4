"""The ELBO gap on non-centred eight schools after 500 stock SVI steps with one particle.

Run with ``python -m benchmarks.stock_svi``.
"""

import time

import pyro
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal
from pyro.optim import Adam

from benchmarks.compiled_step import ARGS
from benchmarks.reference_models import eight_schools_noncentered as model
from pyro_snf import AutoSNF

LOG_EVIDENCE = -31.3113
STEPS = 500


def main():
    for make in (AutoSNF, AutoIAFNormal):
        for seed in (1, 2, 3):
            pyro.clear_param_store()
            pyro.set_rng_seed(seed)
            guide = make(model)
            svi = SVI(model, guide, Adam({"lr": 0.01}), Trace_ELBO())
            start = time.perf_counter()
            for _ in range(STEPS):
                svi.step(*ARGS)
            seconds = time.perf_counter() - start
            loss = Trace_ELBO(50_000, 1, vectorize_particles=True).loss(model, guide, *ARGS)
            print(f"{make.__name__}, seed {seed}: gap {LOG_EVIDENCE + loss:.2f}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
