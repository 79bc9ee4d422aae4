"""``fit`` with defaults on large models. Run with ``python -m benchmarks.large``."""

import argparse
import resource
import time

import pyro
import pyro.distributions as dist
import torch

from benchmarks.timing import on_each_core
from pyro_snf import fit


def network():
    """5,051 weights, 200 rows."""
    x = torch.randn(200, 48)
    y = x[:, 0].sin() + x[:, 1] + 0.3 * torch.randn(200)

    def weights(name, *shape):
        return pyro.sample(name, dist.Normal(torch.zeros(shape), 1.0).to_event(len(shape)))

    def model():
        hidden = (x @ weights("w1", 48, 101) / 48**0.5 + weights("b1", 101)).tanh()
        mean = hidden @ weights("w2", 101) / 101**0.5 + weights("b2")
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(mean, 0.3), obs=y)

    return model


def hierarchy():
    """1,000 groups of 5 rows."""
    y = 1 + 0.7 * torch.randn(1000) + torch.randn(5, 1000)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread, noise = (pyro.sample(name, dist.HalfNormal(2.0)) for name in ("spread", "noise"))
        with pyro.plate("groups", 1000):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            with pyro.plate("rows", 5):
                pyro.sample("y", dist.Normal(effect, noise), obs=y)

    return model


def regression(rows=100_000):
    """10 predictors, and a subsampled plate."""
    x = torch.randn(rows, 10)
    y = x @ torch.randn(10) + torch.randn(rows)

    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(10), 1.0).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(2.0))
        with pyro.plate("rows", rows, subsample_size=256) as index:
            pyro.sample("y", dist.Normal(x[index] @ w, noise), obs=y[index])

    return model


MODELS = {make.__name__: make for make in (network, hierarchy, regression)}


def run(name):
    torch.manual_seed(0)
    model, start = MODELS[name](), time.perf_counter()
    diagnostics = fit(model, seed=0, progress=False).diagnostics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{name}: {time.perf_counter() - start:.0f} s, {peak:.2f} GB\n{diagnostics}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    for text in on_each_core(run, [(name,) for name in parser.parse_args().models]):
        print(text, flush=True)
