import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import transforms
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam

import pyro_snf as snf
from tests.common import perturb

BIJECTIONS = [
    snf.Affine,
    snf.LULinear,
    snf.Permute,
    lambda dim: snf.Coupling(dim, hidden=(8, 8)),
    lambda dim: snf.Coupling(dim, kind="spline", hidden=(8,), bins=5, bound=3.0),
]


@given(st.sampled_from(BIJECTIONS), st.integers(1, 6), st.integers(0, 10**6))
def test_round_trip_and_jacobian(make, dim, seed):
    torch.manual_seed(seed)
    layer = perturb(make(dim), 0.3).double()
    x = 2 * torch.randn(dim, dtype=torch.float64)
    y, log_det, _ = layer.push(x)
    jacobian = torch.autograd.functional.jacobian(layer, x)
    torch.testing.assert_close(log_det, jacobian.slogdet().logabsdet)
    torch.testing.assert_close(layer.pull(y)[:2], (x, -log_det))


@pytest.mark.parametrize("make", BIJECTIONS)
def test_in_transformed_distribution(make):
    base = dist.Normal(torch.zeros(4), 1.0).to_event(1)
    layers = [perturb(make(4)), perturb(snf.Affine(4))]
    assert isinstance(layers[0], dist.TransformModule)
    distribution = dist.TransformedDistribution(base, layers)
    x = distribution.rsample((7,))
    torch.testing.assert_close(distribution.log_prob(x), snf.SNF(base, layers).pull(x).log_density)


def test_trains_inside_a_pyro_guide():
    layer = snf.Affine(2)

    def model():
        pyro.sample("z", dist.Normal(torch.tensor([2.0, -1.0]), 0.5).to_event(1))

    def guide():
        pyro.module("layer", layer)
        base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
        pyro.sample("z", dist.TransformedDistribution(base, [layer]))

    svi = SVI(model, guide, Adam({"lr": 0.03}), Trace_ELBO(64, 0, vectorize_particles=True))
    for _ in range(250):
        svi.step()
    torch.testing.assert_close(layer.loc.detach(), torch.tensor([2.0, -1.0]), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "make", [*BIJECTIONS[:2], *BIJECTIONS[3:], lambda d: snf.FromTransform(transforms.spline(d))]
)
def test_no_stale_score_after_an_optimiser_step(make):
    flow = snf.SNF(dist.Normal(torch.zeros(2), 1.0), [perturb(make(2))])
    optimizer = torch.optim.SGD(flow.parameters(), lr=0.1)
    x = flow.push(8).value.detach()
    before = snf.forward_kl(flow, x)
    before.backward()
    optimizer.step()
    assert snf.forward_kl(flow, x) == snf.forward_kl(flow, x.clone()) != before


@pytest.mark.parametrize("values", [[-100.0, -3.0, 3.0, 100.0], [-50.0, 4.0, 7.0, 1e20]])
def test_spline_tails(values):
    layer = perturb(snf.Coupling(2, kind="spline", bound=3.0), 0.2)
    x = torch.stack([torch.randn(4), torch.tensor(values)], -1).requires_grad_()
    y, log_det, _ = layer.push(x)
    back, inverse_log_det, _ = layer.pull(y)
    assert torch.equal(back, x) and not log_det.any()
    total = back.sum() + log_det.sum() + inverse_log_det.sum()
    for gradient in torch.autograd.grad(total, [x, *layer.parameters()]):
        assert gradient.isfinite().all()


def test_a_flow_converts_its_base_too():
    base = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
    path = snf.SNF(base, [snf.Coupling(2)]).double().push(3)
    assert path.value.dtype == path.log_density.dtype == torch.float64
    assert base.loc.dtype == torch.float32


def test_conditional_coupling():
    flow = snf.SNF(dist.Normal(torch.zeros(2), 1.0), [perturb(snf.Coupling(2, context_dim=3))])
    condition = torch.randn(5, 3)
    path = flow.push(5, condition)
    torch.testing.assert_close(flow.pull(path.value, condition).log_density, path.log_density)
    assert not torch.allclose(flow.pull(path.value, condition[0]).log_density, path.log_density)
    with pytest.raises(ValueError, match="Coupling needs a condition of size 3"):
        flow.push(5)


def test_pull_without_an_inverse_names_the_layer():
    class Cube(snf.Bijection):
        def map(self, x, condition):
            return x**3, (3 * x**2).log().sum(-1)

    for layer, name in [(Cube(2), "Cube"), (snf.FromTransform(transforms.planar(2)), "Planar")]:
        flow = snf.SNF(dist.Normal(torch.zeros(2), 1.0), [snf.Affine(2), layer])
        with pytest.raises(NotImplementedError, match=rf"(?s){name}\)? has no inverse.*layer 1"):
            flow.pull(flow.push(3).value)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: snf.Affine(3).push(torch.zeros(5, 1)), "Affine has dimension 3"),
        (lambda: snf.Affine(0), "dim >= 1"),
        (lambda: snf.Permute(3, [0, 1, 1]), "each of 0 to 2 once"),
        (lambda: snf.Coupling(2, kind="cubic"), "'affine' or 'spline'"),
        (lambda: snf.FromTransform(transforms.sylvester(2)), "wrong log-determinant"),
        (lambda: snf.Chain([transforms.planar(2)]), "FromTransform"),
        (lambda: snf.SNF(dist.Normal(0.0, 1.0), []), "over vectors"),
    ],
)
def test_bad_input(act, message):
    with pytest.raises((TypeError, ValueError), match=message):
        act()
