"""A warm CompiledSVI step beside the eager one: eight schools, 8 underdamped steps, 64 particles.

Run with ``python -m benchmarks.compiled_step``. The compiler's cache starts empty.
"""

import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam

from benchmarks.reference_models import eight_schools_noncentered as model
from benchmarks.timing import compare, empty_compiler_cache, seconds
from pyro_snf import AutoSNF, CompiledSVI, Schedule, Underdamped

ROUNDS = 7
ARGS = (
    8,
    torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]),
    torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]),
)


def make(engine, vectorize, **options):
    guide = AutoSNF(model, lambda dim: [Underdamped(0.2, 8, Schedule(8))])
    guide(*ARGS)
    loss = Trace_ELBO(num_particles=64, vectorize_particles=vectorize)
    svi = engine(model, guide, Adam({"lr": 0.01}), loss, **options)
    return lambda: svi.step(*ARGS)


def main():
    torch.manual_seed(0)
    runs = {
        "SVI, vectorize_particles=True": (make(SVI, True), 10),
        "SVI, particles in turn": (make(SVI, False), 1),
        "CompiledSVI, vectorize_particles=True": (
            make(CompiledSVI, True, expected_steps=100_000),
            300,
        ),
        "CompiledSVI, default loss": (make(CompiledSVI, False, expected_steps=100_000), 300),
    }
    warm_up = {}
    for name, (step, count) in runs.items():
        with empty_compiler_cache():
            warm_up[name] = seconds(step, first := min(30, 3 * count)) * first
    compare([{name: seconds(*run) for name, run in runs.items()} for _ in range(ROUNDS)], warm_up)


if __name__ == "__main__":
    main()
