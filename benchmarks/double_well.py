"""The double well of Wu, Köhler and Noé (2020): their four flows, and our recipe.

Run with ``python -m benchmarks.double_well``. Every flow takes 300 steps on the data loss, then
300 on an equal mix with the energy loss, at batch size 128.
"""

import argparse
import math
import time

import torch

from benchmarks.timing import on_each_core
from pyro_snf import SNF, Metropolis, MetropolisKernel, annealed_flow, coupling_block, train
from pyro_snf.recipes import standard_normal

DRAWS = 100_000
EDGES = torch.linspace(-2.5, 2.5, 31, dtype=torch.float64)
GRID = torch.linspace(-5, 5, 200_001, dtype=torch.float64)


def log_well(x):
    return -(x**4) + 6 * x**2 + x / 2


def target(x):
    return log_well(x[..., 0]) - x[..., 1] ** 2 / 2


MASS = log_well(GRID).softmax(0)
LOG_Z = log_well(GRID).logsumexp(0).item() + math.log((GRID[1] - GRID[0]) * math.sqrt(2 * math.pi))


def published(kind, metropolis):
    """Three blocks of two couplings, with 20 moves before the first and after each."""
    layers = []
    for index, beta in enumerate((0.0, 0.0, 0.5, 1.0)):
        if index:
            layers.append(coupling_block(2, kind=kind))
        if metropolis:
            layers.append(Metropolis(0.25, 20, beta).requires_grad_(metropolis == "learnt"))
    return SNF(standard_normal(2), layers, target)


FLOWS = {
    "RealNVP": lambda: published("affine", None),
    "RealNVP + Metropolis": lambda: published("affine", "fixed"),
    "RealNVP + Metropolis, learnt steps": lambda: published("affine", "learnt"),
    "splines": lambda: published("spline", None),
    "splines + Metropolis": lambda: published("spline", "fixed"),
    "annealed_flow": lambda: annealed_flow(2, target),
    "exact draws": None,
}


def biased_data():
    """Metropolis chains, half started in each well. Few cross, so the shares are wrong."""
    x = torch.zeros(10_000, 2)
    x[::2, 0], x[1::2, 0] = -1.7, 1.7
    for _ in range(200):
        x = MetropolisKernel(x, target, 0.3).sample()
    return x


def free_energy(x, weights):
    """Minus the log mass of each bin. An empty bin is given half a draw."""
    mass = torch.histogram(x, EDGES, weight=weights).hist
    return -torch.where(mass > 0, mass, 0.5 / len(x)).log()


def run(name, seed):
    torch.manual_seed(seed)
    start = time.perf_counter()
    if FLOWS[name] is None:
        x = GRID[torch.multinomial(MASS, DRAWS, replacement=True)]
        log_weights = torch.full_like(x, LOG_Z)
    else:
        data, flow = biased_data(), FLOWS[name]()
        options = {"steps": 300, "progress": False}
        if name != "annealed_flow":
            options["optimizer"] = torch.optim.Adam(flow.parameters(), 0.005, fused=True)
        train(flow, data, **options)
        train(flow, data, reverse_weight=0.5, **options)
        with torch.no_grad():
            path = flow.push(DRAWS)
        x, log_weights = path.value[:, 0].double(), (target(path.value) - path.log_density).double()
    weights = log_weights.softmax(0)
    return {
        "profile": free_energy(x, weights) - free_energy(GRID, MASS),
        "log Z": log_weights.logsumexp(0) - math.log(DRAWS) - LOG_Z,
        "mass": weights[x > 0].sum() - MASS[GRID > 0].sum(),
        "ESS": 1 / weights.square().sum() / DRAWS,
        "seconds": torch.tensor(time.perf_counter() - start),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flows", nargs="*", default=list(FLOWS))
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    print(f"{'':36}free energy  worst log Z  worst P(x1 > 0)   ESS  seconds")
    results = on_each_core(run, [(name, s) for name in args.flows for s in range(args.seeds)])
    for name in args.flows:
        runs = [next(results) for _ in range(args.seeds)]
        profile, log_z, mass, ess, seconds = (torch.stack([r[k] for r in runs]) for k in runs[0])
        print(
            f"{name:36}{profile.square().mean(0).sqrt().mean():11.3f}{log_z.abs().max():13.4f}"
            f"{mass.abs().max():17.4f}{ess.mean():6.2f}{seconds.mean():9.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
