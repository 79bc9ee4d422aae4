"""The bound that TraceIWAE takes, on models whose evidence is known."""

import math
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, autoguide
from pyro.optim import Adam

import pyro_snf as snf
from pyro_snf import TraceIWAE
from pyro_snf.objectives.iwae.weights import Bound
from tests.common import assert_mean, gaussian, gaussian_log_evidence
from tests.test_pyro_sites import mixed


def normal(loc, scale=1.0):
    return dist.Normal(loc, scale).to_event(1)


def model(x, after=None, **plate):
    with pyro.plate("rows", plate.pop("size", len(x)), **plate) as rows:
        z = pyro.sample("z", normal(torch.zeros(2)))
        pyro.sample("x", normal(z), obs=x[rows % len(x)])
    if after is not None:
        after(z)


def guide(x, after=None, **plate):
    slope = pyro.param("slope", torch.tensor(0.2))
    with pyro.plate("rows", plate.pop("size", len(x)), **plate) as rows:
        pyro.sample("z", normal(slope * x[rows % len(x)]))


def log_evidence(x):
    return normal(torch.zeros(2), 2**0.5).log_prob(x)


def data(rows):
    return 2**0.5 * torch.randn(rows, 2, generator=torch.Generator().manual_seed(1))


def by_hand(x, particles, repeats):
    """Log weights by (repeat, particle, row)."""
    z = normal(0.2 * x).sample((repeats, particles))
    return normal(0 * z).log_prob(z) + normal(z).log_prob(x) - normal(0.2 * x).log_prob(z)


def log_mean(log_weights, dim=1):
    return log_weights.logsumexp(dim) - math.log(log_weights.shape[dim])


def bounds(loss, repeats, *args, **kwargs):
    return -torch.tensor([loss.loss(*args, **kwargs) for _ in range(repeats)], dtype=torch.float64)


def assert_same_mean(first, second):
    assert_mean(first, second.mean(), 4.5 * second.std().item() / len(second) ** 0.5)


def seeded_loss(loss, *args, **kwargs):
    torch.manual_seed(3)
    return loss.loss(*args, **kwargs)


def test_a_plate_gives_the_bound_of_each_row():
    x, loss = data(128), TraceIWAE(50)
    ours = bounds(loss, 100, model, guide, x) / 128
    assert_same_mean(ours, log_mean(by_hand(x, 50, 400)).mean(-1))
    assert_mean(log_evidence(x).mean() - ours, 0.007, 0.001)
    assert "each element of 'rows'" in loss.summary


def test_it_equals_the_hand_written_bound_of_the_same_draws():
    x, drawn = data(128), []

    def watched(x):
        drawn.append(poutine.trace(guide).get_trace(x).nodes["z"]["value"])

    loss = TraceIWAE(50, vectorize_particles=False).loss(model, watched, x)
    z = torch.stack(drawn[-50:])
    log_weights = normal(0 * z).log_prob(z) + normal(z).log_prob(x) - normal(0.2 * x).log_prob(z)
    assert -loss == pytest.approx(log_mean(log_weights, 0).sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    "after",
    [lambda z: pyro.deterministic("d", z.sum()), lambda z: pyro.factor("f", torch.zeros(()))],
)
def test_a_site_outside_that_adds_nothing_changes_nothing(after):
    x = data(128)
    plain = seeded_loss(TraceIWAE(50), model, guide, x)
    assert seeded_loss(TraceIWAE(50), model, guide, x, after) == pytest.approx(plain)


def test_a_given_minibatch_is_scaled_outside_the_logarithm():
    x, batch = data(16), {"size": 60_000, "subsample": torch.arange(16)}
    small = seeded_loss(TraceIWAE(50), model, guide, x) / 16
    assert seeded_loss(TraceIWAE(50), model, guide, x, **batch) / 60_000 == pytest.approx(small)
    rows = bounds(TraceIWAE(50), 100, model, guide, x, **batch) / 60_000
    assert_same_mean(rows, log_mean(by_hand(x, 50, 2000)).mean(-1))


@pytest.mark.parametrize("scale", [1 / 16, torch.tensor(1 / 16)])
def test_a_scale_multiplies_the_loss(scale):
    x, scaled = data(16), [poutine.scale(program, scale) for program in (model, guide)]
    plain = seeded_loss(TraceIWAE(50), model, guide, x)
    assert seeded_loss(TraceIWAE(50), *scaled, x) == pytest.approx(plain / 16)


def test_rows_may_be_weighted_and_masked():
    x, weights = data(4), torch.tensor([1.0, 2.0, 5.0, 0.5])
    mask = torch.tensor([True, True, False, True])
    pair = [poutine.mask(poutine.scale(p, weights), mask) for p in (model, guide)]
    expected = log_mean(by_hand(x, 5, 5000)) @ (weights * mask)
    assert_same_mean(bounds(TraceIWAE(5), 200, *pair, x), expected)
    (loss := TraceIWAE(5)).loss_and_grads(*pair, x)
    assert "gradient dreg" in loss.summary


@pytest.mark.parametrize("vectorize", [False, True])
def test_all_particles_see_one_minibatch(vectorize):
    seen = []

    def watched(x, **plate):
        seen.append(poutine.trace(model).get_trace(x, **plate).nodes["rows"]["value"].tolist())

    loss, x = TraceIWAE(6, vectorize_particles=vectorize), data(30)
    loss.loss(watched, guide, x, subsample_size=4)
    assert len(seen) > 1 and all(rows == seen[0] for rows in seen) and len(seen[0]) == 4
    expected = log_mean(by_hand(x, 6, 1000)).sum(-1)
    assert_same_mean(bounds(loss, 100, model, guide, x, subsample_size=4), expected)


def test_one_particle_is_the_elbo_and_l_snf():
    flow, x = mixed(), torch.randn(9, 3)
    pair = snf.as_model_guide(flow)
    torch.manual_seed(3)
    expected = pytest.approx(9 * snf.forward_kl(flow, x).item(), rel=1e-5)
    assert seeded_loss(Trace_ELBO(), *pair, x) == expected
    assert seeded_loss(TraceIWAE(1), *pair, x) == expected
    torch.manual_seed(3)
    assert TraceIWAE(1)(*pair)(x).item() == expected


@pytest.mark.parametrize("options", [{"groups": 4}, {"elbo_weight": 0.3}, {"joint": True}])
def test_other_objectives(options):
    x = data(8)
    log_weights = by_hand(x, 8, 5000)
    expected = {
        "groups": log_mean(log_weights.unflatten(1, (4, 2)), 2).mean(1).sum(-1),
        "elbo_weight": (0.3 * log_weights.mean(1) + 0.7 * log_mean(log_weights)).sum(-1),
        "joint": log_mean(log_weights.sum(-1)),
    }[next(iter(options))]
    assert_same_mean(bounds(TraceIWAE(8, **options), 200, model, guide, x), expected)


def test_a_site_outside_that_ties_the_rows_gives_the_joint_bound():
    def tie(z):
        pyro.sample("total", dist.Normal(z.sum(), 1.0), obs=torch.tensor(1.0))

    x, loss = data(2), TraceIWAE(2000)
    total = dist.Normal(x.sum() / 2, 3**0.5).log_prob(torch.tensor(1.0))
    assert_mean(bounds(loss, 30, model, guide, x, tie), log_evidence(x).sum() + total, 0.01)
    assert "One bound" in loss.summary


def test_a_global_latent_has_one_draw_for_all_particles():
    y = torch.tensor([2.0, -2.0, 3.0, -1.0, 0.5, 2.5])

    def hierarchy(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 6, subsample_size=3) as rows:
            z = pyro.sample("z", dist.Normal(mean, 0.5**0.5))
            pyro.sample("y", dist.Normal(z, 0.5**0.5), obs=y[rows])

    def broad(y):
        mean = pyro.sample("mean", dist.Normal(0.5, 0.6))
        with pyro.plate("rows", 6, subsample_size=3) as rows:
            pyro.sample("z", dist.Normal((mean + y[rows]) / 2, 0.7))

    # With many particles the rows are exact, and what is left is the mean's own divergence.
    gap = torch.distributions.kl_divergence(
        dist.Normal(0.5, 0.6), dist.Normal(y.sum() / 7, 7**-0.5)
    )
    assert_mean(bounds(TraceIWAE(200), 300, hierarchy, broad, y), gaussian_log_evidence(y) - gap)


@pytest.mark.parametrize("by_plate", [True, False])
def test_a_minibatch_under_a_global_latent_gives_the_elbo(by_plate):
    y = torch.tensor([3.0, -3.0])

    def minibatch(y):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        if by_plate:
            with pyro.plate("rows", 2, subsample_size=1) as rows:
                pyro.sample("y", dist.Normal(z, 1.0), obs=y[rows])
        else:
            with poutine.scale(scale=2.0):
                pyro.sample("y", dist.Normal(z, 1.0), obs=y[0])

    loss = TraceIWAE(50)
    values = bounds(loss, 50, minibatch, lambda y: pyro.sample("z", dist.Normal(0.0, 1.0)), y)
    assert_mean(values, -10 - math.log(2 * math.pi))
    assert values.mean() < gaussian_log_evidence(y) and "The ELBO" in loss.summary


def nested(y, inner=None, observed=True):
    with pyro.plate("groups", len(y), dim=-2):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", y.shape[1], subsample_size=inner, dim=-1) as rows:
            z = pyro.sample("z", dist.Normal(mean, 0.5**0.5))
            if observed:
                pyro.sample("y", dist.Normal(z, 0.5**0.5), obs=y[:, rows])


def test_nested_plates():
    y, prior, loss = torch.randn(5, 2), partial(nested, observed=False), TraceIWAE(3000)
    exact = sum(gaussian_log_evidence(group) for group in y)
    assert_mean(bounds(loss, 20, nested, prior, y), exact, 0.01)
    assert "each element of 'groups'." in loss.summary
    # With the rows subsampled, each group's mean has one draw.
    expected = (dist.Normal(0.0, 1.0).log_prob(y) - 0.5).sum()
    assert_mean(bounds(TraceIWAE(300), 200, nested, prior, y, 1), expected, 0.3)


def test_sequential_plates_and_plates_within_a_row():
    x = data(3)

    def looped(x, observed=True):
        rows = pyro.plate("rows", 3)
        z = [pyro.sample(f"z{i}", normal(0.2 * x[i] * (not observed))) for i in rows]
        for i in rows if observed else ():
            pyro.sample(f"x{i}", normal(z[i]), obs=x[i])

    def by_coordinate(x, observed=True):
        with pyro.plate("rows", dim=-2):
            with pyro.plate("latents", 2, dim=-1):
                z = pyro.sample("z", dist.Normal(0.2 * x * (not observed), 1.0))
            with pyro.plate("pixels", 2, dim=-1):
                if observed:
                    pyro.sample("x", dist.Normal(z.flip(-1), 1.0), obs=x.flip(-1))

    expected = log_mean(by_hand(x, 4, 10_000)).sum(-1)
    for program in (looped, by_coordinate):
        loss = TraceIWAE(4)
        assert_same_mean(bounds(loss, 150, program, partial(program, observed=False), x), expected)
        assert "each element of 'rows'." in loss.summary


@pytest.mark.parametrize("tied", [False, True])
def test_two_plates_side_by_side(tied):
    def two(x, observed=True):
        z = torch.zeros(2)
        for name in "ab":
            with pyro.plate(name, len(x)):
                before, z = z, pyro.sample(f"z_{name}", normal(0.2 * x * (not observed)))
                if observed:
                    pyro.sample(f"x_{name}", normal(z + tied * before.sum()), obs=x)

    x, loss = data(4), TraceIWAE(10)
    values = bounds(loss, 100, two, partial(two, observed=False), x)
    assert "'b'" in loss.summary and ("'a'" in loss.summary) != tied
    if not tied:
        assert_same_mean(values, 2 * log_mean(by_hand(x, 10, 5000)).sum(-1))


@pytest.mark.parametrize(
    "make",
    [
        autoguide.AutoNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoNormalMessenger,
        snf.AutoSNF,
    ],
)
def test_automatic_guides_train_to_the_evidence(make):
    y = torch.tensor([1.0, 2.0])
    automatic = make(gaussian)
    svi = snf.CompiledSVI(gaussian, automatic, Adam({"lr": 0.05}), TraceIWAE(8))
    for _ in range(150):
        svi.step(y)
    assert svi.path == "graph"
    assert_mean(bounds(TraceIWAE(500), 20, gaussian, automatic, y), gaussian_log_evidence(y), 0.005)


def test_control_flow_runs_one_by_one():
    def branching(observed=True):
        z = 0.0
        if pyro.sample("coin", dist.Bernoulli(0.5)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        if observed:
            pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor(2.0))

    loss = TraceIWAE(50)
    with pytest.warns(snf.SlowPathWarning, match="one by one"):
        values = bounds(loss, 20, branching, partial(branching, False))
    exact = dist.Normal(0.0, torch.tensor([1.0, 2**0.5])).log_prob(torch.tensor(2.0)).exp().mean()
    assert_mean(values.exp(), exact)


def test_a_particle_of_density_zero_is_passed_over():
    def half():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.factor("positive", torch.where(z > 0, 0.0, -math.inf))

    def shifted():
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0))

    loss = TraceIWAE(2000).differentiable_loss(half, shifted)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2), abs=0.1)
    assert pyro.param("loc").grad.isfinite()


@pytest.mark.parametrize("particles", [1, 5])
def test_the_compiled_step_is_the_eager_one(particles):
    runs = []
    for engine in (SVI, snf.CompiledSVI):
        pyro.clear_param_store()
        torch.manual_seed(0)
        svi = engine(model, guide, Adam({"lr": 0.05}), TraceIWAE(particles))
        losses = [svi.step(torch.randn(20, 2), subsample_size=8) for _ in range(8)]
        runs.append(torch.tensor([*losses, pyro.param("slope").item()]))
    torch.testing.assert_close(*runs)
    assert svi.path == "graph"


def test_bad_input():
    x = data(3)
    for options in ({"gradient": "x"}, {"groups": 3}, {"elbo_weight": 2}, {"paired": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            TraceIWAE(4, **options)
    with pytest.raises(ValueError, match="num_particles=0"):
        TraceIWAE(0)
    with pytest.raises(ValueError, match="'z' is not in the guide"):
        TraceIWAE(3).loss(model, lambda x: None, x)
    with pytest.raises(ValueError, match="site 'x'"):
        TraceIWAE(3).loss(lambda x: model(x * math.nan), guide, x)
    loss = TraceIWAE(3)
    loss.loss(lambda x: model(x), guide, x)
    assert pickle.loads(pickle.dumps(loss)).num_particles == 3


@given(st.integers(1, 4), st.integers(1, 4), st.sampled_from([0, 0.3, 1]), st.integers(0, 99))
def test_weights_are_the_derivative_and_baselines_ignore_their_particle(groups, size, mix, seed):
    generator, bound = torch.Generator().manual_seed(seed), Bound(groups, mix)
    log_weights = 30 * torch.randn(groups * size, 3, generator=generator, dtype=torch.float64)
    derivative = torch.func.grad(lambda x: bound.value(x).sum())(log_weights)
    torch.testing.assert_close(bound.weights(log_weights), derivative)
    moved = log_weights.clone()
    moved[0] += 100
    baselines = [bound.value(x) - bound.advantages(x)[0] for x in (log_weights, moved)]
    torch.testing.assert_close(*baselines)
