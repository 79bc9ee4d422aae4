import math

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_snf as snf
from pyro_snf.objectives.score_matching import _noised_law
from pyro_snf.recipes import standard_normal
from tests.common import assert_mean, perturb


def rate(t):
    return 1 + t


def stationary(steps):
    """An Ornstein-Uhlenbeck process that speeds up, and keeps N(0, 1)."""
    return snf.Diffusion(
        snf.LinearDrift(rate), lambda x, t: -x, lambda t: (2 * rate(t)) ** 0.5, steps
    )


@pytest.mark.parametrize("direction", ["push", "pull"])
def test_both_directions_keep_the_stationary_law(direction):
    value, log_ratio, _ = getattr(stationary(400), direction)(x := torch.randn(40_000, 1))
    assert_mean(value, 0.0)
    assert_mean(value**2, 1.0, 0.003)
    assert_mean(value * x, math.exp(-1.5), 0.003)
    assert_mean((log_ratio + (x**2 - value**2)[:, 0] / 2).exp(), 1.0)


def test_the_kernel_is_the_euler_step():
    x = torch.tensor([1.0, -2.0])
    kernel = snf.EulerKernel(x, -x, 0.04, 3.0).expand([5])
    expected = dist.Normal(0.96 * x, 0.6).log_prob(torch.ones(5, 2)).sum(-1)
    torch.testing.assert_close(kernel.log_prob(torch.ones(5, 2)), expected)


class Narrow(nn.Module):
    """The true score of N(2, 0.3^2) under the default noising."""

    def forward(self, x, t):
        return (2 * (-t).exp() - x) / (1 - 0.91 * (-2 * t).exp())


def narrow_flow():
    layer = snf.Diffusion(snf.LinearDrift(), Narrow(), 2**0.5, 300, duration=6.0, power=3.0)
    return snf.SNF(standard_normal(1), [snf.Reversed(layer)])


@pytest.mark.parametrize("options", [{}, {"steps": 100}, {"steps": 25, "ode": True}])
def test_sampling_with_the_true_score(options):
    x = narrow_flow().sample(10_000, **options)
    assert_mean(x, 2.0, 0.02)
    assert x.std() == pytest.approx(0.3, rel=0.05)


def test_the_likelihood_with_the_true_score():
    x = torch.tensor([[1.7], [2.0], [2.5]])
    estimate = narrow_flow().log_likelihood(x, num_particles=3000)
    torch.testing.assert_close(estimate, dist.Normal(2.0, 0.3).log_prob(x[:, 0]), atol=0.1, rtol=0)
    exact = perturb(snf.coupling_flow(2, 1)).eval()
    x, given = torch.randn(5000, 2), torch.randn(5000, 1)
    torch.testing.assert_close(exact.log_likelihood(x, given), exact.pull(x, given).log_density)


def test_the_noised_law_has_its_closed_form():
    t, shrink, blur = _noised_law(stationary(1), torch.zeros(1))
    torch.testing.assert_close(shrink, (-t - t**2 / 2).exp())
    torch.testing.assert_close(shrink**2 + blur**2, torch.ones_like(t))


def two_bumps(n):
    labels = torch.randint(2, (n, 1))
    return 50 + 10 * labels + torch.randn(n, 1), labels


@pytest.mark.parametrize("conditional", [False, True])
def test_score_matching_reaches_the_entropy(conditional):
    x, labels = two_bumps(8000)
    labels, flow = labels if conditional else None, snf.score_sde(1, conditional, hidden=(32, 32))
    snf.train(flow, x, labels, steps=700, lr=0.01, data_loss=snf.score_matching, progress=False)
    entropy = math.log((2 - conditional) * (2 * math.pi * math.e) ** 0.5)
    with torch.no_grad():
        assert -0.05 < snf.forward_kl(flow, x, labels) - entropy < 0.2
    draws = flow.sample(2000, torch.ones(1) if conditional else None, steps=20, ode=True)
    assert (draws > 55).float().mean() == pytest.approx(1 if conditional else 0.5, abs=0.06)


def test_l_snf_trains_drift_score_and_noise():
    nets = [net(1, hidden=(32,)) for net in (snf.DriftNet, snf.ScoreNet)]
    layer = snf.Diffusion(*nets, snf.NoiseNet(), 12, duration=2.0, power=2.0)
    flow, x = snf.SNF(standard_normal(1), [snf.Reversed(layer), snf.ActNorm(1)]), two_bumps(4000)[0]
    snf.train(flow, x, steps=150, lr=0.02, progress=False)
    gaussian = math.log(26 * 2 * math.pi * math.e) / 2
    assert snf.forward_kl(flow, x) < gaussian - 0.1
    assert layer.noise.waves.any() and layer.drift.net.layers[-1].weight.any()


def test_checkpoints_give_the_gradient_and_hold_no_activations(double):
    flow, x = perturb(snf.diffusion_flow(2, steps=35, hidden=(64,)), 0.02).eval(), torch.randn(9, 2)
    held = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append(t) or t, lambda t: t):
        torch.manual_seed(1)
        loss = snf.forward_kl(flow, x)
    assert sum(t.numel() for t in held) < 9 * 64
    torch.manual_seed(1)
    by_site = snf.TraceIWAE(1, "reparam")(*snf.as_model_guide(flow))(x) / 9
    gradients = [torch.autograd.grad(each, list(flow.parameters())) for each in (loss, by_site)]
    torch.testing.assert_close(*gradients)


def test_bad_diffusions():
    x, keep = torch.zeros(3, 2), lambda x, t: -x
    with pytest.raises(ValueError, match="noise must be positive"):
        snf.Diffusion(keep, keep, torch.sqrt, 4).push(x)
    with pytest.raises(ValueError, match="score must give a tensor like x"):
        snf.Diffusion(keep, lambda x, t: t, 1.0, 4).push(x)
    with pytest.raises(ValueError, match="steps, not 0"):
        snf.Diffusion(keep, keep, 1.0, 0)
    with pytest.raises(ValueError, match="LinearDrift"):
        snf.score_matching(snf.diffusion_flow(2), x)
    with pytest.raises(ValueError, match="has none"):
        snf.coupling_flow(2).sample(3, ode=True)
