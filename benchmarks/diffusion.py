"""Diffusion flows, a score SDE and a spline flow on sharp densities and a real table.

Run with ``python -m benchmarks.diffusion``. It draws ``build/diffusion.png``. Every run has one
core for the same time, compiling included, and keeps the state that was best on validation rows.
"""

import argparse
import copy
import math
import resource
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_breast_cancer

from benchmarks.timing import on_each_core
from pyro_snf import coupling_flow, diffusion_flow, forward_kl, score_matching, score_sde, train

ROWS, BATCH, PARTICLES = 200_000, 256, 20


def checkerboard():
    cells = torch.randint(4, (ROWS, 2))
    cells[:, 1] += cells.sum(-1) % 2
    return 2 * (cells % 4 + torch.rand(ROWS, 2)) - 4, math.log(32)


def rings():
    radius = torch.randint(1, 5, (ROWS,)) + 0.08 * torch.randn(ROWS)
    points = torch.view_as_real(torch.polar(radius, 2 * math.pi * torch.rand(ROWS)))
    entropy = (8 * math.pi * radius).log().mean() + math.log(0.08 * (2 * math.pi * math.e) ** 0.5)
    return points, entropy.item()


def carpet():
    corners = torch.tensor([(i, j) for i in range(3) for j in range(3) if (i, j) != (1, 1)])
    points = torch.rand(ROWS, 2)
    for _ in range(3):
        points = (points + corners[torch.randint(8, (ROWS,))]) / 3
    return 8 * points - 4, math.log(64 * (8 / 9) ** 3)


def breast_cancer():
    table = torch.tensor(load_breast_cancer().data).float()
    return ((table - table.mean(0)) / table.std(0))[torch.randperm(len(table))], math.nan


def fitted(flow, rows, held, seconds, rate, batch=BATCH, **options):
    optimizer = torch.optim.Adam(flow.parameters(), rate, fused=True)
    start, best, state, due = time.perf_counter(), math.inf, None, 10

    def callback(step, loss):
        nonlocal best, state, due, start
        done = (time.perf_counter() - start) / seconds
        optimizer.param_groups[0]["lr"] = rate * min(step / 30, 1 + math.cos(math.pi * done), 1)
        if step == due or done >= 1:
            due, paused = math.ceil(1.5 * due), time.perf_counter()
            with torch.no_grad():
                if (score := forward_kl(flow, held)) < best:
                    best, state = score, copy.deepcopy(flow.state_dict())
            start += time.perf_counter() - paused
        return done >= 1

    options |= {"optimizer": optimizer, "callback": callback, "progress": False}
    train(flow, rows, steps=50_000, batch_size=batch, **options)
    flow.load_state_dict(state)
    return flow


def by_scores(rows, held, seconds):
    return fitted(score_sde(rows.shape[1]), rows, held, seconds, 3e-3, data_loss=score_matching)


def by_paths(rows, held, seconds):
    return fitted(diffusion_flow(rows.shape[1]), rows, held, seconds, 3e-3, 64)


def by_both(rows, held, seconds):
    flow = diffusion_flow(rows.shape[1], steps=200)
    flow.load_state_dict(by_scores(rows, held, 0.75 * seconds).state_dict(), strict=False)
    return fitted(flow, rows, held, 0.25 * seconds, 1e-4, 64)


def by_splines(rows, held, seconds):
    return fitted(coupling_flow(rows.shape[1], bins=16), rows, held, seconds, 3e-3)


DATA = {make.__name__: make for make in (checkerboard, rings, carpet, breast_cancer)}
METHODS = {
    "diffusion flow": by_paths,
    "score SDE": by_scores,
    "scores, then L_SNF": by_both,
    "spline flow": by_splines,
}


def run(name, method, seconds):
    torch.manual_seed(0)
    rows, entropy = DATA[name]()
    size = min(len(rows) // 5, 4000)
    test, held, rows = rows[:size], rows[size : 2 * size], rows[2 * size :]
    flow = METHODS[method](rows, held[:1000], seconds)
    with torch.no_grad():
        bound = forward_kl(flow, test.repeat(8000 // size, 1)).item()
    # On a part of the rows, against their own bound, so that the rows' noise cancels.
    part = test[:500]
    gain = flow.log_likelihood(part, num_particles=PARTICLES).mean().item()
    with torch.no_grad():
        gain += forward_kl(flow, part.repeat(PARTICLES, 1)).item()
    return entropy, bound, bound - gain, rows[:10_000].numpy(), flow.sample(10_000).numpy()


def peak_memory(steps):
    """Megabytes before and at the peak of training."""
    flow, rows = diffusion_flow(2, steps=steps), checkerboard()[0]
    train(diffusion_flow(2, steps=1), rows, steps=1, batch_size=2, progress=False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    train(flow, rows, steps=5, batch_size=1024, progress=False)
    return before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    for steps, sizes in zip((30, 300), on_each_core(peak_memory, [(30,), (300,)]), strict=True):
        print(f"{steps} steps: {sizes[0]:.0f} MB before training, {sizes[1]:.0f} MB at its peak")
    results = on_each_core(run, [(name, method, seconds) for name in DATA for method in METHODS])
    figure, grid = plt.subplots(len(DATA), 1 + len(METHODS), figsize=(13, 11), layout="constrained")
    print(f"{'':36}entropy   bound     NLL")
    for name, panels in zip(DATA, grid, strict=True):
        for method, axes in zip(METHODS, panels[1:], strict=True):
            entropy, bound, nll, rows, draws = next(results)
            print(f"{name:16}{method:20}{entropy:7.3f}{bound:8.3f}{nll:8.3f}", flush=True)
            show(axes, draws, method)
        show(panels[0], rows, name)
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/diffusion.png", dpi=70)


def show(axes, points, title):
    axes.scatter(points[:, 0], points[:, 1], s=2 if len(points) < 1000 else 0.6, linewidths=0)
    axes.set(title=title, xlim=(-4.5, 4.5), ylim=(-4.5, 4.5), xticks=[], yticks=[], aspect=1)


if __name__ == "__main__":
    main()
