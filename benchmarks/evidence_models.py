"""Five posteriors of known evidence, on which samplers with learnt drifts are usually compared.

Each is written once for Pyro and NumPyro: ``lib`` holds the few names in which they differ.
Sonar and ionosphere (UCI Machine Learning Repository) are read from ``PYRO_SNF_DATA``. The seeds
are Crowder's (1978), and the Brownian motion is that of TensorFlow Probability's inference gym.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pyro
import torch

from benchmarks.reference_models import DATA

PYRO = SimpleNamespace(
    sample=pyro.sample,
    plate=pyro.plate,
    dist=pyro.distributions,
    array=partial(torch.tensor, dtype=torch.float32),
    factor=pyro.factor,
    exp=torch.exp,
)


def numpyro_names():
    import jax.numpy as jnp
    import numpyro

    names = {name: getattr(numpyro, name) for name in ("sample", "plate", "factor")}
    return SimpleNamespace(**names, dist=numpyro.distributions, array=jnp.float32, exp=jnp.exp)


GERMINATED = [10, 23, 23, 26, 17, 5, 53, 55, 32, 46, 10, 8, 10, 8, 23, 0, 3, 22, 15, 32, 3]
SOWN = [39, 62, 81, 51, 39, 6, 74, 72, 51, 79, 13, 16, 30, 28, 45, 4, 12, 41, 30, 51, 7]
POSITIONS = [
    *(0.21592641, 0.118771404, -0.07945447, 0.037677474, -0.27885845, -0.1484156, -0.3250906),
    *(-0.22957903, -0.44110894, -0.09830782, -0.8786016, -0.83736074, -0.7384849, -0.8939254),
    *(-0.7774566, -0.70238715, -0.87771565, -0.51853573, -0.6948214, -0.6202789),
]


def times(weights, design):
    """Under Pyro's particle plate, the weights have an axis of size 1 where the rows go."""
    return (weights[..., 0, :] if weights.ndim > 1 else weights) @ design.T


def logistic(name, lib):
    with np.load(DATA / f"{name}.npz") as file:
        x, y = file["X"], lib.array(file["y"])
    x = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    design, zeros = lib.array(np.c_[np.ones(len(x)), x]), lib.array(np.zeros(x.shape[1] + 1))

    def model():
        w = lib.sample("w", lib.dist.Normal(zeros, 1.0).to_event(1))
        with lib.plate("rows", len(y)):
            lib.sample("y", lib.dist.Bernoulli(logits=times(w, design)), obs=y)

    return model


def seeds(lib):
    seed, extract = np.repeat([0, 1], [11, 10]), np.repeat([0, 1, 0, 1], [5, 6, 5, 5])
    design = lib.array(np.c_[np.ones(21), seed, extract, seed * extract])
    germinated, sown = lib.array(GERMINATED), lib.array(SOWN)

    def model():
        tau = lib.sample("tau", lib.dist.Gamma(0.01, 0.01))
        a = lib.sample("a", lib.dist.Normal(0.0, 10.0).expand([4]).to_event(1))
        with lib.plate("plates", 21):
            b = lib.sample("b", lib.dist.Normal(0.0, tau**-0.5))
            lib.sample("r", lib.dist.Binomial(sown, logits=times(a, design) + b), obs=germinated)

    return model


def brownian(lib):
    y, seen = lib.array(POSITIONS), lib.array(np.eye(30)[np.r_[:10, 20:30]])
    differences = lib.array(np.eye(30) - np.eye(30, k=-1))
    anywhere = lib.dist.Normal(lib.array(np.zeros(30)), 1.0).to_event(1).mask(False)

    def model():
        a = lib.sample("a", lib.dist.LogNormal(0.0, 2.0))
        b = lib.sample("b", lib.dist.LogNormal(0.0, 2.0))
        x = lib.sample("x", anywhere)
        lib.factor("walk", lib.dist.Normal(0.0, a[..., None]).log_prob(x @ differences.T).sum(-1))
        lib.sample("y", lib.dist.Normal(x @ seen.T, b[..., None]).to_event(1), obs=y)

    return model


def funnel(lib):
    zeros = lib.array(np.zeros(9))

    def model():
        v = lib.sample("v", lib.dist.Normal(0.0, 3.0))
        lib.sample("x", lib.dist.Normal(zeros, lib.exp(v / 2)[..., None]).to_event(1))

    return model


#: Each model's maker, and its log evidence.
TARGETS = {
    "sonar": (partial(logistic, "sonar"), -108.39),
    "ionosphere": (partial(logistic, "ionosphere"), -111.61),
    "seeds": (seeds, -73.41),
    "Brownian": (brownian, 1.1877),
    "funnel": (funnel, 0.0),
}
