"""Simulation-based calibration of ``fit`` on a centred hierarchical model (Talts et al., 2018).

Run with ``python -m benchmarks.calibration``. If the posteriors are right, the rank of each true
value among its draws is uniform.
"""

import pyro
import pyro.distributions as dist
import torch
from scipy.stats import kstest

from benchmarks.timing import on_each_core
from pyro_snf import fit

BATCHES, EACH, DRAWS = 4, 25, 1000
NAMES = ("mean", "spread", "effect")


def model(y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", 6):
        effect = pyro.sample("effect", dist.Normal(mean, spread))
        pyro.sample("y", dist.Normal(effect, 0.7), obs=y)


def run(batch):
    torch.manual_seed(batch)
    rows = []
    for _ in range(EACH):
        truth = pyro.poutine.trace(model).get_trace().nodes
        result = fit(model, (truth["y"]["value"],), progress=False)
        draws = result.sample(DRAWS)
        ranks = [(draws[k] < truth[k]["value"]).double().mean(0).flatten()[0] for k in NAMES]
        rows.append([*map(float, ranks), result.diagnostics.ok])
    return rows


if __name__ == "__main__":
    results = on_each_core(run, [(batch,) for batch in range(BATCHES)])
    *ranks, verdicts = torch.tensor([row for rows in results for row in rows]).T
    print(f"{verdicts.sum():.0f} good verdicts of {len(verdicts)}")
    for name, column in zip(NAMES, ranks, strict=True):
        fifths = column.histc(5, 0, 1).int().tolist()
        print(f"{name:8}by fifth {fifths}, Kolmogorov p = {kstest(column, 'uniform').pvalue:.2f}")
