"""Stock ``SVI`` with one particle: the default ``AutoSNF`` beside Pyro's ``AutoIAFNormal``.

Run with ``python -m benchmarks.stock_svi``. The guides take turns, 500 steps in all.
"""

import statistics
from functools import partial

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal
from pyro.optim import Adam

from benchmarks.compiled_step import ARGS
from benchmarks.evidence_models import PYRO, TARGETS
from benchmarks.reference_models import eight_schools_noncentered
from benchmarks.timing import seconds, summarise
from pyro_snf import AutoSNF

ROUNDS, STEPS = 10, 50


def race(model, log_evidence):
    """For each guide: the seconds of its first step, of a later one, and its ELBO gap."""
    pyro.clear_param_store()
    pyro.set_rng_seed(1)
    guides = [AutoSNF(model), AutoIAFNormal(model)]
    steps = [SVI(model, guide, Adam({"lr": 0.01}), Trace_ELBO()).step for guide in guides]
    first = [seconds(step, 1) for step in steps]
    rounds = zip(*([seconds(step, STEPS) for step in steps] for _ in range(ROUNDS)), strict=True)
    later = list(map(statistics.median, rounds))
    gaps = [log_evidence + Trace_ELBO(500).loss(model, guide) for guide in guides]
    return list(zip(first, later, gaps, strict=True))


def main():
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports torch's compiler
    models = {"eight schools": (partial(eight_schools_noncentered, *ARGS), -31.3113)}
    models |= {name: (make(PYRO), log_evidence) for name, (make, log_evidence) in TARGETS.items()}
    ratios = []
    print("First step in s, later ones in ms, and the gap: AutoSNF, then AutoIAFNormal.")
    for name, problem in models.items():
        runs = race(*problem)
        ratios.append(runs[0][1] / runs[1][1])
        cells = [f"{first:6.2f}{1e3 * later:7.2f}{gap:8.2f} |" for first, later, gap in runs]
        print(f"{name:14}", *cells, f"{ratios[-1]:5.2f}", flush=True)
    summarise(ratios, "as long as AutoIAFNormal")


if __name__ == "__main__":
    main()
