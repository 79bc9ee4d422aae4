"""A warm CompiledSVI step beside the eager one: eight schools, 8 underdamped steps, 64 particles.

Run with ``python -m benchmarks.compiled_step``. The compiler's cache starts empty.
"""

import os
import statistics
import tempfile
import time

import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam

from benchmarks.reference_models import eight_schools_noncentered as model
from pyro_snf import AutoSNF, CompiledSVI, Schedule, Underdamped

ROUNDS = 7
ARGS = (
    8,
    torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]),
    torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]),
)


def make(engine, vectorize):
    guide = AutoSNF(model, lambda dim: [Underdamped(0.2, 8, Schedule(8))])
    guide(*ARGS)
    loss = Trace_ELBO(num_particles=64, vectorize_particles=vectorize)
    return engine(model, guide, Adam({"lr": 0.01}), loss)


def seconds(svi, steps):
    start = time.perf_counter()
    for _ in range(steps):
        svi.step(*ARGS)
    return (time.perf_counter() - start) / steps


def main():
    torch.manual_seed(0)
    runs = {
        "SVI, vectorize_particles=True": (make(SVI, True), 10),
        "SVI, particles in turn": (make(SVI, False), 1),
        "CompiledSVI, vectorize_particles=True": (make(CompiledSVI, True), 300),
        "CompiledSVI, default loss": (make(CompiledSVI, False), 300),
    }
    warm_up = {}
    for name, (svi, steps) in runs.items():
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            warm_up[name] = seconds(svi, count := min(30, 3 * steps)) * count
    rounds = [{name: seconds(*run) for name, run in runs.items()} for _ in range(ROUNDS)]
    eager = next(iter(runs))
    print(f"{'':40}{'warm-up s':>10}{'step ms':>10}   times as fast as the first (range)")
    for name in runs:
        step = statistics.median(times[name] for times in rounds)
        ratios = sorted(times[eager] / times[name] for times in rounds)
        print(
            f"{name:40}{warm_up[name]:10.1f}{1e3 * step:10.3f}   "
            f"{statistics.median(ratios):.3g} ({ratios[0]:.3g} to {ratios[-1]:.3g})"
        )


if __name__ == "__main__":
    main()
