"""A warm training step with 8 underdamped steps, beside NumPyro's ``AutoDAIS`` under ``lax.scan``.

Run with ``python -m benchmarks.dais_step``. Each run has a fresh process and all cores. Ours runs
twice: with an empty compiler cache, and with the one that it left.
"""

import argparse
import time
from functools import partial

import pyro
from pyro.infer import Trace_ELBO

from benchmarks.compiled_step import ARGS
from benchmarks.evidence_models import PYRO, logistic, numpyro_names
from benchmarks.reference_models import eight_schools_noncentered
from benchmarks.timing import alone, empty_compiler_cache, seconds, summarise
from pyro_snf import AutoSNF, CompiledSVI, Schedule, Underdamped

ROUNDS, STEPS = 5, 200


def ours(target, particles):
    sonar = target == "sonar"
    model = logistic(target, PYRO) if sonar else partial(eight_schools_noncentered, *ARGS)
    guide = AutoSNF(model, lambda dim: [Underdamped(0.2, 8, Schedule(8))])
    loss = Trace_ELBO(particles)
    svi = CompiledSVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), loss, expected_steps=100_000)
    return seconds(svi.step, 20) * 20, min(seconds(svi.step, STEPS) for _ in range(ROUNDS))


def dais(target, particles):
    import jax
    from numpyro import infer, optim

    from benchmarks.numpyro_models import eight_schools_noncentered

    schools = partial(eight_schools_noncentered, ARGS[0], *(x.numpy() for x in ARGS[1:]))
    model = logistic(target, numpyro_names()) if target == "sonar" else schools
    start = time.perf_counter()
    guide = infer.autoguide.AutoDAIS(model, K=8, base_dist="cholesky")
    svi = infer.SVI(model, guide, optim.Adam(1e-3), infer.Trace_ELBO(particles))
    state = svi.init(jax.random.key(0))
    scan = jax.jit(lambda state: jax.lax.scan(lambda s, _: svi.update(s), state, length=STEPS))
    scan = scan.lower(state).compile()
    warm_up = time.perf_counter() - start
    times = [seconds(lambda: jax.block_until_ready(scan(state)), 1) for _ in range(ROUNDS)]
    return warm_up, min(times) / STEPS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, nargs="+", default=[16, 64, 256])
    args, ratios = parser.parse_args(), []
    print(f"{'':18}step ms  cold s  cached s    GB | AutoDAIS: step ms  set-up s    GB | ratio")
    for target in ("eight schools", "sonar"):
        for particles in args.particles:
            with empty_compiler_cache():
                ((cold, _), peak), ((cached, step), _) = (
                    alone(ours, target, particles) for _ in "12"
                )
            (set_up, theirs), their_peak = alone(dais, target, particles)
            ratios.append(theirs / step)
            print(
                f"{target:14}{particles:3}{1e3 * step:8.3f}{cold:8.0f}{cached:10.0f}{peak:6.2f} |"
                f"{1e3 * theirs:18.3f}{set_up:10.0f}{their_peak:6.2f} |{ratios[-1]:6.2f}",
                flush=True,
            )
    summarise(ratios, "as fast as AutoDAIS")


if __name__ == "__main__":
    main()
