"""Ten posteriors of posteriordb (Magnusson et al.), written as a Pyro user would write them.

Their data and reference summaries are read from ``$PYRO_SNF_DATA/posteriors``.
"""

import json
import os
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

DATA = Path(os.environ.get("PYRO_SNF_DATA", Path(__file__).parents[2] / "shared" / "data"))


def flat(name, support=constraints.real, shape=()):
    return pyro.sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools_centered(J, y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", J):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_noncentered(J, y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", J):
        theta_trans = pyro.sample("theta_trans", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * theta_trans, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def earn_height(N, earn, height):
    beta = flat("beta", shape=(2,))
    sigma = flat("sigma", constraints.positive)
    with pyro.plate("person", N):
        pyro.sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def logearn_interaction(N, earn, height, male):
    beta = flat("beta", shape=(4,))
    sigma = flat("sigma", constraints.positive)
    mean = beta[0] + beta[1] * height + beta[2] * male + beta[3] * height * male
    with pyro.plate("person", N):
        pyro.sample("log_earn", dist.Normal(mean, sigma), obs=earn.log())


def blr_correlated(N, D, X, y):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(D), 10.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("row", N):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def diamonds(N, K, X, Y):
    centred = X[:, 1:] - X[:, 1:].mean(0)
    b = pyro.sample("b", dist.Normal(torch.zeros(K - 1), 1.0).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("row", N):
        pyro.sample("Y", dist.Normal(intercept + centred @ b, sigma), obs=Y)


def ar5(K, T, y):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(torch.zeros(K), 10.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    mean = alpha + sum(beta[k] * y[K - k - 1 : T - k - 1] for k in range(K))
    with pyro.plate("time", T - K):
        pyro.sample("y", dist.Normal(mean, sigma), obs=y[K:])


def garch11(T, y, sigma1):
    mu = flat("mu")
    alpha0 = flat("alpha0", constraints.positive)
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1).mask(False))
    variances = [torch.tensor(sigma1**2)]
    for t in range(1, T):
        variances.append(alpha0 + alpha1 * (y[t - 1] - mu) ** 2 + beta1 * variances[-1])
    with pyro.plate("time", T):
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()), obs=y)


def gp_regr(N, x, y):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    kernel = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(N), kernel + sigma * torch.eye(N)), obs=y)


def hmm_example(N, K, y):
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(K)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(K)))
    mu = flat("mu", constraints.positive_ordered_vector, (K,))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    log_transition = torch.stack([theta1, theta2]).log()
    forward = dist.Normal(mu, 1.0).log_prob(y[0])
    for t in range(1, N):
        emission = dist.Normal(mu, 1.0).log_prob(y[t])
        forward = torch.logsumexp(forward[:, None] + log_transition, 0) + emission
    pyro.factor("likelihood", forward.logsumexp(0))


MODELS = {
    model.__name__: model
    for model in (
        eight_schools_centered,
        eight_schools_noncentered,
        earn_height,
        logearn_interaction,
        blr_correlated,
        diamonds,
        ar5,
        garch11,
        gp_regr,
        hmm_example,
    )
}


def load(name):
    """A posterior's keyword arguments, and its reference summaries."""
    posterior = json.loads((DATA / "posteriors" / f"{name}.json").read_text())
    data = {
        key: torch.tensor(value, dtype=torch.get_default_dtype())
        if isinstance(value, list)
        else value
        for key, value in posterior["data"].items()
    }
    return data, posterior["reference"]


def errors(draws, reference):
    """The worst coordinate's error in the mean (in reference sd) and in the sd (relative)."""
    means, sds = [], []
    for name, summary in reference.items():
        mean, sd = (torch.tensor(summary[key], dtype=torch.float64) for key in ("mean", "sd"))
        values = draws[name].double()
        means.append(((values.mean(0) - mean) / sd).abs().reshape(-1))
        sds.append((values.std(0) / sd - 1).abs().reshape(-1))
    return torch.cat(means).max().item(), torch.cat(sds).max().item()
