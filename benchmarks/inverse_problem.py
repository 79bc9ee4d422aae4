"""The 100-dimensional inverse problem of Hagemann, Hertrich and Steidl (2021).

Run with ``python -m benchmarks.inverse_problem``. The prior is a mixture of five narrow Gaussians
and the observation is linear, so each posterior is a known mixture. Both flows have the same
eight conditional couplings, and take the same steps of L_SNF on fresh pairs.
"""

import argparse
import math
import time

import pyro.distributions as dist
import torch
from scipy.optimize import linear_sum_assignment

from benchmarks.timing import on_each_core
from pyro_snf import MALA, SNF, ActNorm, Coupling, Langevin, Permute, train
from pyro_snf.recipes import standard_normal

DIM, MODES, VARIANCE, NOISE = 100, 5, 1e-4, 0.05
OBSERVATIONS, DRAWS, MASS_DRAWS = 20, 1024, 8192


class Problem:
    """Observations are in units of the noise."""

    def __init__(self):
        self.means = 2 * torch.rand(MODES, DIM) - 1
        self.gain = 0.1 / torch.arange(1, DIM + 1) / NOISE

    def simulate(self, n):
        x = self.means[torch.randint(MODES, (n,))] + VARIANCE**0.5 * torch.randn(n, DIM)
        return x, self.gain * x + torch.randn(n, DIM)

    def log_joint(self, x, y):
        prior = (-(x.unsqueeze(-2) - self.means).square().sum(-1) / (2 * VARIANCE)).logsumexp(-1)
        return prior - (y - self.gain * x).square().sum(-1) / 2

    def posterior(self, y):
        variance = 1 / (self.gain**2 + 1 / VARIANCE)
        modes = dist.Normal(variance * (self.gain * y + self.means / VARIANCE), variance.sqrt())
        marginal = dist.Normal(self.gain * self.means, (VARIANCE * self.gain**2 + 1).sqrt())
        weights = dist.Categorical(logits=marginal.log_prob(y).sum(-1))
        return dist.MixtureSameFamily(weights, modes.to_event(1))


def make_flow(problem, stochastic):
    layers = []
    for _ in range(8):
        layers += [Coupling(DIM, DIM, hidden=(128, 128)), Permute(DIM, torch.randperm(DIM))]
    layers.append(ActNorm(DIM))
    if stochastic:
        # The modes are 100 times narrower than the base. Each Langevin step, as long as the
        # bridge's variance at its beta, narrows them by part of that.
        for beta in torch.logspace(math.log10(2 * VARIANCE), 0, 4).tolist():
            variance = 1 / (1 - beta + beta / VARIANCE)
            layers.append(Langevin(variance, 1, beta, max_drift=50).requires_grad_(False))
        layers.append(MALA(5e-5, 3).requires_grad_(False))
    return SNF(standard_normal(DIM), layers, problem.log_joint)


def wasserstein(x, y):
    distances = torch.cdist(x.double(), y.double())
    return distances[linear_sum_assignment(distances)].mean()


def run(name, seed, steps):
    torch.manual_seed(seed)
    problem = Problem()
    observations = problem.simulate(OBSERVATIONS)[1]
    posteriors = [problem.posterior(y) for y in observations]
    exact = [posterior.sample((DRAWS,)) for posterior in posteriors]
    start = time.perf_counter()
    if name == "exact draws":
        draws = [posterior.sample((MASS_DRAWS,)) for posterior in posteriors]
    else:
        flow = make_flow(problem, name == "conditional SNF")
        train(flow, (problem.simulate(256) for _ in range(steps)), steps=steps, progress=False)
        with torch.no_grad():
            draws = [flow.push(MASS_DRAWS, y).value for y in observations]
    seconds, distances, errors = time.perf_counter() - start, [], []
    for x, other, posterior in zip(draws, exact, posteriors, strict=True):
        distances.append(wasserstein(x[:DRAWS], other))
        mass = torch.cdist(x, problem.means).argmin(-1).bincount(minlength=MODES) / len(x)
        errors.append((mass - posterior.mixture_distribution.probs).abs().max())
    return torch.stack(distances).mean().item(), max(errors).item(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16_000)
    args = parser.parse_args()
    names = ["exact draws", "conditional SNF", "couplings alone"]
    results = list(on_each_core(run, [(name, args.seed, args.steps) for name in names]))
    print(f"{'':18}Wasserstein-1  above the floor  worst mode's mass error  seconds")
    for name, (distance, error, seconds) in zip(names, results, strict=True):
        print(
            f"{name:18}{distance:13.3f}{distance - results[0][0]:17.3f}{error:25.3f}{seconds:9.0f}"
        )


if __name__ == "__main__":
    main()
