"""Frames for coordinates that each choose among their own modes, of which there may be 2^D."""

import math

import torch
from torch import Tensor

from pyro_snf.smc.mixture import HeavyTailed, Mixture, pick


class Product(Mixture):
    """An independent mixture for each coordinate. All three fields have the shape (K, D).

    A component is a vector: one index for each coordinate.
    """

    def choose(self, shape: tuple[int, ...]) -> Tensor | None:
        return pick(self.log_weights.T.expand(*shape, -1, -1))

    def colour(self, z: Tensor, component: Tensor | None, transpose: bool = False) -> Tensor:
        return z * _each(self.scale, component)

    def place(self, z: Tensor, component: Tensor | None) -> Tensor:
        return _each(self.loc, component) + self.colour(z, component)

    def log_joint(self, x: Tensor) -> Tensor:
        """Of the shape (..., D, K)."""
        log_normal = -(self.whiten(x).square() + math.log(2 * math.pi)) / 2
        return (self.log_weights - self.scale.log() + log_normal).mT

    def in_own_frame(self, x: Tensor) -> Tensor:
        component = self.log_joint(x).argmax(-1)
        return (x - _each(self.loc, component)) / _each(self.scale, component)

    def value_and_score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _mix(self.log_joint(x).mT, -self.whiten(x) / self.scale)

    def heavy_tailed(self) -> HeavyTailed:
        return _HeavyProduct(self)

    def __call__(self, x: Tensor) -> Tensor:
        return self.log_joint(x).logsumexp(-1).sum(-1)


class _HeavyProduct(HeavyTailed):
    def sample(self, n: int) -> Tensor:
        loc = self.mixture.loc
        noise = torch.distributions.StudentT(loc.new_full(loc.shape[1:], self.degrees))
        return self.mixture.place(noise.sample((n,)), self.mixture.choose((n,)))

    def value_and_score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (log_weights, _, scale), degrees = self.mixture, self.degrees
        z = self.mixture.whiten(x)
        log_t = torch.distributions.StudentT(z.new_tensor(degrees), validate_args=False).log_prob(z)
        scores = -(degrees + 1) * z / (degrees + z.square()) / scale
        return _mix(log_weights - scale.log() + log_t, scores)


def as_frames(log_weights: Tensor, loc: Tensor, scale: Tensor) -> Mixture:
    return (Product if log_weights.dim() == 2 else Mixture)(log_weights, loc, scale)


def _each(table: Tensor, component: Tensor | None) -> Tensor:
    assert component is not None
    return table[component, torch.arange(table.shape[1], device=table.device)]


def _mix(log_joint: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    score = (log_joint.softmax(-2) * scores).sum(-2)
    return log_joint.logsumexp(-2).sum(-1), score.nan_to_num(0.0, 0.0, 0.0)
