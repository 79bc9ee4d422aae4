"""The ten reference posteriors as a NumPyro user would write them, with scans for recursions."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.distributions import constraints


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools_centered(J, y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau).expand([J])), sigma), obs=y)


def eight_schools_noncentered(J, y, sigma):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = numpyro.deterministic(
        "theta", mu + tau * sample("theta_trans", dist.Normal().expand([J]))
    )
    sample("y", dist.Normal(theta, sigma), obs=y)


def earn_height(N, earn, height):
    beta, sigma = flat("beta", shape=(2,)), flat("sigma", constraints.positive)
    sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def logearn_interaction(N, earn, height, male):
    beta, sigma = flat("beta", shape=(4,)), flat("sigma", constraints.positive)
    mean = beta[0] + beta[1] * height + beta[2] * male + beta[3] * height * male
    sample("log_earn", dist.Normal(mean, sigma), obs=jnp.log(earn))


def blr_correlated(N, D, X, y):
    beta = sample("beta", dist.Normal(0, 10).expand([D]))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(10))), obs=y)


def diamonds(N, K, X, Y):
    b, intercept = (
        sample("b", dist.Normal().expand([K - 1])),
        sample("Intercept", dist.StudentT(3, 8, 10)),
    )
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("Y", dist.Normal(intercept + (X[:, 1:] - X[:, 1:].mean(0)) @ b, sigma), obs=Y)


def ar5(K, T, y):
    alpha, beta = (
        sample("alpha", dist.Normal(0, 10)),
        sample("beta", dist.Normal(0, 10).expand([K])),
    )
    mean = alpha + sum(beta[k] * y[K - k - 1 : T - k - 1] for k in range(K))
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y[K:])


def garch11(T, y, sigma1):
    mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Uniform())
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1).mask(False))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    sample("y", dist.Normal(mu, jnp.sqrt(jax.lax.scan(step, sigma1**2, y)[1])), obs=y)


def gp_regr(N, x, y):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    kernel += sample("sigma", dist.HalfNormal(1)) * jnp.eye(N)
    sample("y", dist.MultivariateNormal(jnp.zeros(N), kernel), obs=y)


def hmm_example(N, K, y):
    rows = [sample(name, dist.Dirichlet(jnp.ones(K))) for name in ("theta1", "theta2")]
    mu = flat("mu", constraints.positive_ordered_vector, (K,))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0])).log_prob(mu).sum())
    log_transition, emissions = jnp.log(jnp.stack(rows)), dist.Normal(mu).log_prob(y[:, None])

    def step(forward, emission):
        return jax.nn.logsumexp(forward[:, None] + log_transition, 0) + emission, None

    numpyro.factor(
        "likelihood", jax.nn.logsumexp(jax.lax.scan(step, emissions[0], emissions[1:])[0])
    )
