"""One contract, for every layer."""

import copy
import math
import pickle

import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms

import pyro_snf as snf
from pyro_snf.compile.captured import Captured
from tests.common import assert_mean, perturb

DIM = 3
LOG_Z = 0.7
LAYERS = {
    "Affine": lambda: snf.Affine(DIM),
    "LULinear": lambda: snf.LULinear(DIM),
    "Permute": lambda: snf.Permute(DIM, torch.randperm(DIM)),
    "Coupling": lambda: snf.Coupling(DIM, hidden=(8,)),
    "Coupling spline": lambda: snf.Coupling(DIM, kind="spline", hidden=(8,), bound=2.0),
    "FromTransform": lambda: snf.FromTransform(transforms.householder(DIM)),
    "Metropolis": lambda: snf.Metropolis(0.6, steps=3, beta=snf.Schedule(3)),
    "MALA": lambda: snf.MALA(0.3, steps=2, beta=[0.3, 0.8]),
    "HMC": lambda: snf.HMC(0.7, steps=2, beta=snf.Schedule(2), leapfrog_steps=2),
    "Langevin": lambda: snf.Langevin(0.1, steps=3, beta=snf.Schedule(3)),
    "Langevin bounded": lambda: snf.Langevin(0.1, steps=2, beta=0.5, max_drift=0.1),
    "Underdamped": lambda: snf.Underdamped(torch.full((DIM,), 0.4), 3, snf.Schedule(3)),
    "Reversed": lambda: snf.Reversed(snf.Underdamped(0.4, 2, [0.7, 0.2])),
    "Chain": lambda: snf.Chain(
        [snf.Affine(DIM), snf.Metropolis(0.5, beta=0.5), snf.Langevin(0.1), snf.LULinear(DIM)]
    ),
}

pytestmark = pytest.mark.usefixtures("double")


def posterior():
    return dist.Normal(torch.tensor([0.3, -0.2, 0.1]), torch.tensor([0.9, 0.85, 1.0])).to_event(1)


def target(x):
    return posterior().log_prob(x) + LOG_Z


def build(name):
    return snf.SNF(dist.Normal(torch.zeros(DIM), 1.0), [perturb(LAYERS[name](), 0.07)], target)


def pushed(flow, seed=1):
    torch.manual_seed(seed)
    return flow.push(5)[:2]


@pytest.fixture(params=LAYERS)
def name(request):
    return request.param


def test_every_public_layer_is_covered():
    public = {x for x in vars(snf).values() if isinstance(x, type) and issubclass(x, snf.Layer)}
    assert public - {snf.Layer, snf.Bijection} == {type(make()) for make in LAYERS.values()}


@pytest.mark.parametrize("batch", [(), (1,), (4,), (2, 3)])
def test_shapes(name, batch):
    flow = build(name)
    context = snf.Context(snf.Bridge(target, flow.base.log_prob))
    for kernel in (flow.layers[0].push, flow.layers[0].pull):
        value, log_ratio, log_choice = kernel(torch.randn(*batch, DIM), context)
        assert value.shape == (*batch, DIM)
        assert log_ratio.shape == batch
        assert log_choice.shape == batch if torch.is_tensor(log_choice) else log_choice == 0
    path = flow.push(batch)
    assert path.log_density.shape == batch
    assert len(path.states) == 2 and path.states[-1] is path.value


@torch.no_grad()
def test_mean_weight_is_z_in_both_directions(name):
    flow = build(name)
    path = flow.push(100_000)
    flow.push(3)  # a later draw, and a clone, must not disturb the weight
    weights = (target(path.value.clone()) - path.log_density).exp()
    assert weights.std() < 10
    assert_mean(weights, math.exp(LOG_Z))
    assert_mean(weights[:, None] * path.value, math.exp(LOG_Z) * posterior().mean)

    x = posterior().sample((100_000,))
    weights = (flow.pull(x).log_density - target(x)).exp()
    assert weights.std() < 10
    assert_mean(weights, math.exp(-LOG_Z))


@pytest.mark.parametrize("direction", ["push", "pull"])
def test_gradients_match_finite_differences(name, direction):
    """With the noise fixed and no decision flipped, value, weight and log_choice are smooth."""
    flow = build(name)
    x = torch.randn(6, DIM, requires_grad=True)

    def total():
        torch.manual_seed(1)
        context = snf.Context(snf.Bridge(target, flow.base.log_prob))
        value, log_ratio, log_choice = getattr(flow.layers, direction)(x, context)
        return (value.sin().sum(-1) + 0.7 * log_ratio + 0.3 * log_choice).sum()

    inputs = [x, *flow.parameters()]
    for tensor, gradient in zip(inputs, torch.autograd.grad(total(), inputs), strict=True):
        step = 1e-6 * torch.randn_like(tensor)
        with torch.no_grad():
            tensor += step
            above = total()
            tensor -= 2 * step
            below = total()
            tensor += step
        torch.testing.assert_close(
            (above - below) / 2, (gradient * step).sum(), rtol=1e-4, atol=1e-12
        )


def test_state_dict(name):
    flow, other = build(name), build(name)
    other.load_state_dict(flow.state_dict())
    torch.testing.assert_close(pushed(other), pushed(flow))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_equal_and_independent(name, duplicate):
    flow = build(name)
    before = pushed(flow)
    twin = duplicate(flow)
    torch.testing.assert_close(pushed(twin), before)
    perturb(twin)
    torch.testing.assert_close(pushed(flow), before)


def test_capture(name):
    flow = build(name)
    flow.layers.add_module("1", perturb(snf.Affine(DIM)))

    def step(data):
        loss = snf.reverse_kl(flow, 8) + snf.forward_kl(flow, data)
        return [loss.detach(), *torch.autograd.grad(loss, list(flow.parameters()))]

    captured = Captured(step, "The step", [flow])
    for seed in range(4):
        data = torch.randn(8, DIM)
        perturb(flow, 0.01)
        torch.manual_seed(seed)
        actual = captured(data)
        torch.manual_seed(seed)
        torch.testing.assert_close(list(actual), step(data))
    assert captured.path == "graph"
