"""Checks on a population of particles. All work on ranks, so heavy tails do not upset them."""

import math

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

_LEVELS = (0.002, 0.02, 0.1, 0.5, 0.9, 0.98, 0.998)
#: A quantile is used only if this many independent draws lie beyond it.
_FEWEST = 4
#: A shift of less mass than this is no drift, however certain.
_NEGLIGIBLE = 0.0075


class Reference:
    """The quantiles of a population that is worth ``effective_size`` independent draws."""

    def __init__(self, x: Tensor, effective_size: float) -> None:
        self.effective_size = effective_size
        levels = [p for p in _LEVELS if p == 0.5 or min(p, 1 - p) * effective_size >= _FEWEST]
        self.variances = x.new_tensor([[p * (1 - p)] for p in levels])
        self.quantiles = x.sort(0).values[[int(p * len(x)) for p in levels]]
        self.shares = self._shares(x)

    def _shares(self, x: Tensor) -> Tensor:
        return torch.stack([(x < cut).sum(0) for cut in self.quantiles]) / len(x)

    def shift(self, x: Tensor) -> Tensor:
        """For each column, the most mass that has crossed a quantile in ``x``, beyond chance."""
        shares = self._shares(x)
        # On this scale a share's variance is 1 / n, far into the tails.
        change = 2 * (shares.sqrt().asin() - self.shares.sqrt().asin()).abs()
        by_chance = math.sqrt(2 * math.log(shares.numel())) + 1
        real = change > by_chance * math.sqrt(1 / self.effective_size + 1 / len(x))
        return torch.where(real, (shares - self.shares).abs(), 0.0).amax(0)

    def drifted(self, x: Tensor) -> int | None:
        """The column whose law in ``x`` differs most, if one does."""
        shift = self.shift(x)
        return int(shift.argmax()) if shift.max() > _NEGLIGIBLE else None

    def r_hat(self, x: Tensor, populations: int) -> Tensor:
        """For each column, the R-hat between equal blocks of ``x`` of lying below a quantile."""
        shares = torch.stack([self._shares(block) for block in x.chunk(populations)])
        return (1 + shares.var(0) / self.variances).sqrt().amax(0)


def memory(before: Tensor, after: Tensor) -> Tensor:
    """For each column of whitened particles, how well their start still predicts them."""

    def correlation(a: Tensor, b: Tensor) -> Tensor:
        a, b = a - a.mean(0), b - b.mean(0)
        return ((a * b).mean(0) / (a.std(0) * b.std(0))).nan_to_num(1.0)

    before, after = before.atan(), after.atan()
    return torch.maximum(correlation(before, after), correlation(before.abs(), after.abs()))


def pareto_k(log_weights: Tensor) -> float:
    """The tail index of importance weights (Vehtari et al.): above 0.7, their mean is unsafe."""
    n = len(log_weights)
    tail = log_weights.topk(math.ceil(min(0.2 * n, 3 * math.sqrt(n))) + 1).values.flip(0)
    weights = (tail - tail[-1]).exp()
    excess = weights[1:] - weights[0]
    if excess[-1] < 1e-4:  # equal weights have no tail
        return -math.inf
    k = fit_generalized_pareto(excess.cpu())[0]
    return math.inf if math.isnan(k) else k
