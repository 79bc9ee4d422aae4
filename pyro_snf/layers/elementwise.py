"""Monotone maps of each coordinate, whose parameters a network supplies.

Each takes ``x`` and ``raw`` parameters of shape ``(*x.shape, size)``, and gives the image with
the log derivative of each coordinate. Zero parameters give the identity.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

Kind = Literal["affine", "spline"]

_MAX_LOG_SCALE = 5.0
_MIN_BIN = 1e-3
_MIN_SLOPE = 1e-3


def bounded(log_scale: Tensor) -> Tensor:
    """A network extrapolates linearly, and stacked exponentials of that overflow."""
    return _MAX_LOG_SCALE * torch.tanh(log_scale / _MAX_LOG_SCALE)


@dataclass(frozen=True)
class AffineMap:
    size = 2

    def __call__(self, x: Tensor, raw: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        shift, log_scale = raw.unbind(-1)
        log_scale = bounded(log_scale)
        if inverse:
            return (x - shift) * (-log_scale).exp(), -log_scale
        return shift + log_scale.exp() * x, log_scale


@dataclass(frozen=True)
class SplineMap:
    """The rational-quadratic spline of Durkan et al. (2019), and the identity beyond ``bound``."""

    bins: int
    bound: float

    def __post_init__(self) -> None:
        if not (2 <= self.bins <= 256 and self.bound > 0):
            raise ValueError(
                f"A spline needs 2 to 256 bins and bound > 0, not {self.bins} and {self.bound}."
            )

    @property
    def size(self) -> int:
        return 3 * self.bins - 1

    def __call__(self, x: Tensor, raw: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        widths, heights, slopes = raw.split([self.bins, self.bins, self.bins - 1], -1)
        unit = math.log(math.expm1(1 - _MIN_SLOPE))
        slopes = pad(_MIN_SLOPE + softplus(slopes + unit), (1, 1), value=1.0)
        xs, ys = self._knots(widths), self._knots(heights)

        inside = x.abs() < self.bound
        safe = torch.where(inside, x, 0.0)
        edges = (ys if inverse else xs)[..., 1:-1]
        left = (safe.unsqueeze(-1) >= edges).sum(-1, keepdim=True)
        ends = torch.cat([left, left + 1], -1)
        (x0, x1), (y0, y1), (d0, d1) = (k.gather(-1, ends).unbind(-1) for k in (xs, ys, slopes))
        width, height = x1 - x0, y1 - y0
        chord = height / width
        bend = d0 + d1 - 2 * chord

        if inverse:
            rise = (safe - y0) / height
            # The root of the quadratic in t, in a form where nothing cancels under the root.
            b = d0 * (1 - rise) - d1 * rise
            root = (b * b + 4 * chord * chord * rise * (1 - rise)).sqrt()
            t = 2 * chord * rise / (2 * chord * rise + b + root)
        else:
            t = (safe - x0) / width
        cross = t * (1 - t)
        denominator = chord + bend * cross
        numerator = d1 * t * t + 2 * chord * cross + d0 * (1 - t) ** 2
        log_slope = numerator.log() + 2 * (chord / denominator).log()
        if inverse:
            y, log_slope = x0 + width * t, -log_slope
        else:
            y = y0 + height * (chord * t * t + d0 * cross) / denominator
        return torch.where(inside, y, x), torch.where(inside, log_slope, 0.0)

    def _knots(self, raw: Tensor) -> Tensor:
        sizes = _MIN_BIN + (1 - _MIN_BIN * self.bins) * raw.softmax(-1)
        edges = pad(pad(sizes[..., :-1].cumsum(-1), (1, 0)), (0, 1), value=1.0)
        return self.bound * (2 * edges - 1)


def elementwise_map(kind: Kind, bins: int, bound: float) -> AffineMap | SplineMap:
    if kind not in ("affine", "spline"):
        raise ValueError(f"kind is 'affine' or 'spline', not {kind!r}.")
    return AffineMap() if kind == "affine" else SplineMap(bins, bound)
