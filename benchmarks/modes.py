"""``fit`` with defaults on posteriors with many modes. Run with ``python -m benchmarks.modes``."""

import argparse
import time

import pyro
import pyro.distributions as dist
import torch

from benchmarks import double_well
from benchmarks.timing import on_each_core
from pyro_snf import fit

DRAWS = 8000


def anywhere(dim):
    return pyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (dim,)))


def forty_gaussians():
    """Gives the model, its log evidence, and the errors of its modes' masses in some draws."""
    means = 80 * torch.rand(40, 2) - 40
    modes = dist.Normal(means, 1.313).to_event(1)

    def errors(draws):
        return modes.log_prob(draws["x"][:, None]).softmax(-1).mean(0) - 1 / 40

    mixture = dist.MixtureSameFamily(dist.Categorical(torch.ones(40)), modes)
    return lambda: pyro.sample("x", mixture), 0.0, errors


def many_well():
    def model():
        pyro.factor("energy", double_well.target(anywhere(32).reshape(16, 2)).sum())

    def errors(draws):
        right = double_well.MASS[double_well.GRID > 0].sum()
        return (draws["x"][:, ::2] > 0).double().mean(0) - right

    return model, 16 * double_well.LOG_Z, errors


def two_signs():
    """Three squares are observed, which leaves eight modes."""

    def model():
        with pyro.plate("coordinates", 3):
            x = pyro.sample("x", dist.Normal(0.0, 3.0))
            pyro.sample("square", dist.Normal(x**2, 0.5), obs=torch.tensor(9.0))

    return model, 3 * -3.6140, lambda draws: (draws["x"] > 0).double().mean(0) - 0.5


def six_labellings():
    y = torch.tensor([-4.0, 0.0, 5.0]).repeat(30) + torch.randn(90)

    def model():
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("components", 3):
            means = pyro.sample("means", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            k = pyro.sample("k", dist.Categorical(weights))
            pyro.sample("y", dist.Normal(means[k], 1.0), obs=y)

    def errors(draws):
        first, second, third = draws["means"].argsort(-1).T
        return (2 * first + (second > third)).bincount(minlength=6) / DRAWS - 1 / 6

    return model, float("nan"), errors


TARGETS = {make.__name__: make for make in (two_signs, forty_gaussians, many_well, six_labellings)}


def run(name, seed):
    torch.manual_seed(seed)
    model, log_evidence, errors = TARGETS[name]()
    start = time.perf_counter()
    result = fit(model, seed=seed, progress=False)
    seconds, error = time.perf_counter() - start, errors(result.sample(DRAWS)).abs().max()
    verdict = "ok" if result.diagnostics.ok else result.diagnostics.problems[0]
    return f"{error:11.4f}{result.log_evidence - log_evidence:8.3f}{seconds:6.0f}  {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    jobs = [(name, seed) for name in args.targets for seed in range(args.seeds)]
    print(f"{'':20}worst mass   log Z     s")
    for (name, seed), line in zip(jobs, on_each_core(run, jobs), strict=True):
        print(f"{name:17}{seed:2}{line}", flush=True)


if __name__ == "__main__":
    main()
