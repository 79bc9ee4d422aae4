"""``fit`` and ``to_arviz`` beside NumPyro, from 2 to 2,000 dimensions and 10 to 100,000 rows.

Run with ``python -m benchmarks.sizes``. Each run has a fresh process, all cores and an empty
compiler cache. The posteriors are Gaussian, so that each error is known.
"""

import argparse
import time

import numpy as np

from benchmarks.evidence_models import PYRO, numpyro_names
from benchmarks.timing import alone, empty_compiler_cache, summarise

DRAWS, WARM_UP, MOST_DENSE = 4000, 1000, 256
SIZES = [(2, 10), (20, 1000), (200, 1000), (2000, 100), (10, 100_000)]


def regression(dim, rows, lib):
    """The model, and its posterior means and standard deviations."""
    random = np.random.default_rng(0)
    x = (random.normal(size=(rows, dim)) + 0.5 * random.normal(size=(rows, 1))) / dim**0.5
    y = x @ random.normal(size=dim) + random.normal(size=rows)
    covariance = np.linalg.inv(x.T @ x + np.eye(dim))
    design, data, zeros = map(lib.array, (x, y, np.zeros(dim)))

    def model():
        w = lib.sample("w", lib.dist.Normal(zeros, 1.0).to_event(1))
        with lib.plate("rows", rows):
            lib.sample("y", lib.dist.Normal(design @ w, 1.0), obs=data)

    return model, covariance @ x.T @ y, covariance.diagonal() ** 0.5


def worst_error(draws, mean, sd):
    return max(abs((draws.mean(0) - mean) / sd).max(), abs(draws.std(0) / sd - 1).max())


def ours(dim, rows):
    import arviz  # noqa: F401

    from pyro_snf import fit

    model, *truth = regression(dim, rows, PYRO)
    with empty_compiler_cache():
        start = time.perf_counter()
        result = fit(model, seed=1, progress=False)
        draws = result.sample(DRAWS, seed=1)["w"].double().numpy()
        middle = time.perf_counter()
        exported = result.to_arviz().posterior["w"][..., 0].size
    export = (time.perf_counter() - middle) * DRAWS / exported
    return middle - start, export, worst_error(draws, *truth)


def numpyro_nuts(dim, rows):
    import arviz
    import jax
    from numpyro import handlers, infer

    model, *truth = regression(dim, rows, numpyro_names())
    start = time.perf_counter()
    kernel = infer.NUTS(model, dense_mass=dim <= MOST_DENSE)
    mcmc = infer.MCMC(kernel, num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)
    mcmc.run(jax.random.key(1))
    draws = np.array(mcmc.get_samples()["w"], dtype=float)
    middle = time.perf_counter()
    predictive = infer.Predictive(handlers.uncondition(model), mcmc.get_samples())
    replicates = predictive(jax.random.key(2))
    arviz.from_numpyro(mcmc, posterior_predictive=replicates, log_likelihood=True)
    return middle - start, time.perf_counter() - middle, worst_error(draws, *truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, action="append", metavar=("DIM", "ROWS"))
    print("Seconds to the draws, seconds to export them, worst error and GB: ours, then NumPyro's.")
    ratios = []
    for size in parser.parse_args().size or SIZES:
        runs = [alone(contender, *size) for contender in (ours, numpyro_nuts)]
        cells = [f"{s:7.1f}{ex:7.2f}{error:7.3f}{peak:6.2f} |" for (s, ex, error), peak in runs]
        print("{:5} dimensions,{:7} rows".format(*size), *cells, flush=True)
        ratios.append([runs[1][0][column] / runs[0][0][column] for column in (0, 1)])
    for title, column in zip(("draws", "ArviZ"), zip(*ratios, strict=True), strict=True):
        summarise(column, f"as fast as NumPyro to the {title}")


if __name__ == "__main__":
    main()
