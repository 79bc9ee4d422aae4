"""How the gradient's signal-to-noise ratio grows with K, on Rainforth et al.'s Gaussian problem.

Run with ``python -m benchmarks.snr``. It draws ``build/snr.png``.
"""

from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from benchmarks.timing import on_each_core
from pyro_snf import TraceIWAE, gradient_snr, plot_snr

DIM, POINTS, REPEATS = 20, 1024, 2000
PARTICLES = (8, 16, 32, 64, 128, 256)
#: The slopes are asymptotic. Below K = 64 the bound's own bias, of order 1 / K, adds to the signal.
FITTED = 3


def model(x):
    with pyro.plate("points", POINTS):
        z = pyro.sample("z", dist.Normal(pyro.param("mu"), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=x)


def guide(x):
    with pyro.plate("points", POINTS):
        loc = x @ pyro.param("A").T + pyro.param("b")
        pyro.sample("z", dist.Normal(loc, (2 / 3) ** 0.5).to_event(1))


def run(gradient, particles):
    torch.manual_seed(0)
    pyro.clear_param_store()
    x = torch.randn(DIM) + 2**0.5 * torch.randn(POINTS, DIM)
    for name, best in {"mu": x.mean(0), "A": torch.eye(DIM) / 2, "b": x.mean(0) / 2}.items():
        pyro.param(name, best + 0.01 * torch.randn_like(best))
    return gradient_snr(TraceIWAE(particles, gradient), model, guide, x, repeats=REPEATS)


def main():
    gradients, axes = ("reparam", "dreg"), None
    results = on_each_core(run, [(gradient, k) for gradient in gradients for k in PARTICLES])
    print(f"{'':14}slope   ratio at K = {PARTICLES}; the floor is {REPEATS**-0.5:.3f}")
    for gradient in gradients:
        ratios = {k: next(results) for k in PARTICLES}
        for name in ("mu", "A", "b"):
            means = [ratios[k][name].mean().item() for k in PARTICLES]
            slope = np.polyfit(np.log(PARTICLES[-FITTED:]), np.log(means[-FITTED:]), 1)[0]
            print(f"{gradient:8}{name:4}{slope:+7.2f}  ", *(f"{m:.3g}" for m in means), flush=True)
        axes = plot_snr(ratios, None if axes else REPEATS, label=gradient, axes=axes)
    Path("build").mkdir(exist_ok=True)
    axes.figure.savefig("build/snr.png")


if __name__ == "__main__":
    main()
