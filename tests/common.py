import math

import pyro
import pyro.distributions as dist
import torch

SCHOOLS_LOG_EVIDENCE = -31.3113


def schools_data():
    """Rubin's (1981) estimated coaching effects and their standard errors."""
    return (
        torch.tensor([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]),
        torch.tensor([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]),
    )


def schools(y, sigma, centred=False):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(sigma)):
        if centred:
            theta = pyro.sample("theta", dist.Normal(mu, tau))
        else:
            theta = mu + tau * pyro.sample("offset", dist.Normal(0.0, 1.0))
            pyro.deterministic("theta", theta, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def gaussian(y):
    """Given n values of y, z has mean sum(y) / (n + 1) and variance 1 / (n + 1)."""
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("row", len(y)):
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)


def gaussian_log_evidence(y):
    covariance = torch.eye(len(y), dtype=y.dtype) + 1
    return dist.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y).item()


def perturb(module, scale=0.1):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return module


def assert_mean(draws, expected, slack=0.0):
    """The mean over the first axis is within 4.5 standard errors of what is expected."""
    draws = torch.as_tensor(draws).detach().double()
    error = 4.5 * draws.std(0) / math.sqrt(len(draws)) + slack
    distance = (draws.mean(0) - torch.as_tensor(expected)).abs()
    assert (distance <= error).all(), f"mean {draws.mean(0)}, expected {expected} +/- {error}"
