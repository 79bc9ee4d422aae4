"""Flows inside Pyro programs: as a model and guide pair, as a guide's site, and as a prior."""

import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Importance, Predictive, ReweightedWakeSleep, Trace_ELBO, TraceGraph_ELBO
from pyro.optim import Adam

import pyro_snf as snf
from pyro_snf.recipes import standard_normal
from tests.common import assert_mean, perturb


def log_normal(x, mean=0.0):
    return dist.Normal(mean, 1.0).log_prob(x).sum(-1)


def vae():
    decoder, encoder = snf.GaussianNet(2, 3, hidden=(8,)), snf.GaussianNet(3, 2, hidden=(8,))
    return snf.VAELayer(decoder, encoder)


def mixed():
    prior = [snf.Coupling(2, hidden=(8,)), snf.Langevin(0.05, 2, target=log_normal)]
    moves = [snf.Metropolis(0.5, 2), snf.Affine(3), snf.Underdamped(0.2, 2)]
    return perturb(snf.SNF(standard_normal(2), [*prior, vae(), *moves], log_normal))


def test_l_snf_of_a_deterministic_chain_is_the_negative_log_likelihood():
    layers = [snf.Autoregressive(3), snf.Residual(3), snf.LULinear(3), snf.Coupling(3)]
    flow, data = perturb(snf.SNF(standard_normal(3), layers), 0.05), torch.randn(9, 3)
    likelihood = dist.TransformedDistribution(flow.base, layers).log_prob(data)
    torch.testing.assert_close(snf.forward_kl(flow, data), -likelihood.mean())
    assert Trace_ELBO().loss(*snf.as_model_guide(flow), data) == pytest.approx(
        -likelihood.sum().item(), rel=1e-5
    )


def test_l_snf_of_a_vae_is_the_loss_of_the_textbook_pair():
    layer, data = vae(), torch.randn(9, 3)

    def model(data):
        with pyro.plate("rows", len(data)):
            pyro.sample("x", layer.decoder(pyro.sample("z", standard_normal(2))), obs=data)

    def guide(data):
        with pyro.plate("rows", len(data)):
            pyro.sample("z", layer.encoder(data))

    torch.manual_seed(1)
    ours = snf.forward_kl(snf.SNF(standard_normal(2), [layer]), data).item()
    torch.manual_seed(1)
    assert Trace_ELBO().loss(model, guide, data) == pytest.approx(9 * ours, rel=1e-5)


@pytest.mark.parametrize("loss", [Trace_ELBO, TraceGraph_ELBO])
def test_a_mixed_chain_has_a_site_for_each_stochastic_step(loss):
    flow, data = mixed(), torch.randn(9, 3)
    model, guide = snf.as_model_guide(flow)
    sites = pyro.poutine.trace(guide).get_trace(data).stochastic_nodes
    assert sites == ["rows", *(f"z_{index}" for index in reversed(range(7)))]
    torch.manual_seed(1)
    ours = snf.forward_kl(flow, data).item()
    torch.manual_seed(1)
    assert loss().loss(model, guide, data) == pytest.approx(9 * ours, rel=1e-5)


def test_vectorised_particles_and_predictive():
    flow, data = mixed(), torch.randn(4, 3)
    model, guide = snf.as_model_guide(flow)
    costs = -flow.pull(data.expand(4000, 4, 3)).log_density.sum(-1)
    loss = Trace_ELBO(num_particles=4000, vectorize_particles=True).loss(model, guide, data)
    assert_mean(costs, loss, 2 * costs.std().item() / 4000**0.5)
    draws = Predictive(model, num_samples=4000, parallel=True)()["x"].reshape(-1, 3)
    pushed = flow.push(4000).value
    assert_mean(draws - pushed, 0.0)


@pytest.mark.parametrize("engine", [SVI, snf.CompiledSVI])
def test_each_pair_trains_its_own_flow(engine):
    data = torch.randn(32, 3) + 2
    flows = [snf.SNF(standard_normal(2), [vae(), snf.Affine(3)]) for _ in range(2)]
    for flow, other in (flows, flows[::-1]):
        before = copy.deepcopy(other.state_dict())
        svi = engine(*snf.as_model_guide(flow), Adam({"lr": 0.05}), Trace_ELBO())
        losses = [svi.step(data) for _ in range(30)]
        assert losses[-1] < 0.75 * losses[0]
        torch.testing.assert_close(other.state_dict(), before)


def test_a_loaded_store_reaches_a_new_flow(tmp_path):
    flow, data = perturb(snf.coupling_flow(2, blocks=1)), torch.randn(5, 2)
    expected = Trace_ELBO().loss(*snf.as_model_guide(flow), data)
    state = copy.deepcopy(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    assert Trace_ELBO().loss(*snf.as_model_guide(snf.coupling_flow(2, blocks=1)), data) == expected


def local_model(x):
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", standard_normal(2))
        pyro.sample("x", dist.Normal(z, 1.0).to_event(1), obs=x)


def log_joint(z, x):
    return log_normal(z) + log_normal(x, z)


def amortized(flow):
    def guide(x):
        pyro.module("flow", flow)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", flow(x, target=lambda z: log_joint(z, x)))

    return guide


@pytest.mark.parametrize("engine", [SVI, snf.CompiledSVI])
def test_an_amortized_guide_learns_on_any_batch_size(engine):
    layers = [snf.Affine(2, 2, hidden=(16,)), snf.Langevin(0.05, 2, snf.Schedule(2, 0.9))]
    guide = amortized(snf.SNF(standard_normal(2), layers))
    svi = engine(local_model, guide, Adam({"lr": 0.01}), Trace_ELBO())
    for size in [5, 5, 3, 1, *[128] * 150]:
        svi.step(2**0.5 * torch.randn(size, 2))
    x = torch.randn(6, 2)
    elbo = -Trace_ELBO(num_particles=2000, vectorize_particles=True).loss(local_model, guide, x)
    gap = (dist.Normal(0.0, 2**0.5).log_prob(x).sum().item() - elbo) / len(x)
    assert -0.01 < gap < 0.05


def test_importance_sampling_with_a_conditional_base():
    flow = snf.SNF(lambda x: dist.Normal(0.3 * x, 1.0), [snf.MALA(0.3, 2, [0.4, 0.8])])
    x = torch.tensor([[1.0, -2.0]])
    weights = torch.stack(Importance(local_model, amortized(flow), 300).run(x).log_weights).exp()
    assert_mean(weights, dist.Normal(0.0, 2**0.5).log_prob(x).sum().exp())
    with pytest.raises(NotImplementedError, match="ReweightedWakeSleep"):
        ReweightedWakeSleep(2).loss_and_grads(local_model, amortized(flow), x)


@pytest.mark.parametrize("loss", [Trace_ELBO, TraceGraph_ELBO])
@pytest.mark.parametrize("joint", [False, True])
def test_a_site_keeps_the_score_term(loss, joint):
    """One Metropolis step aimed at N(1, 1), and a final target of N(2, 1)."""
    flow = snf.SNF(
        standard_normal(1), [snf.Affine(1), snf.Metropolis(1.0)], lambda x: log_normal(x, 1.0)
    )

    def model():
        pyro.sample("z", dist.Normal(2.0, 1.0).expand([2, 1] if joint else [1]).to_event(1 + joint))

    def guide():
        pyro.module("flow", flow)
        pyro.sample("z", flow().expand([2]).to_event(1) if joint else flow())

    elbo, gradients = loss(num_particles=20_000, vectorize_particles=True), []
    for _ in range(12):
        flow.zero_grad()
        elbo.loss_and_grads(model, guide)
        gradients.append(-flow.layers[0].loc.grad / (1 + joint))
    assert_mean(torch.cat(gradients), 1.834, 0.001)


def test_a_prior_is_scored_by_the_reverse_chain():
    flow = snf.SNF(standard_normal(2), [snf.VAELayer(*[lambda x: dist.Normal(x, 1.0)] * 2)])
    prior, x = flow(), torch.tensor([0.5, -1.0])
    prior.sample()
    estimates = prior.expand([50_000]).log_prob(x).exp()
    assert_mean(estimates, dist.Normal(0.0, 2**0.5).log_prob(x).sum().exp())
    with pytest.raises(ValueError, match="only score the value that it drew"):
        prior.score_parts(x)


def test_a_prior_learns_across_accept_and_reject():
    layers = [snf.Affine(1), snf.Metropolis(1.0)]
    flow = snf.SNF(standard_normal(1), layers, lambda x: log_normal(x, 1.0)).double()
    x, step = torch.zeros(200_000, 1).double(), flow.layers[1].log_step_size
    gradients = [torch.autograd.grad(flow().log_prob(x).mean(), step)[0] for _ in range(10)]
    sides = []
    for shift in (0.1, -0.2):
        step.data += shift
        torch.manual_seed(1)
        sides.append(flow().log_prob(x).mean().item())
    assert_mean(torch.stack(gradients), (sides[0] - sides[1]) / 0.2, 0.01)


def test_a_deterministic_flow_scores_with_its_current_parameters():
    flow = snf.coupling_flow(2, blocks=1).eval()
    distribution = flow()
    x = distribution.rsample((4,))
    perturb(flow)
    torch.testing.assert_close(distribution.log_prob(x), flow.pull(x.clone()).log_density)


def test_fit_takes_a_flow_as_a_prior():
    flow = snf.SNF(standard_normal(2), [snf.Coupling(2, hidden=(4,)), snf.Affine(2)])
    flow.layers[1].loc.data += 3

    def model(x):
        pyro.sample("x", dist.Normal(pyro.sample("z", flow()), 1.0).to_event(1), obs=x)

    result = snf.fit(model, (torch.ones(2),), seed=0, progress=False)
    assert_mean(result.sample(4000)["z"], 2.0, 0.02)
    assert result.log_evidence == pytest.approx(-2 - math.log(4 * math.pi), abs=0.03)


def test_fit_refuses_a_prior_that_has_no_density():
    flow = snf.SNF(standard_normal(2), [snf.VAELayer(*[lambda x: dist.Normal(x, 1.0)] * 2)])
    with pytest.raises(ValueError, match="not a fixed function"):
        snf.fit(lambda: pyro.sample("z", flow()), progress=False)


def test_which_targets_see_the_condition():
    def shifted(x, condition=None):
        return log_normal(x, condition)

    def plain(x, mean=0.0):
        return log_normal(x, mean)

    def unclear(x, y=None):
        return log_normal(x)

    base, shift = standard_normal(2), torch.tensor([[3.0, 0.0], [0.0, 1.0]])
    assert snf.reverse_kl(snf.SNF(base, [], plain), 10, shift) == pytest.approx(0, abs=1e-6)
    for target in (shifted, lambda x, y: log_normal(x, y)):
        kl = snf.reverse_kl(snf.SNF(base, [], target), 20_000, shift)
        assert kl == pytest.approx(2.5, abs=0.05)
    with pytest.raises(TypeError, match="name it condition"):
        snf.reverse_kl(snf.SNF(base, [], unclear), 10, shift)
    with pytest.raises(ValueError, match="takes a condition, y"):
        snf.SNF(base, [], lambda x, y: x).push(1)
    with pytest.raises(ValueError, match=r"push the shape \(n, len\(condition\)\)"):
        snf.coupling_flow(2, 2).push(5, shift)
