"""Burda, Grosse and Salakhutdinov's VAE on MNIST: four objectives at equal training time.

Run with ``python -m benchmarks.mnist``. It reads ``mnist.npz`` under ``PYRO_SNF_DATA``, with grey
levels in ``x_train`` and ``x_test``. Each run has one core, and its time includes compiling.
"""

import argparse
import math
import resource
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from torch import nn

from benchmarks.reference_models import DATA
from benchmarks.timing import on_each_core
from pyro_snf import VAE, CompiledSVI, Schedule, TraceIWAE, Underdamped

PIXELS, HIDDEN, LATENTS = 784, 200, 50
BATCH, RATE = 100, 2e-3


def tanh_network(inputs, outputs):
    hidden = [nn.Linear(inputs, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, HIDDEN), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, outputs))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tanh_network(PIXELS, 2 * LATENTS)

    def forward(self, x):
        loc, log_scale = self.net(x).chunk(2, -1)
        return dist.Normal(loc, log_scale.exp(), validate_args=False).to_event(1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tanh_network(LATENTS, PIXELS)

    def forward(self, z):
        return dist.Bernoulli(logits=self.net(z), validate_args=False).to_event(1)


def burda(refine=()):
    return VAE(PIXELS, LATENTS, decoder=Decoder(), encoder=Encoder(), refine=refine)


RUNS = {
    "ELBO": lambda: (burda(), Trace_ELBO()),
    "IWAE, K = 5": lambda: (burda(), TraceIWAE(5, "reparam")),
    "IWAE with DReG, K = 5": lambda: (burda(), TraceIWAE(5, "dreg")),
    "SNF encoder, 2 steps": lambda: (
        burda([Underdamped(torch.full((LATENTS,), 0.05), 2, Schedule(2))]),
        Trace_ELBO(),
    ),
}


def run(name, minutes, images, particles):
    torch.manual_seed(0)
    with np.load(DATA / "mnist.npz") as file:
        train, test = (torch.tensor(file[k]).flatten(1) / 255 for k in ("x_train", "x_test"))
    test = torch.bernoulli(test)[:images]
    vae, loss = RUNS[name]()
    # As in the original, the pixels start at their mean.
    vae.layer.decoder.net[-1].bias.data = train.mean(0).logit(1e-3)
    optimizer = pyro.optim.Adam({"lr": RATE})
    svi = CompiledSVI(vae.model, vae.guide, optimizer, loss, expected_steps=100_000)
    start, steps = time.perf_counter(), 0
    while (done := (time.perf_counter() - start) / (60 * minutes)) < 1:
        for each in optimizer.optim_objs.values():
            each.param_groups[0]["lr"] = RATE * (1 + math.cos(math.pi * done)) / 2
        for rows in torch.randperm(len(train))[: 100 * BATCH].split(BATCH):
            svi.step(torch.bernoulli(train[rows]))
            steps += 1
    start = time.perf_counter()
    scores = vae.log_likelihood(test, num_particles=particles)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return steps * BATCH / len(train), -scores.mean().item(), time.perf_counter() - start, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--particles", type=int, default=5000)
    args = parser.parse_args()
    jobs = [(name, args.minutes, args.images, args.particles) for name in args.runs]
    print(f"{'':24}epochs  test NLL  scoring s  peak GB")
    for name, (epochs, nll, seconds, peak) in zip(args.runs, on_each_core(run, jobs), strict=True):
        print(f"{name:24}{epochs:6.0f}{nll:10.2f}{seconds:11.0f}{peak:9.2f}", flush=True)


if __name__ == "__main__":
    main()
