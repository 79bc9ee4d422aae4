"""``fit`` with defaults on twenty models whose answers are known, beside its verdict.

Run with ``python -m benchmarks.known_answers``. Each case gives a model, a statistic of its draws,
and exact draws of that statistic, by conjugacy or on a fine grid. A fit is right if every
coordinate's mean is within 0.1 sd, its sd within 10%, and the log evidence within 0.1.
"""

import argparse
import math
import time
import warnings

import pyro
import pyro.distributions as dist
import torch
from pyro import sample

from benchmarks.timing import on_each_core
from pyro_snf import fit

N = 200_000
CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def on_grid(model, statistic=None, **ranges):
    """The case of a model whose few scalar latents broadcast."""
    size = {1: 100_001, 2: 700}[len(ranges)]
    axes = [torch.linspace(*span, size, dtype=torch.float64) for span in ranges.values()]
    points = dict(
        zip(ranges, (x.flatten() for x in torch.meshgrid(*axes, indexing="ij")), strict=True)
    )
    with pyro.validation_enabled(False), pyro.plate("grid", size ** len(ranges), dim=-2):
        given = pyro.condition(model, {name: x[:, None] for name, x in points.items()})
        nodes = pyro.poutine.trace(given).get_trace().nodes.values()
    scored = [x for x in nodes if x["type"] == "sample" and x["is_observed"]]
    log_p = sum(x["fn"].log_prob(x["value"]).sum(-1) for x in scored).nan_to_num(-math.inf)
    rows = torch.multinomial(log_p.softmax(0), N, replacement=True)
    statistic = statistic or (lambda d: torch.stack([d[name] for name in ranges], -1))
    log_evidence = log_p.logsumexp(0) + sum((x[1] - x[0]).log() for x in axes)
    return model, statistic, statistic({name: x[rows] for name, x in points.items()}), log_evidence


def observe(fn, data):
    with pyro.plate("rows", len(data), dim=-1):
        sample("y", fn, obs=data)


def linear_gaussian(prior, design, noise):
    """Simulated data, exact posterior draws and the log evidence."""
    prior, design = prior.double(), design.double()
    covariance = design @ prior @ design.T + noise**2 * torch.eye(len(design))
    marginal = dist.MultivariateNormal(torch.zeros(len(design)).double(), covariance)
    y = marginal.sample().float()
    precision = prior.inverse() + design.T @ design / noise**2
    mean = precision.inverse() @ design.T @ y.double() / noise**2
    posterior = dist.MultivariateNormal(mean, precision_matrix=(precision + precision.T) / 2)
    return y, posterior.sample((20_000,)), marginal.log_prob(y.double())


@case
def rare_events():
    def model():
        observe(dist.Binomial(1e4, sample("p", dist.Beta(0.5, 0.5))), torch.zeros(1))

    log_evidence = math.lgamma(10_000.5) - math.lgamma(10_001) - math.log(math.pi) / 2
    return model, lambda d: d["p"].log(), dist.Beta(0.5, 10_000.5).sample((N,)).log(), log_evidence


@case
def sparse_dirichlet():
    prior, counts = torch.full((12,), 0.2), torch.tensor([30.0, 5, 1, 1, *[0] * 8])

    def model():
        sample("y", dist.Multinomial(37, sample("p", dist.Dirichlet(prior))), obs=counts)

    exact = dist.Dirichlet(prior + counts).sample((N,)).sqrt()
    return (
        model,
        lambda d: d["p"].sqrt(),
        exact,
        dist.DirichletMultinomial(prior, 37).log_prob(counts),
    )


@case
def poisson_rates():
    counts = dist.GammaPoisson(2.0, 0.01).sample((60,))

    def model():
        with pyro.plate("rows", 60):
            sample("y", dist.Poisson(sample("rate", dist.Gamma(2.0, 0.01))), obs=counts)

    exact = dist.Gamma(2 + counts, 1.01).sample((20_000,))
    return model, lambda d: d["rate"], exact, dist.GammaPoisson(2.0, 0.01).log_prob(counts).sum()


@case
def cauchy_outliers():
    y = torch.tensor([-20.0, -19.5, 3.0, 25.0, 25.2])
    return on_grid(
        lambda: observe(dist.Cauchy(sample("m", dist.Normal(0.0, 30.0)), 0.5), y), m=(-99, 99)
    )


@case
def sinusoid_frequency():
    t = 10 * torch.rand(8)
    y = (3.7 * t).sin() + 0.4 * torch.randn(8)

    def model():
        observe(dist.Normal((sample("w", dist.Uniform(0.0, 20.0)) * t).sin(), 0.4), y)

    return on_grid(model, lambda d: ((d["w"] - 3.7).abs() + 0.05).log(), w=(1e-4, 19.9999))


@case
def product_of_two():
    def model():
        a, b = (sample(name, dist.Normal(0.0, 2.0)) for name in "ab")
        observe(dist.Normal(a * b, 0.2), torch.ones(1))

    return on_grid(model, a=(-9, 9), b=(-9, 9))


@case
def thin_ring():
    def model():
        a, b = (sample(name, dist.Normal(0.5, 2.0)) for name in "ab")
        observe(dist.Normal(torch.hypot(a, b), 0.05), torch.full((1,), 3.0))

    return on_grid(model, a=(-3.5, 3.5), b=(-3.5, 3.5))


@case
def separated_logistic():
    x = torch.linspace(-1, 1, 20)

    def model():
        a, b = sample("a", dist.Normal(0.0, 10.0)), sample("b", dist.Normal(0.0, 30.0))
        observe(dist.Bernoulli(logits=a + b * x), (x > 0).float())

    return on_grid(model, a=(-25, 25), b=(-5, 170))


@case
def weibull_survival():
    times = dist.Weibull(300.0, 1.5).sample((15,))

    def model():
        scale, shape = sample("s", dist.LogNormal(5.0, 2.0)), sample("k", dist.Gamma(2.0, 1.0))
        observe(dist.Weibull(scale, shape), times)

    return on_grid(model, s=(20, 1500), k=(0.1, 6))


@case
def saturating_growth():
    x = torch.linspace(0.1, 1, 10)
    y = 5 * x / (4 + x) + 0.03 * torch.randn(10)

    def model():
        top, half = (sample(name, dist.Normal(1.0, 1.0)) for name in ("top", "half"))
        observe(dist.Normal(top.exp() * x / (half.exp() + x), 0.03), y)

    return on_grid(model, top=(-1, 5.5), half=(-1.5, 5.5))


@case
def laplace_kinks():
    y = torch.tensor([0.1, 0.5, 2.0, 2.1])

    def model():
        m, s = sample("m", dist.Laplace(0.0, 1.0)), sample("s", dist.Exponential(1.0))
        observe(dist.Laplace(m, s), y)

    return on_grid(model, m=(-7, 8), s=(0.02, 14))


@case
def overdispersed_counts():
    y = torch.tensor([0.0, 0, 1, 0, 14, 3, 0, 41, 2, 0])

    def model():
        a, b = (sample(name, dist.Normal(0.0, 3.0)) for name in "ab")
        observe(dist.GammaPoisson(a.exp(), (a - b).exp()), y)

    return on_grid(model, a=(-5, 2), b=(-2, 10))


@case
def unknown_bounds():
    y = torch.tensor([1.2, 3.4, 2.2, 2.9, 1.7, 3.1])

    def model():
        low, width = sample("low", dist.Normal(0.0, 2.0)), sample("w", dist.Gamma(2.0, 0.5))
        observe(dist.Uniform(low, low + width), y)

    return on_grid(model, low=(-6, 1.199), w=(2, 16))


@case
def narrow_minor_mode():
    def model():
        parts = dist.Normal(torch.tensor([0.0, 6.0]), torch.tensor([2.0, 0.02]))
        sample("z", dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.85, 0.15])), parts))

    return on_grid(model, z=(-12, 12))


@case
def prior_data_conflict():
    y = 12 + torch.randn(3)
    return on_grid(
        lambda: observe(dist.StudentT(4.0, sample("m", dist.StudentT(12.0)), 1.0), y), m=(-20, 30)
    )


@case
def local_level():
    steps = torch.ones(150, 150).tril()
    y, exact, log_evidence = linear_gaussian(0.01 * steps @ steps.T, torch.eye(150), 0.5)

    def model():
        x = sample("x", dist.MultivariateNormal(torch.zeros(150), scale_tril=0.1 * steps))
        sample("y", dist.Normal(x, 0.5).to_event(1), obs=y)

    return model, lambda d: d["x"], exact, log_evidence


@case
def more_weights_than_rows():
    design = torch.randn(30, 100) * torch.logspace(-1, 2, 100)
    y, exact, log_evidence = linear_gaussian(torch.eye(100), design, 1.0)

    def model():
        observe(
            dist.Normal(design @ sample("w", dist.Normal(torch.zeros(100), 1).to_event(1)), 1), y
        )

    return model, lambda d: d["w"], exact, log_evidence


@case
def crossed_effects():
    rows, columns = torch.randint(20, (400,)), torch.randint(15, (400,))
    design = torch.cat([torch.eye(20)[rows], torch.eye(15)[columns]], -1)
    y, exact, log_evidence = linear_gaussian(25 * torch.eye(35), design, 0.1)

    def model():
        a, b = (
            sample(k, dist.Normal(torch.zeros(n), 5).to_event(1)) for k, n in (("a", 20), ("b", 15))
        )
        observe(dist.Normal(a[rows] + b[columns], 0.1), y)

    return model, lambda d: torch.cat([d["a"], d["b"]], -1), exact, log_evidence


@case
def change_point():
    counts = torch.poisson(torch.cat([torch.full((12,), 2.0), torch.full((18,), 4.0)]))
    before = (torch.arange(30) < torch.arange(30)[:, None]).float()

    def model():
        early, late = (sample(name, dist.Gamma(2.0, 1.0)) for name in ("early", "late"))
        day = sample("day", dist.Categorical(torch.ones(30)))
        observe(dist.Poisson(torch.where(torch.arange(30) < day, early, late)), counts)

    shapes, rates = (torch.stack([before @ x, (1 - before) @ x]) for x in (counts, torch.ones(30)))
    log_joint = ((2 + shapes).lgamma() - (2 + shapes) * rates.log1p()).sum(0) - math.log(30)
    day = dist.Categorical(logits=log_joint).sample((N,))
    exact = torch.cat([dist.Gamma(2 + shapes[:, day], 1 + rates[:, day]).sample(), day[None]]).T
    log_evidence = log_joint.logsumexp(0) - (counts + 1).lgamma().sum()
    return model, lambda d: torch.stack([d["early"], d["late"], d["day"]], -1), exact, log_evidence


@case
def horseshoe_signal():
    def model():
        log_scale = sample("log_scale", dist.Logistic(-2.0, 0.7))
        z = sample("z", dist.Normal(0.0, 1.0))
        observe(dist.Normal(z * log_scale.exp(), 1.0), torch.full((1,), 3.5))

    return on_grid(model, log_scale=(-12, 6), z=(-5, 5))


def run(name, seed):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, statistic, exact, log_evidence = CASES[name]()
    start = time.perf_counter()
    try:
        result = fit(model, seed=seed, progress=False)
    except (NotImplementedError, ValueError) as error:
        return f"refused: {error}"
    found = statistic(result.sample(4000, seed=seed))
    mean = ((found.mean(0) - exact.mean(0)) / exact.std(0)).abs().max()
    sd = (found.std(0) / exact.std(0) - 1).abs().max()
    evidence = result.log_evidence - float(log_evidence)
    right = mean < 0.1 and sd < 0.1 and abs(evidence) < 0.1
    return (
        f"{mean:6.3f}{sd:7.3f}{evidence:8.3f}{time.perf_counter() - start:6.0f}  "
        f"{'right' if right else 'WRONG'}, {'ok' if result.diagnostics.ok else 'failed'}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    print(f"{'':24}  mean     sd   log Z     s")
    lines = on_each_core(run, [(name, args.seed) for name in args.cases])
    for name, line in zip(args.cases, lines, strict=True):
        print(f"{name:24}{line}", flush=True)


if __name__ == "__main__":
    main()
