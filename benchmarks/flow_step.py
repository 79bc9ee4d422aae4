"""A warm training step and draws of the double-well flow, beside the same one in normflows.

Run with ``python -m benchmarks.flow_step``. The compiler's cache starts empty.
"""

import time
from functools import partial

import normflows as nf
import torch

from benchmarks.double_well import published, target
from benchmarks.timing import compare, empty_compiler_cache, seconds
from pyro_snf import train

WARM_UP, ROUNDS, STEPS = 30, 7, 200


class Annealed:
    def __init__(self, base, beta):
        self.base, self.beta = base, beta

    def log_prob(self, x):
        if self.beta in (0, 1):
            return target(x) if self.beta else self.base.log_prob(x)
        return (1 - self.beta) * self.base.log_prob(x) + self.beta * target(x)


def normflows_flow(metropolis):
    base, layers = nf.distributions.DiagGaussian(2, trainable=False), []
    for index, beta in enumerate((0.0, 0.0, 0.5, 1.0)):
        for _ in range(2 if index else 0):
            network = nf.nets.MLP([1, 64, 64, 2], init_zeros=True)
            layers += [nf.flows.AffineCouplingBlock(network), nf.flows.Permute(2, mode="swap")]
        if metropolis:
            proposal = nf.distributions.DiagGaussianProposal((2,), [0.25, 0.25])
            layers.append(nf.flows.MetropolisHastings(Annealed(base, beta), proposal, 20))
    return nf.NormalizingFlow(base, layers, Annealed(base, 1))


def normflows_step(metropolis):
    flow = normflows_flow(metropolis)
    optimizer = torch.optim.Adam(flow.parameters(), 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        flow.reverse_kld(128).backward()
        optimizer.step()

    return step


def race(metropolis):
    """The peer takes its turns inside the callback of one long call of ``train``."""
    peer, rounds, warm_up = normflows_step(metropolis), [], {}
    warm_up["normflows"] = seconds(peer, WARM_UP) * WARM_UP
    mark = time.perf_counter()

    def callback(step, loss):
        nonlocal mark
        elapsed = time.perf_counter() - mark
        if step == WARM_UP:
            warm_up["train"] = elapsed
        elif step > WARM_UP and (step - WARM_UP) % STEPS == 0:
            rounds.append({"normflows": seconds(peer, STEPS // 4), "train": elapsed / STEPS})
        else:
            return False
        mark = time.perf_counter()
        return len(rounds) == ROUNDS

    with empty_compiler_cache():
        train(published("affine", metropolis), steps=100_000, callback=callback, progress=False)
    compare(rounds, warm_up)


def race_draws(metropolis, n):
    flows = {"normflows": normflows_flow(metropolis), "sample": published("affine", metropolis)}
    steps = {name: partial(torch.no_grad()(flow.sample), n) for name, flow in flows.items()}
    count = max(1, 3000 // n)
    for step in steps.values():
        seconds(step, count)
    compare([{k: seconds(step, count) for k, step in steps.items()} for _ in range(ROUNDS)], {})


if __name__ == "__main__":
    torch.manual_seed(0)
    for title, metropolis in (("With 80 Metropolis steps", "fixed"), ("Couplings alone", None)):
        print(title)
        race(metropolis)
        for n in (100, 100_000):
            print(f"{n} draws")
            race_draws(metropolis, n)
