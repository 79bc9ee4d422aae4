"""From the particles' log weights to a bound, and to each particle's part in its gradient.

Log weights have the shape (particles, elements), and each element has a bound of its own.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Bound(NamedTuple):
    """The mean of ``groups`` importance-weighted bounds, mixed with the ELBO.

    These are IWAE, MIWAE and CIWAE of Rainforth et al. (2018).
    """

    groups: int = 1
    elbo_weight: float = 0.0

    def _parts(self, log_weights: Tensor) -> Iterator[tuple[float, Tensor]]:
        """Log weights by (group, particle, element), with one group's share of the whole."""
        shares = (1 - self.elbo_weight, self.groups), (self.elbo_weight, len(log_weights))
        for share, groups in shares:
            if share:
                yield share / groups, log_weights.unflatten(0, (groups, -1))

    def value(self, log_weights: Tensor) -> Tensor:
        return _sum(share * _log_mean(part).sum(0) for share, part in self._parts(log_weights))

    def weights(self, log_weights: Tensor, power: int = 1) -> Tensor:
        """The derivative of the bound in each log weight. DReG takes ``power=2``."""
        return _sum(
            share * part.softmax(1).pow(power).flatten(0, 1)
            for share, part in self._parts(log_weights)
        )

    def advantages(self, log_weights: Tensor) -> Tensor:
        """The bound, less what it would be without each particle (Mnih and Rezende, 2016)."""
        terms = []
        for share, part in self._parts(log_weights):
            baseline = _without_each(part).nan_to_num(0.0, 0.0, 0.0)
            terms.append(share * (_log_mean(part).unsqueeze(1) - baseline).flatten(0, 1))
        return _sum(iter(terms)).nan_to_num(0.0, 0.0, 0.0)


def _sum(terms: Iterator[Tensor]) -> Tensor:
    return sum(terms, next(terms))


def _log_mean(part: Tensor) -> Tensor:
    return part.logsumexp(1) - math.log(part.shape[1])


def _without_each(part: Tensor) -> Tensor:
    groups, size = part.shape[:2]
    if size == 1:
        return (part.sum(0) - part) / max(groups - 1, 1)
    # Subtracting a weight from the total would lose all the others where it dominates.
    nothing = torch.full_like(part[:, :1], -math.inf)
    before = torch.cat([nothing, part[:, :-1].logcumsumexp(1)], 1)
    after = torch.cat([part[:, 1:].flip(1).logcumsumexp(1).flip(1), nothing], 1)
    return torch.logaddexp(before, after) - math.log(size - 1)
