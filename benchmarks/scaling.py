"""What ten times the rows, particles or steps costs. Run with ``python -m benchmarks.scaling``.

Each run has a fresh process and all cores. Memory is the peak, less that of the imports.
"""

import argparse
import resource
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO

from benchmarks.compiled_step import ARGS
from benchmarks.large import regression
from benchmarks.reference_models import eight_schools_noncentered as schools
from benchmarks.timing import alone, empty_compiler_cache, seconds
from pyro_snf import VAE, AutoSNF, CompiledSVI, Schedule, TraceIWAE, Underdamped, fit


def fit_rows(rows):
    model = regression(rows)
    return seconds(lambda: fit(model, seed=0, progress=False), 1)


def fit_recursion(steps):
    y = torch.randn(steps).cumsum(0) / 10 + torch.randn(steps)

    def model():
        rate = pyro.sample("rate", dist.Beta(2.0, 2.0))
        noise = pyro.sample("noise", dist.HalfNormal(2.0))
        levels = [torch.tensor(0.0)]
        for value in y[:-1]:
            levels.append(levels[-1] + rate * (value - levels[-1]))
        pyro.sample("y", dist.Normal(torch.stack(levels), noise).to_event(1), obs=y)

    return seconds(lambda: fit(model, seed=0, progress=False), 1)


def draws(n):
    result = fit(schools, ARGS, seed=0, progress=False)
    return min(seconds(lambda: result.sample(n), 1) for _ in range(3))


def compiled(particles, steps):
    """The seconds until the step is native, and those of a step from then on."""
    guide = AutoSNF(schools, lambda dim: [Underdamped(0.1, steps, Schedule(steps))])
    loss = Trace_ELBO(particles)
    svi = CompiledSVI(schools, guide, pyro.optim.Adam({}), loss, expected_steps=10**7)
    with empty_compiler_cache():
        start = time.perf_counter()
        while svi.path != "native":
            svi.step(*ARGS)
    return time.perf_counter() - start, min(seconds(lambda: svi.step(*ARGS), 50) for _ in range(7))


def step_particles(particles):
    return compiled(particles, 8)[1]


def step_moves(steps):
    return compiled(64, steps)[1]


def compile_moves(steps):
    return compiled(64, steps)[0]


def iwae_particles(particles):
    vae, x = VAE(784, 50), torch.rand(20, 784).round()
    svi = CompiledSVI(vae.model, vae.guide, pyro.optim.Adam({}), TraceIWAE(particles))
    return min(seconds(lambda: svi.step(x), 10) for _ in range(5))


#: The usual size of each job.
JOBS = {
    fit_rows: 10_000,
    fit_recursion: 100,
    draws: 4000,
    step_particles: 64,
    step_moves: 8,
    compile_moves: 8,
    iwae_particles: 5,
}


def measured(job, size):
    torch.manual_seed(0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return job(size), before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[job.__name__ for job in JOBS])
    chosen = parser.parse_args().jobs
    print(f"{'':16}   size   seconds  at 10 times   ratio      GB  at 10 times   ratio")
    for job, size in JOBS.items():
        if job.__name__ in chosen:
            runs = [alone(measured, job, factor * size) for factor in (1, 10)]
            times, memories = zip(*((s, peak - before) for (s, before), peak in runs), strict=True)
            cells = [f"{a:10.3g}{b:13.3g}{b / a:8.1f}" for a, b in (times, memories)]
            print(f"{job.__name__:16}{size:7}", *cells, sep="", flush=True)


if __name__ == "__main__":
    main()
