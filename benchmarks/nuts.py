"""``fit`` beside Pyro's and NumPyro's NUTS on the ten reference posteriors.

Run with ``python -m benchmarks.nuts``. Each run has a fresh process, all cores and an empty
compiler cache. Imports are not timed. Both peers adapt a dense mass matrix, in float64.
"""

import argparse
import time
from contextlib import suppress

import torch

from benchmarks.reference_models import MODELS, errors, load
from benchmarks.timing import alone, empty_compiler_cache, summarise

DRAWS, REPEATS, WARM_UP, PYRO_ITERATIONS = 4000, 30, 1000, 1500


def ours(name):
    """Seconds to the first draws, effective draws a second after that, and the worst error."""
    from pyro_snf import fit

    data, reference = load(name)
    with empty_compiler_cache():
        start = time.perf_counter()
        result = fit(MODELS[name], (), data, seed=1, progress=False)
        draws = result.sample(DRAWS, seed=1)
        middle = time.perf_counter()
        repeats = [result.sample(DRAWS) for _ in range(REPEATS)]
    each = (time.perf_counter() - middle) / REPEATS
    return middle - start, worth_of(repeats) / each, max(errors(draws, reference))


def worth_of(repeats):
    """The independent draws that one call is worth, from how its means vary between calls.

    One coordinate's estimate is rough, so the worst site's coordinates are pooled.
    """
    shares = []
    for name in repeats[0]:
        values = torch.stack([draws[name] for draws in repeats]).double()
        shares.append((values.mean(1).var(0) / values.flatten(0, 1).var(0)).mean().item())
    return min(1 / max(shares), DRAWS)


def numpyro_nuts(name):
    import jax
    import numpy as np
    import numpyro
    from numpyro.infer import MCMC, NUTS

    from benchmarks import numpyro_models

    numpyro.enable_x64()
    torch.set_default_dtype(torch.float64)
    data, reference = load(name)
    data = {key: x.numpy() if torch.is_tensor(x) else x for key, x in data.items()}
    kernel = NUTS(getattr(numpyro_models, name), dense_mass=True)
    mcmc = MCMC(kernel, num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)
    start = time.perf_counter()
    mcmc.run(jax.random.key(1), **data)
    draws = {key: np.array(x) for key, x in mcmc.get_samples().items()}
    cold = time.perf_counter() - start

    def advance(state):
        return jax.lax.scan(lambda s, _: (kernel.sample(s, (), data), s.z), state, length=DRAWS)

    compiled = jax.jit(advance).lower(mcmc.last_state).compile()
    start = time.perf_counter()
    jax.block_until_ready(compiled(mcmc.last_state))
    warm = time.perf_counter() - start
    worth = min(numpyro.diagnostics.effective_sample_size(x[None]).min() for x in draws.values())
    error = max(errors({key: torch.tensor(x) for key, x in draws.items()}, reference))
    return cold, worth / warm, error


def pyro_nuts(name, patience):
    """Seconds for its iterations, extrapolated from the first ``patience`` seconds."""
    from pyro.infer import MCMC, NUTS

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(1)
    data, done, start = load(name)[0], 0, time.perf_counter()

    def hook(*_):
        nonlocal done
        done += 1
        if time.perf_counter() - start > patience:
            raise TimeoutError

    def anywhere(site):
        """Pyro's own start samples the prior, which an improper one refuses."""
        transform = torch.distributions.biject_to(site["fn"].support)
        return transform(4 * torch.rand(transform.inverse_shape(site["fn"].shape())) - 2)

    kernel = NUTS(MODELS[name], full_mass=True, max_plate_nesting=1, init_strategy=anywhere)
    third = PYRO_ITERATIONS // 3
    with suppress(TimeoutError):
        MCMC(kernel, 2 * third, third, hook_fn=hook, disable_progbar=True).run(**data)
    return (time.perf_counter() - start) * PYRO_ITERATIONS / done, done < PYRO_ITERATIONS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--patience", type=float, default=600)
    args = parser.parse_args()
    print("Seconds, effective draws a second, worst error and GB for fit, then for NumPyro;")
    print("then seconds for Pyro, with * if extrapolated.")
    ratios = []
    for name in args.names:
        runs = [alone(contender, name) for contender in (ours, numpyro_nuts)]
        (slow, cut), _ = alone(pyro_nuts, name, args.patience)
        cells = [f"{s:6.1f}{rate:8.0f}{error:7.3f}{peak:6.2f} |" for (s, rate, error), peak in runs]
        print(f"{name:26}", *cells, f"{slow:7.0f}{'*' * cut}", flush=True)
        (seconds, rate, _), (their_seconds, their_rate, _) = (run[0] for run in runs)
        ratios.append((slow / seconds, their_seconds / seconds, rate / their_rate))
    titles = ("as fast as Pyro", "as fast as NumPyro", "NumPyro's effective draws a second")
    for title, column in zip(titles, zip(*ratios, strict=True), strict=True):
        summarise(column, title)


if __name__ == "__main__":
    main()
