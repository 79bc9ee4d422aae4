import copy
import math

import matplotlib
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import pyro_snf as snf
from pyro_snf.recipes import standard_normal
from tests.common import assert_mean

matplotlib.use("Agg")


def train(*args, **kwargs):
    return snf.train(*args, **{"progress": False, "seed": 0, **kwargs})


def affine(target=None, context_dim=0):
    torch.manual_seed(0)
    return snf.SNF(standard_normal(2), [snf.Affine(2, context_dim, hidden=(16,))], target)


def around(mean):
    return lambda x: -((x - mean) ** 2).sum(-1) / 2


@pytest.mark.parametrize(("weight", "expected"), [(0, -1.0), (0.5, 0.0), (1, 1.0)])
def test_the_loss_mixes_data_and_energy(weight, expected):
    """With a fixed scale, the optimal mean is the weighted mean of the two."""
    flow = affine(around(1.0))
    flow.layers[0].log_scale.requires_grad_(False)
    losses = train(flow, torch.randn(5000, 2) - 1, steps=300, lr=0.05, reverse_weight=weight)
    assert len(losses) == 300
    torch.testing.assert_close(flow.layers[0].loc, torch.full((2,), expected), atol=0.06, rtol=0)


@pytest.mark.parametrize("source", ["arrays", "loader", "generator", "energy"])
def test_conditional_training(source):
    y = torch.randn(4000, 1)
    x = y + torch.randn(4000, 2)
    inputs = {
        "arrays": (x, y),
        "loader": (DataLoader(TensorDataset(x, y[:, 0]), 500, shuffle=False),),
        "generator": (((x, y) for _ in range(200)),),
        "energy": (None, y),
    }
    flow = affine(lambda x, y: around(y)(x), 1)
    train(flow, *inputs[source], steps=200, lr=0.02)
    for value in (-1.0, 1.0):
        assert_mean(flow.push(5000, torch.tensor([value])).value, value, 0.1)


@pytest.mark.parametrize(
    "form",
    [
        lambda a: a,
        lambda a: a.astype(">f4"),
        lambda a: a.astype(np.int16),
        lambda a: np.asfortranarray(a[::-1])[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: pd.DataFrame(a, index=range(len(a), 0, -1)).convert_dtypes(),
        lambda a: a.tolist(),
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: [torch.tensor(a)],
    ],
)
def test_data_as_users_have_it(form):
    data = np.random.default_rng(0).integers(-5, 5, (40, 2)).astype(float)
    expected = train(affine(), torch.tensor(data).float(), steps=5)
    assert train(affine(), form(data), steps=5) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.array([[1.0, 2.0], [3.0, np.nan]]),), "nan in row 1, column 1"),
        ((np.ma.masked_equal([[1.0, 2.0]], 2),), "masked"),
        ((pd.DataFrame({"a": [1.0], "b": ["x"]}),), "table of numbers"),
        ((torch.zeros(5),), "reshape"),
        ((torch.zeros(0, 2),), "at least one"),
        ((torch.zeros(5, 3),), "Affine has dimension 2"),
        ((torch.zeros(5, 2), torch.zeros(4, 1)), "5 rows of data, but 4 conditions"),
        ((iter([torch.zeros(5, 2)] * 0),), "no more batches"),
        ((), "pass data, or a target"),
    ],
)
def test_bad_data_are_refused_and_nothing_changes(args, message):
    flow = affine()
    with pytest.raises(ValueError, match=message):
        train(flow, *args)
    assert not flow.layers[0].loc.any()


def test_a_target_without_mass_leaves_the_flow_as_it_was():
    flow = affine(lambda x: x.sum(-1) * math.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        train(flow)
    assert not flow.layers[0].loc.any()


def test_training_touches_nothing_else():
    class Energy(torch.nn.Linear):
        def forward(self, x):
            return around(super().forward(x))(x)

    flow = affine(Energy(2, 2))
    target, state = copy.deepcopy(flow.target.state_dict()), torch.get_rng_state()
    assert len(train(flow, callback=lambda step, loss: step == 7)) == 7
    torch.testing.assert_close(flow.target.state_dict(), target)
    assert torch.equal(state, torch.get_rng_state()) and dist.is_validation_enabled()


@pytest.mark.parametrize(
    "recipe", [snf.coupling_flow, snf.glow_flow, snf.autoregressive_flow, snf.residual_flow]
)
def test_a_recipe_learns_a_curved_density_in_any_units(recipe):
    z = torch.randn(6000, 2)
    data = torch.stack([1e3 * z[:, 0] + 1e4, 1e-3 * (z[:, 0] ** 2 / 2 + z[:, 1] / 2)], -1)
    flow = recipe(2, blocks=2 if recipe is snf.coupling_flow else 3, hidden=(16, 16))
    train(flow, data[:4000], steps=400 if recipe is snf.glow_flow else 200, lr=0.015)
    entropy = -(standard_normal(2).log_prob(z[4000:]).mean() + math.log(2))
    # The best Gaussian is 0.55 above the entropy.
    assert -0.01 < snf.forward_kl(flow.eval(), data[4000:]) - entropy < 0.15


def test_an_annealed_flow_weighs_two_modes():
    modes = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.3, 0.7])),
        dist.Normal(torch.tensor([[-1.5, 0.0], [1.5, 0.0]]), 0.5).to_event(1),
    )
    flow = snf.annealed_flow(2, modes.log_prob, blocks=1, hidden=(16,))
    train(flow, steps=100, lr=0.02)
    with torch.no_grad():
        path = flow.push(10_000)
    weights = (modes.log_prob(path.value) - path.log_density).exp()
    assert weights.std() < 0.6
    assert_mean(weights * (path.value[:, 0] > 0), 0.7, 0.001)


def test_a_last_metropolis_layer_adds_no_noise_to_the_gradient():
    gradients = []
    for moves in ([], [snf.Chain([snf.Metropolis(0.5, 5)])]):
        flow = snf.SNF(standard_normal(2), [snf.Affine(2), *moves], around(3.0))
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(snf.reverse_kl(flow, 64), flow.layers[0].loc))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_plot_layers_shows_each_state():
    flow = snf.SNF(standard_normal(1), [snf.Slice(1, 1), snf.Affine(2)])
    data = torch.randn(30, 2)
    figure = snf.plot_layers(flow, data)
    assert [axes.get_title() for axes in figure.axes] == ["data", "1: Affine", "0: Slice"]
    np.testing.assert_allclose(figure.axes[0].collections[0].get_offsets(), data)
    assert len(snf.plot_layers(flow, n=50).axes[-1].collections[0].get_offsets()) == 50


def test_repeated_sampling_follows_the_flow_as_it_changes():
    flow = snf.SNF(standard_normal(2), [snf.Affine(2)])
    for shift in (0.0, 3.0):
        with torch.no_grad():
            flow.layers[0].loc.fill_(shift)
        draws = flow.sample(300_000)
        assert len(draws.unique(dim=0)) > 0.999 * len(draws)
        assert_mean(draws, shift)
    flow.sample(2**15)
    assert flow._sampler.path == "graph"
    copied = copy.deepcopy(flow)
    flow.base = dist.Normal(torch.full((2,), 5.0), 1.0).to_event(1)
    assert_mean(flow.sample(2**15), 8.0)
    assert_mean(copied.sample(4096), 3.0)
    assert flow.training
    with pytest.raises(ValueError, match="n >= 1"):
        flow.sample(0)


def test_a_slice_of_a_chain_shares_its_layers():
    layers = snf.coupling_block(2)
    assert isinstance(layers[1:3], snf.Chain) and list(layers[1:3]) == [layers[1], layers[-2]]
