"""Coordinates that take the funnel out of a hierarchical prior.

A site with prior location mu and scale sigma, both set by other latents, is written as

    value = w mu + (1 - w) anchor + sqrt(w) sigma u,    w = 1 / (1 + precision sigma^2).

This is its exact conditional law if the rest of the model tells as much as one Gaussian
observation ``anchor`` of that ``precision``. Precision 0 is the usual non-centred form; a large
one is the centred form. Between them each coordinate is non-centred only where sigma is small.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.smc.clustering import MAX_DENSE_DIM

#: The precisions tried, times the square of the prior's typical scale.
_GRID = (0.0, *(2.0**power for power in range(-6, 7)), 2.0**8, 2.0**12, 2.0**20)
#: A change of coordinates must bring the particles this many nats nearer to a Gaussian.
_MIN_GAIN = 0.15


class Centring(NamedTuple):
    """Two flat vectors. An infinite precision leaves a coordinate as the model wrote it."""

    precision: Tensor
    anchor: Tensor

    def frame(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and stretch from u to the value, for finite precisions."""
        share = 1 / (1 + self.precision * scale * scale)
        return self.anchor + share * (loc - self.anchor), share.sqrt() * scale


def recentre(
    u: Tensor, value: Tensor, loc: Tensor, scale: Tensor, log_stretch: Tensor, columns: Tensor
) -> tuple[Centring, Tensor] | None:
    """Better coordinates for the given ``columns``, and the particles in them, if there are any.

    The particles stand at ``u``, which gives ``value`` through a stretch. The last four
    arguments cover those columns only.
    """
    dtype = u.dtype
    u, value, loc, scale = u.double(), value.double(), loc.double(), scale.double()
    typical = scale.log().mean(0).exp()
    best = torch.full_like(typical, math.inf)
    precision, anchor = torch.zeros_like(typical), torch.zeros_like(typical)
    for strength in _GRID:
        trial = Centring(strength / typical**2, torch.zeros_like(typical))
        shift, stretch = trial.frame(loc, scale)
        residual, lever = (value - shift) / stretch, (1 - (stretch / scale) ** 2) / stretch
        fitted = (residual * lever).sum(0) / (lever * lever).sum(0) if strength else trial.anchor
        entropy = (residual - lever * fitted).std(0).log() + stretch.log().mean(0)
        better = entropy < best
        best = torch.where(better, entropy, best)
        precision = torch.where(better, trial.precision, precision)
        anchor = torch.where(better, fitted, anchor)

    chosen = Centring(precision.to(dtype), anchor.to(dtype))
    shift, stretch = chosen.frame(loc, scale)
    moved = u.index_copy(1, columns, (value - shift) / stretch)
    # Judge jointly: coordinates that suit each value alone can bend a ridge between them.
    before = _gaussian_entropy(u) + log_stretch.sum(1).mean()
    after = _gaussian_entropy(moved) + stretch.log().sum(1).mean()
    if not before - after > _MIN_GAIN + 2 * len(columns) / len(u):
        return None
    written = torch.full_like(u[0], math.inf, dtype=dtype)
    precision = written.index_copy(0, columns, chosen.precision)
    anchor = torch.zeros_like(written).index_copy(0, columns, chosen.anchor)
    return Centring(precision, anchor), moved.to(dtype)


def _gaussian_entropy(x: Tensor) -> Tensor:
    if x.shape[1] > min(MAX_DENSE_DIM, len(x) // 2):
        return x.std(0).log().sum()
    return 0.5 * torch.linalg.slogdet(x.T.cov().reshape(x.shape[1], -1)).logabsdet
