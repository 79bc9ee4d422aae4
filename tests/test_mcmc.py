import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Trace_ELBO, TraceGraph_ELBO

import pyro_snf as snf
from tests.common import assert_mean

pytestmark = pytest.mark.usefixtures("double")
LAYERS = [snf.Metropolis, snf.MALA, snf.HMC, snf.Langevin, snf.Underdamped]
#: dELBO/dm by quadrature, for x ~ N(m, 1), a Metropolis step aimed at N(1, 1), target N(2, 1).
SLOPES = [(0.0, 1.834), (2.0, -0.166)]


def normal(mean):
    return lambda x: dist.Normal(mean, 1.0).log_prob(x).sum(-1)


def standard(dim=1):
    return dist.Normal(torch.zeros(dim), 1.0)


@pytest.mark.parametrize(("mean", "slope"), SLOPES)
def test_reverse_kl_gradient_across_accept_reject(mean, slope):
    # Halfway from N(0, 1) to N(2, 1) lies N(1, 1).
    flow = snf.SNF(standard(), [snf.Affine(1), snf.Metropolis(1.0, beta=0.5)], normal(2.0))
    loc = flow.layers[0].loc
    loc.data.fill_(mean)
    slopes = [-torch.autograd.grad(snf.reverse_kl(flow, 20_000), loc)[0] for _ in range(30)]
    assert_mean(torch.stack(slopes), slope, slack=5e-4)
    assert torch.stack(slopes).std() < 0.03


def test_forward_kl_gradient_across_accept_reject():
    # The same chain read from its other end: data N(0, 1), shifted by -loc, scored by N(2, 1).
    base = dist.Normal(torch.tensor([2.0]), 1.0)
    flow = snf.SNF(base, [snf.Metropolis(1.0), snf.Affine(1)], normal(1.0))
    losses = (snf.forward_kl(flow, torch.randn(20_000, 1)) for _ in range(30))
    slopes = [torch.autograd.grad(loss, flow.layers[1].loc)[0] for loss in losses]
    assert_mean(torch.stack(slopes), 1.834, slack=5e-4)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceGraph_ELBO])
@pytest.mark.parametrize(("mean", "slope"), SLOPES)
def test_metropolis_kernel_as_a_pyro_site(elbo, mean, slope):
    def guide():
        m = pyro.param("m", torch.tensor([mean]))
        x = pyro.sample("x", dist.Normal(m, 1.0).to_event(1))
        pyro.sample("y", snf.MetropolisKernel(x, normal(1.0), 1.0))

    def model():
        y = pyro.sample("y", dist.Normal(torch.tensor([2.0]), 1.0).to_event(1))
        pyro.sample("x", snf.MetropolisKernel(y, normal(1.0), 1.0))

    loss, slopes = elbo(20_000, 0, vectorize_particles=True), []
    for _ in range(30):
        loss.loss_and_grads(model, guide)
        slopes.append(-pyro.param("m").grad)
        pyro.param("m").grad = None
    assert_mean(torch.stack(slopes), slope, slack=5e-4)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceGraph_ELBO])
def test_a_chain_of_sites_has_the_gradient_of_the_layers(elbo):
    kernels = [snf.MALAKernel, snf.LangevinKernel, snf.MetropolisKernel]

    def guide():
        x = pyro.sample("x0", dist.Normal(pyro.param("m", torch.zeros(1)), 1.0).to_event(1))
        for t, kernel in enumerate(kernels):
            x = pyro.sample(f"x{t + 1}", kernel(x, normal(1.0), 0.6))

    def model():
        x = pyro.sample("x3", dist.Normal(torch.tensor([2.0]), 1.0).to_event(1))
        for t in (2, 1, 0):
            x = pyro.sample(f"x{t}", kernels[t](x, normal(1.0), 0.6))

    layers = [layer(0.6, beta=0.5) for layer in (snf.MALA, snf.Langevin, snf.Metropolis)]
    flow = snf.SNF(standard(), [snf.Affine(1), *layers], normal(2.0))
    differences = []
    for _ in range(30):
        elbo(10_000, 0, vectorize_particles=True).loss_and_grads(model, guide)
        (expected,) = torch.autograd.grad(snf.reverse_kl(flow, 10_000), flow.layers[0].loc)
        differences.append(pyro.param("m").grad - expected)
        pyro.param("m").grad = None
    assert_mean(torch.stack(differences), 0.0)
    assert torch.stack(differences).std() < 0.1


@pytest.mark.parametrize("kernel", [snf.MetropolisKernel, snf.MALAKernel, snf.HMCKernel])
def test_adjusted_kernels_keep_their_target(kernel):
    def log_gamma(x):  # the law of the log of a Gamma(3, 1) variable
        return (3 * x - x.exp()).sum(-1)

    start = x = dist.Gamma(3.0, 1.0).sample((50_000, 2)).log()
    for step in range(4):
        x = pyro.sample(f"x{step}", kernel(x, log_gamma, 0.5))
    assert (x != start).double().mean() > 0.8
    assert_mean(x.exp(), 3.0)
    assert_mean(x, torch.digamma(torch.tensor(3.0)))


@pytest.mark.parametrize(
    "kernel",
    [
        snf.MetropolisKernel,
        snf.MALAKernel,
        snf.HMCKernel,
        snf.LangevinKernel,
        snf.UnderdampedKernel,
    ],
)
def test_kernels_follow_plates(kernel):
    def model():
        with pyro.plate("particles", 5):
            return pyro.sample("x", kernel(torch.zeros(4), normal(1.0), 0.1))

    trace = pyro.poutine.trace(model).get_trace()
    trace.compute_log_prob()
    assert trace.nodes["x"]["log_prob"].shape == (5,)
    assert len(trace.nodes["x"]["value"].unique(dim=0)) > 1
    assert kernel(torch.zeros(3, 4), normal(1.0), 0.1).sample((2,)).shape == (2, 3, 4)


def test_langevin_kernel_is_the_euler_step():
    x, h = torch.randn(5, 2), 0.2
    kernel = snf.LangevinKernel(x, normal(1.0), h)
    y, log_ratio, _ = kernel.transition()
    forward = dist.Normal(x + h * (1 - x), math.sqrt(2 * h)).to_event(1).log_prob(y)
    backward = dist.Normal(y + h * (1 - y), math.sqrt(2 * h)).to_event(1).log_prob(x)
    torch.testing.assert_close(kernel.log_prob(y), forward)
    torch.testing.assert_close(log_ratio, backward - forward)


def test_underdamped_kernel_density():
    def kernel(state):
        return snf.UnderdampedKernel(state, lambda x: -(x**4).sum(-1), 0.5, retention=0.6)

    state, axis = torch.tensor([0.7, -0.4]), torch.linspace(-14, 14, 1401)
    grid = torch.cartesian_prod(axis, axis)
    mass = kernel(state).log_prob(grid).exp() * (axis[1] - axis[0]) ** 2
    assert mass.sum().item() == pytest.approx(1, abs=1e-3)
    assert_mean(kernel(state).sample((50_000,)), mass @ grid)

    end, log_ratio, _ = kernel(state).transition()
    flip = torch.tensor([1.0, -1.0])
    backward = kernel(end * flip).log_prob(state * flip)
    torch.testing.assert_close(log_ratio, backward - kernel(state).log_prob(end))


@pytest.mark.parametrize("layer", [snf.Metropolis, snf.MALA, snf.HMC])
@pytest.mark.parametrize(
    "target",
    [
        lambda x: torch.where(x > 0, -x, -math.inf).sum(-1),
        lambda x: (x.clamp(min=0).log() - x).sum(-1),
        lambda x: (x.log() - x).sum(-1),
    ],
)
def test_infinite_energy_is_rejected_with_finite_gradients(layer, target):
    layer = layer(0.7, steps=2, beta=snf.Schedule(2))
    x = torch.full((64, 1), 0.3, requires_grad=True)
    step = layer.push(x, snf.Context(snf.Bridge(target, normal(0.0))))
    assert (step.value > 0).all() and (step.value == x).any()
    total = (step.value[:, 0] + step.log_ratio + step.log_choice).sum()
    for gradient in torch.autograd.grad(total, [x, *layer.parameters()]):
        assert gradient.isfinite().all()


@pytest.mark.parametrize("layer", [snf.Langevin, snf.Underdamped])
def test_unadjusted_steps_survive_a_steep_scale(layer):
    def funnel(x):
        return -(x[..., 0] ** 2) / 2 - x[..., 1] ** 2 * (-6 * x[..., 0]).exp() / 2 - 3 * x[..., 0]

    flow = snf.SNF(standard(2), [layer(0.05, steps=4)], funnel)
    loss = snf.reverse_kl(flow, 20_000)
    assert loss.isfinite()
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, list(flow.parameters())))


def test_t_steps_cost_t_plus_one_evaluations():
    calls = []

    def target(x):
        calls.append(x)
        return normal(1.0)(x)

    layers = [snf.Underdamped(0.1, 3, snf.Schedule(3)), snf.MALA(0.1, 2, 0.5), snf.Langevin(0.1)]
    snf.SNF(standard(), [*layers, snf.Metropolis(0.1, 2)], target).push(4)
    assert len(calls) == 8 + 1


def test_training_learns_step_size_and_schedule():
    layer = snf.Underdamped(0.05, 4, snf.Schedule(4))
    flow = snf.SNF(standard(2), [layer], normal(1.5))
    before, betas = snf.reverse_kl(flow, 4000).item(), layer.beta().detach()
    optimizer = torch.optim.Adam(flow.parameters(), 0.1)
    for _ in range(80):
        optimizer.zero_grad()
        snf.reverse_kl(flow, 128).backward()
        optimizer.step()
    assert snf.reverse_kl(flow, 4000) < 0.4 * before
    assert not torch.allclose(layer.beta(), betas, atol=0.01)


@given(st.lists(st.floats(-8, 8), min_size=2, max_size=12))
def test_a_schedule_increases_within_its_ends(log_gaps):
    schedule = snf.Schedule(len(log_gaps) - 1, 0.2, 0.9).double()
    schedule.log_gaps.data = torch.tensor(log_gaps, dtype=torch.float64)
    betas = torch.cat([torch.tensor([0.2]), schedule(), torch.tensor([0.9])])
    assert (betas.diff() > 0).all()


@pytest.mark.parametrize("layer", LAYERS)
def test_bad_input_names_the_layer(layer):
    for arguments in [(0.0,), (math.nan,), (0.1, 0), (0.1, 1, 1.5), (0.1, 2, snf.Schedule(3))]:
        with pytest.raises(ValueError, match=layer.__name__):
            layer(*arguments)
    with pytest.raises(ValueError, match=f"{layer.__name__} moves towards a target"):
        snf.SNF(standard(), [layer(0.1)]).push(2)
    with pytest.raises(ValueError, match="one log density for each point"):
        snf.SNF(standard(), [layer(0.1)], lambda x: -(x**2)).push(2)
