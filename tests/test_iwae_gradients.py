"""The mean of each of TraceIWAE's gradients, against the derivative of a bound by quadrature."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO

import pyro_snf as snf
from pyro_snf import TraceIWAE
from pyro_snf.recipes import standard_normal
from tests.common import assert_mean

pytestmark = pytest.mark.usefixtures("double")

ROWS = 40_000
X = torch.tensor(1.5, dtype=torch.float64)
START = [0.3, -0.2, 0.1]


def rows_of(start=START):
    """Each row has its own copy of the parameters, and so gives one draw of the gradient."""
    return pyro.param("p", lambda: torch.tensor(start).repeat(ROWS, 1)).unbind(-1)


def gradients(loss, model, guide):
    def plated(program):
        return lambda: pyro.plate("rows", ROWS)(program)(*rows_of())

    pyro.clear_param_store()
    loss.differentiable_loss(plated(model), plated(guide)).backward()
    return -pyro.param("p").grad


def nodes(dims, count=40):
    points, weights = (torch.tensor(a) for a in np.polynomial.hermite_e.hermegauss(count))
    grid = torch.cartesian_prod(*[points] * dims).reshape(-1, dims)
    return grid, torch.cartesian_prod(*[weights / weights.sum()] * dims).reshape(-1, dims).prod(-1)


def exact(log_weight, particles, noises=1, start=START):
    """The gradient of the bound, given the log weight as a function of standard normal noise."""
    grid, mass = nodes(particles * noises, 40 if particles * noises < 3 else 20)

    def bound(p):
        log_weights = log_weight(*p, *grid.unflatten(-1, (noises, particles)).unbind(1))
        return mass @ (log_weights.logsumexp(-1) - math.log(particles))

    return torch.func.grad(bound)(torch.tensor(start))


def log_normal(x, loc, scale=1.0):
    return -(((x - loc) / scale) ** 2) / 2 - torch.as_tensor(scale * (2 * math.pi) ** 0.5).log()


def model(mean, loc, log_scale):
    pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=X)


def guide(mean, loc, log_scale):
    pyro.sample("z", dist.Normal(loc, log_scale.exp()))


def log_weight(mean, loc, log_scale, noise):
    z = loc + log_scale.exp() * noise
    return log_normal(z, mean) + log_normal(X, z) - log_normal(noise, 0.0) + log_scale


@pytest.mark.parametrize("gradient", ["reparam", "dreg"])
@pytest.mark.parametrize("vectorize", [True, False])
def test_iwae_miwae_ciwae_and_piwae(gradient, vectorize):
    one, two, four = (exact(log_weight, k) for k in (1, 2, 4))
    cases = [
        (1, {}, one),
        (4, {}, four),
        (4, {"groups": 2}, two),
        (2, {"elbo_weight": 0.25}, 0.25 * one + 0.75 * two),
        (4, {"groups": 2, "paired": True}, torch.cat([four[:1], two[1:]])),
    ]
    for particles, options, expected in cases:
        loss = TraceIWAE(particles, gradient, vectorize_particles=vectorize, **options)
        assert_mean(gradients(loss, model, guide), expected)


def test_stl_is_right_for_one_particle_and_has_its_known_bias_for_two():
    assert_mean(gradients(TraceIWAE(1, "stl"), model, guide), exact(log_weight, 1))

    def path_only(mean, loc, log_scale, noise):
        z = loc + log_scale.exp() * noise
        log_q = log_normal(z, loc.detach(), log_scale.detach().exp())
        return log_normal(z, mean) + log_normal(X, z) - log_q

    assert_mean(gradients(TraceIWAE(2, "stl"), model, guide), exact(path_only, 2))


def test_dreg_is_zero_at_the_exact_posterior():
    rows_of([0.3, 0.9, math.log(0.5) / 2])
    loss, pair = TraceIWAE(50), (model, guide)
    pair = [lambda p=p: pyro.plate("rows", ROWS)(p)(*rows_of()) for p in pair]
    loss.loss_and_grads(*pair)
    assert pyro.param("p").grad[:, 1:].abs().max() < 1e-12
    assert "gradient dreg" in loss.summary


def test_dreg_with_chained_sites_and_shared_parameters():
    def deep(a, b, c):
        u = pyro.sample("u", dist.Normal(a, 1.0))
        pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(u, 1.0)), 1.0), obs=X)

    def chained(a, b, c):
        z = pyro.sample("z", dist.Normal(b + a, 0.9))
        pyro.sample("u", dist.Normal(c * z + b, 0.8))

    def weight(a, b, c, first, second):
        z = b + a + 0.9 * first
        u = c * z + b + 0.8 * second
        log_p = log_normal(u, a) + log_normal(z, u) + log_normal(X, z)
        return log_p - log_normal(first, 0.0) - log_normal(second, 0.0)

    assert_mean(gradients(TraceIWAE(2, "dreg"), deep, chained), exact(weight, 2, 2))


def test_dreg_through_a_delta_that_has_parameters():
    def auxiliary(mean, loc, log_scale):
        u = pyro.sample("u", dist.Normal(loc, 1.0), infer={"is_auxiliary": True})
        pyro.sample("z", dist.Delta(loc + log_scale.exp() * (u - loc), -log_scale))

    assert_mean(gradients(TraceIWAE(2, "dreg"), model, auxiliary), exact(log_weight, 2))


def test_dreg_through_a_flow():
    def flowing(mean, loc, log_scale):
        flow = snf.SNF(lambda c: dist.Normal(c[..., :1], c[..., 1:].exp()), [snf.Affine(1)])
        pyro.sample("z", flow(torch.stack([loc, log_scale], -1)))

    def vectors(mean, loc, log_scale):
        z = pyro.sample("z", dist.Normal(mean.unsqueeze(-1), 1.0).to_event(1))
        pyro.sample("x", dist.Normal(z.squeeze(-1), 1.0), obs=X)

    assert_mean(gradients(TraceIWAE(2, "dreg"), vectors, flowing), exact(log_weight, 2))


def test_a_smaller_scale_on_the_latent_falls_back():
    def annealed(mean, loc, log_scale):
        with poutine.scale(scale=0.3):
            z = pyro.sample("z", dist.Normal(mean, 1.0))
        pyro.sample("x", dist.Normal(z, 1.0), obs=X)

    def weight(mean, loc, log_scale, noise):
        likelihood = log_normal(X, loc + log_scale.exp() * noise)
        return 0.3 * log_weight(mean, loc, log_scale, noise) + 0.7 * likelihood

    pair = annealed, poutine.scale(guide, 0.3)
    assert_mean(gradients(TraceIWAE(2), *pair), exact(weight, 2))
    with pytest.raises(ValueError, match="'z' has a smaller scale"):
        gradients(TraceIWAE(2, "dreg"), *pair)


def test_a_moving_support_falls_back():
    def uniform(mean, loc, log_scale):
        pyro.sample("z", dist.Uniform(loc, loc + log_scale.exp()))

    def weight(mean, loc, log_scale, noise):
        z = loc + log_scale.exp() * torch.special.ndtr(noise)
        return log_normal(z, mean) + log_normal(X, z) + log_scale

    assert_mean(gradients(TraceIWAE(2), model, uniform), exact(weight, 2))


def test_dropout_in_the_guide_falls_back():
    def noisy(mean, loc, log_scale):
        u = pyro.sample("u", dist.Normal(loc + torch.randn(ROWS), 1.0), infer={"is_auxiliary": 1})
        pyro.sample("z", dist.Normal(u, 1.0))

    loss = TraceIWAE(2)
    gradients(loss, model, noisy)
    assert "reparam, because the site 'u' has another density" in loss.summary


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"elbo_weight": 0.5}])
def test_a_bernoulli_site_against_enumeration(options):
    def coin(logit, _, mean):
        z = pyro.sample("z", dist.Bernoulli(logits=logit))
        pyro.sample("x", dist.Normal(mean + 2 * z, 1.0), obs=X)

    def bound(p, particles):
        z = torch.tensor(list(itertools.product([0.0, 1.0], repeat=particles)))
        log_q = z * p[1] - p[1].exp().log1p()
        log_weights = z * p[0] - p[0].exp().log1p() + log_normal(X, p[2] + 2 * z) - log_q
        return log_q.sum(-1).exp() @ (log_weights.logsumexp(-1) - math.log(particles))

    one, two = (torch.func.grad(bound)(torch.tensor(START), k) for k in (1, 2))
    share = 1.0 if "groups" in options else options.get("elbo_weight", 0.0)
    pair = coin, lambda _, logit, __: pyro.sample("z", dist.Bernoulli(logits=logit))
    assert_mean(gradients(TraceIWAE(2, **options), *pair), share * one + (1 - share) * two)
    with pytest.raises(ValueError, match="'z' is not reparameterised"):
        gradients(TraceIWAE(2, "dreg"), *pair)


@pytest.mark.parametrize("side", ["model", "guide"])
def test_accept_steps_against_finite_differences(side):
    def site(name, loc):
        if name != side:
            return dist.Normal(loc.unsqueeze(-1), 1.0).to_event(1)
        base, move = lambda c: dist.Normal(c, 1.0), snf.Metropolis(1.0)
        return snf.SNF(base, [move], lambda x: log_normal(x, 1.0).sum(-1))(loc.unsqueeze(-1))

    def prior(mean, loc, _):
        z = pyro.sample("z", site("model", mean))
        pyro.sample("x", dist.Normal(z.squeeze(-1), 1.0), obs=X)

    def moved(mean, loc, _):
        pyro.sample("z", site("guide", loc))

    def bound(shift):
        torch.manual_seed(1)
        values = (torch.tensor(START) + shift).repeat(10 * ROWS, 1).unbind(-1)
        pair = (pyro.plate("rows", 10 * ROWS)(program) for program in (prior, moved))
        return -TraceIWAE(2).loss(*pair, *values) / (10 * ROWS)

    expected = [(bound(step) - bound(-step)) / 0.2 for step in 0.1 * torch.eye(3)[:2]]
    assert_mean(gradients(TraceIWAE(2), prior, moved)[:, :2], torch.tensor(expected), 0.01)


@pytest.mark.parametrize("discrete", [False, True])
def test_a_global_latent(discrete):
    """The rows' guide is exact given the global, so the bound is the global's own ELBO."""

    def sample_mean(parameter):
        fn = dist.Bernoulli(logits=parameter) if discrete else dist.Normal(parameter, 1.0)
        return pyro.sample("mean", fn)

    def hierarchy():
        mean = sample_mean(torch.zeros(()))
        with pyro.plate("rows", 2):
            model(mean, None, None)

    def conditional():
        mean = sample_mean(pyro.param("p", torch.tensor(0.4)))
        with pyro.plate("rows", 2):
            pyro.sample("z", dist.Normal((mean + X) / 2, 0.5**0.5))

    svi = snf.CompiledSVI(hierarchy, conditional, pyro.optim.SGD({}), TraceIWAE(3))
    draws = torch.stack([-svi.gradients()["p"] for _ in range(3000)])
    slope = torch.tensor(0.4).sigmoid() * torch.tensor(-0.4).sigmoid()
    assert_mean(draws, slope * (1 - 0.4) if discrete else -0.4 + (X - 0.4))


def test_an_snf_guide_keeps_its_score_term():
    def target():
        pyro.sample("z", standard_normal(1))

    layers = [snf.Affine(1), snf.Metropolis(1.0, beta=0.5)]
    automatic = snf.AutoSNF(target, lambda dim: layers)
    automatic()
    layers[0].loc.data += 1.5
    automatic.baseline += 3
    svi = snf.CompiledSVI(target, automatic, pyro.optim.SGD({}), TraceIWAE(2))
    draws = torch.cat([-svi.gradients()["AutoSNF.layers.0.loc"] for _ in range(2000)])
    sides = []
    for shift in (0.1, -0.2):
        layers[0].loc.data += shift
        torch.manual_seed(1)
        sides.append(-TraceIWAE(400_000, groups=200_000).loss(target, automatic))
    assert_mean(draws, (sides[0] - sides[1]) / 0.2, 0.02)


def test_the_signal_to_noise_ratio_and_its_plot():
    def shifted():
        pyro.sample(
            "z", dist.Normal(pyro.param("_$loc", torch.tensor([2.0, 0.5])), 1.0).to_event(1)
        )

    # The gradient is loc + noise.
    ratios = {
        k: snf.gradient_snr(Trace_ELBO(k), lambda: pyro.sample("z", standard_normal(2)), shifted)
        for k in (1, 4)
    }
    for k, ratio in ratios.items():
        expected = torch.tensor([2.0, 0.5]) * k**0.5
        assert (
            (ratio["_$loc"] - expected).abs() < 4.5 * ((1 + expected**2 / 2) / 1000) ** 0.5
        ).all()
    assert pyro.param("_$loc").tolist() == [2.0, 0.5]
    axes = snf.plot_snr(ratios, 1000)
    axes.figure.canvas.draw()
    assert axes.lines[0].get_ydata()[1] == ratios[4]["_$loc"].mean()
    assert len(axes.get_legend().texts) == 2
