"""Models with minibatches, discrete latents, networks and reparameterisers."""

import itertools
import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro.optim import Adam

from tests.common import assert_mean, gaussian_log_evidence
from tests.test_fit import fit, quadrature

ROWS = torch.linspace(-2, 3, 20)
POINTS = torch.tensor([-1.2, 0.3, 1.9, 2.4, 3.0])


def global_minibatch(y):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=5) as rows:
        pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])


def local_minibatch(y):
    with pyro.plate("rows", len(y), subsample_size=5):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=pyro.subsample(y, event_dim=0))


def test_a_global_latent_has_the_full_data_posterior():
    result = fit(global_minibatch, ROWS, log_evidence=gaussian_log_evidence(ROWS))
    z = result.sample(4000)["z"]
    assert_mean(z, ROWS.sum() / 21)
    assert_mean((z - ROWS.sum() / 21) ** 2, 1 / 21)
    assert len(poutine.trace(global_minibatch).get_trace(ROWS).nodes["y"]["value"]) == 5


def test_local_latents_under_subsampling():
    log_evidence = dist.Normal(0.0, 2**0.5).log_prob(ROWS).sum().item()
    result = fit(local_minibatch, ROWS, log_evidence=log_evidence)
    z = result.sample(4000)["z"]
    assert_mean(z, ROWS / 2)
    assert_mean((z - ROWS / 2) ** 2, 0.5)
    assert result.guide(ROWS)["z"].shape == (5,)
    elbo = infer.Trace_ELBO(50, vectorize_particles=True)
    losses = [elbo.loss(local_minibatch, result.guide, ROWS) for _ in range(60)]
    assert_mean(losses, -log_evidence, 0.2)


def test_a_minibatch_without_the_rest_shows_the_way_out():
    def model(batch):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 1000, subsample_size=len(batch)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=batch)

    for batch in (ROWS, ROWS[:1]):
        with pytest.raises((RuntimeError, ValueError), match=r"(?s)'rows'.*amortized"):
            fit(model, batch)


def mixture(y):
    shift = pyro.sample("shift", dist.Normal(2.0, 1.0))
    with pyro.plate("rows", len(y)):
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.4, 0.6])))
        mean = pyro.deterministic("mean", shift * k, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def mixture_truth():
    def by_component(shift):
        means = torch.stack([0 * shift, shift], -1)[:, None]
        return dist.Normal(means, 1.0).log_prob(POINTS[:, None]) + torch.tensor([0.4, 0.6]).log()

    def log_density(shift):
        return dist.Normal(2.0, 1.0).log_prob(shift) + by_component(shift).logsumexp(-1).sum(-1)

    grid = torch.linspace(-4, 8, 2001)
    shares = log_density(grid).softmax(0) @ by_component(grid).softmax(-1)[..., 1]
    return *quadrature(log_density, -4, 8), shares


def test_a_discrete_latent_is_summed_out_and_drawn():
    log_evidence, mean, shares = mixture_truth()
    result = fit(mixture, POINTS, log_evidence=log_evidence)
    draws = result.sample(4000)
    assert_mean(draws["shift"], mean)
    assert_mean(draws["k"], shares, 1e-3)
    assert draws["k"].dtype == torch.long
    torch.testing.assert_close(draws["mean"], draws["shift"][:, None] * draws["k"])
    for model, loss in [
        (mixture, infer.Trace_ELBO),
        (
            infer.config_enumerate(mixture),
            partial(infer.TraceEnum_ELBO, strict_enumeration_warning=False),
        ),
    ]:
        elbo = -loss(2000, 1, vectorize_particles=True).loss(model, result.guide, POINTS)
        assert elbo == pytest.approx(log_evidence, abs=0.05)


def test_a_hidden_markov_chain_under_a_global_switch():
    transition = torch.tensor([[0.8, 0.2], [0.3, 0.7]])

    def chain():
        sign = 2 * pyro.sample("sign", dist.Bernoulli(0.5)) - 1
        level = pyro.sample("level", dist.Normal(2 * sign, 1.0))
        state = torch.tensor(0)
        for t in pyro.markov(range(4)):
            state = pyro.sample(f"state{t}", dist.Categorical(transition[state]))
            pyro.sample(f"y{t}", dist.Normal(level * state, 1.5), obs=POINTS[t])

    paths = torch.tensor(list(itertools.product([0, 1], repeat=5)))
    log_joint = []
    for sign, *states in paths.tolist():
        s = torch.tensor(states).float()
        y = dist.MultivariateNormal((4 * sign - 2) * s, s.outer(s) + 2.25 * torch.eye(4))
        prior = transition[[0, *states[:-1]], states].prod() / 2
        log_joint.append(prior.log() + y.log_prob(POINTS[:4]))
    log_joint = torch.stack(log_joint)
    draws = fit(chain, log_evidence=log_joint.logsumexp(0).item()).sample(4000)
    found = torch.stack([draws["sign"], *(draws[f"state{t}"] for t in range(4))], -1)
    assert_mean(found, log_joint.softmax(0) @ paths.float())
    assert_mean(found[:, 2] * found[:, 3], log_joint.softmax(0) @ paths[:, 2:4].prod(-1).float())


@pytest.mark.parametrize("use", [lambda on: on.sum(), lambda on: on.sum(-1), lambda on: on[0]])
def test_discrete_latents_that_are_tied_are_refused(use):
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("features", 2):
            on = pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(z * use(on), 1.0), obs=torch.tensor(1.0))

    with pytest.raises(NotImplementedError, match=r"'on'.*cannot be summed out"):
        fit(model)


def test_masked_discrete_entries_add_no_evidence():
    def model():
        p = pyro.sample("p", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", 5):
            y = torch.tensor([1.0, 0, 1, 0, 0])
            pyro.sample("y", dist.Bernoulli(p), obs=y, obs_mask=torch.arange(5) < 3)

    result = fit(model, log_evidence=-math.log(12))
    assert_mean(result.sample(4000)["y"], [1, 0, 1, 0.6, 0.6])
    assert result.guide.median()["y_unobserved"].tolist() == [1] * 5
    elbo = -infer.Trace_ELBO(2000, 1, vectorize_particles=True).loss(model, result.guide)
    assert elbo == pytest.approx(-math.log(12), abs=0.05)


def test_a_scaled_discrete_latent_and_an_impossible_branch_are_refused():
    def inflated():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        on = pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Poisson(rate * on), obs=torch.tensor(2.0))

    with pytest.raises(ValueError, match="ZeroInflated"):
        fit(inflated)
    with pytest.raises(NotImplementedError, match=r"'k'.*poutine\.scale"):
        fit(poutine.scale(mixture, 10.0), POINTS)


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[torch.nn.Linear](1, 1)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 1]).to_event(2))

    def forward(self, x, y=None):
        mean = pyro.deterministic("mean", self.linear(x).squeeze(-1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_a_pyro_module_with_a_learnt_bias():
    x, model = torch.linspace(-1, 1, 10)[:, None], Regression()
    draws = fit(model, x, 3 + 2 * x[:, 0]).sample(4000)
    assert model.linear.bias.item() == pytest.approx(3, abs=0.1)
    assert_mean(draws["linear.weight"], 2 * x.square().sum() / (1 + x.square().sum()))


def test_a_reparameterised_model():
    def model():
        z = pyro.sample("z", dist.Normal(1.0, 2.0))
        pyro.sample("y", dist.Normal(z, 2.0), obs=torch.tensor(3.0))

    log_evidence = dist.Normal(1.0, 8**0.5).log_prob(torch.tensor(3.0)).item()
    result = fit(poutine.reparam(model, {"z": LocScaleReparam(0.0)}), log_evidence=log_evidence)
    assert_mean(result.sample(4000)["z"], 2.0)


def test_coordinates_with_modes_of_their_own():
    def model():
        with pyro.plate("rows", 10):
            z = pyro.sample("z", dist.Normal(0.1, 1.0))
            pyro.sample("y", dist.Normal(z.abs(), 0.2), obs=torch.tensor(2.0))

    def log_density(z):
        return dist.Normal(0.1, 1.0).log_prob(z) + dist.Normal(z.abs(), 0.2).log_prob(z * 0 + 2)

    each, mean = quadrature(log_density, -5, 5)
    result = fit(model, log_evidence=10 * each)
    assert_mean(result.sample(4000)["z"], mean)
    svi = infer.SVI(model, result.guide, Adam({"lr": 0.01}), infer.Trace_ELBO())
    assert_mean([svi.step() for _ in range(50)], -10 * each, 0.5)
    assert result.diagnostics.elbo > 10 * each - math.log(2)
