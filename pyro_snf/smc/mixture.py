"""A Gaussian mixture, each of whose components is a frame in which one mode looks like N(0, I)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.distributions.dynamics import half_square, log_standard_normal


class Mixture(NamedTuple):
    """K components in D dimensions. Component k maps z to ``loc[k] + scale[k] z``."""

    log_weights: Tensor
    loc: Tensor
    #: Lower triangular, of shape (K, D, D); or the diagonals alone, of shape (K, D).
    scale: Tensor

    @property
    def size(self) -> int:
        return len(self.loc)

    @property
    def dense(self) -> bool:
        return self.scale.dim() == 3

    def log_dets(self) -> Tensor:
        return (self.scale.diagonal(0, -2, -1) if self.dense else self.scale).log().sum(-1)

    def choose(self, shape: tuple[int, ...]) -> Tensor | None:
        """Draw components by weight; None stands for the only one."""
        return pick(self.log_weights.expand(*shape, -1))

    def colour(self, z: Tensor, component: Tensor | None, transpose: bool = False) -> Tensor:
        """Multiply each row by its component's scale."""
        if not self.dense:
            return z * (self.scale[0] if component is None else self.scale[component])
        matrices = self.scale if transpose else self.scale.mT
        if component is None:
            return z @ matrices[0]
        return of_component(torch.einsum("...i,kij->...kj", z, matrices), component)

    def place(self, z: Tensor, component: Tensor | None) -> Tensor:
        loc = self.loc[0] if component is None else self.loc[component]
        return loc + self.colour(z, component)

    def whiten(self, x: Tensor) -> Tensor:
        """``x`` in every component's frame, of shape (..., K, D)."""
        offset = x.unsqueeze(-2) - self.loc
        if not self.dense:
            return offset / self.scale
        columns = offset.reshape(-1, *self.loc.shape).permute(1, 2, 0)
        z = torch.linalg.solve_triangular(self.scale, columns, upper=False)
        return z.permute(2, 0, 1).reshape(offset.shape)

    def log_joint(self, x: Tensor) -> Tensor:
        """The log density of ``x`` and each component, of shape (..., K)."""
        return self.log_weights - self.log_dets() + log_standard_normal(self.whiten(x))

    def in_own_frame(self, x: Tensor) -> Tensor:
        return of_component(self.whiten(x), self.log_joint(x).argmax(-1))

    def heavy_tailed(self) -> "HeavyTailed":
        return HeavyTailed(self)

    def sample(self, n: int) -> Tensor:
        return self.place(self.loc.new_empty(n, self.loc.shape[1]).normal_(), self.choose((n,)))

    def value_and_score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = self.whiten(x)
        return _mix(self, log_standard_normal(z), -z)

    def __call__(self, x: Tensor) -> Tensor:
        return self.log_joint(x).logsumexp(-1)


class HeavyTailed(NamedTuple):
    """The same frames with Student t components: a proposal whose weights stay bounded."""

    mixture: Mixture

    @property
    def degrees(self) -> int:
        # Growing with the dimension keeps the overlap with a Gaussian the same.
        return 4 + self.mixture.loc.shape[1]

    def sample(self, n: int) -> Tensor:
        loc = self.mixture.loc
        noise = loc.new_empty(n, loc.shape[1] + self.degrees).normal_()
        z, spread = noise.split([loc.shape[1], self.degrees], -1)
        z = z * spread.square().mean(-1, keepdim=True).rsqrt()
        return self.mixture.place(z, self.mixture.choose((n,)))

    def value_and_score(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = self.mixture.whiten(x)
        degrees, dim = self.degrees, x.shape[-1]
        power, stretch = (degrees + dim) / 2, 1 + 2 * half_square(z) / degrees
        constant = math.lgamma(power) - math.lgamma(degrees / 2)
        constant -= dim / 2 * math.log(degrees * math.pi)
        scores = -2 * power / degrees * z / stretch.unsqueeze(-1)
        return _mix(self.mixture, constant - power * stretch.log(), scores)

    def __call__(self, x: Tensor) -> Tensor:
        return self.value_and_score(x)[0]


def _mix(mixture: Mixture, values: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The density and score of n points, from each component's in its own frame."""
    log_joint = mixture.log_weights - mixture.log_dets() + values
    scores = scores * log_joint.softmax(-1).unsqueeze(-1)
    if mixture.dense:
        columns = scores.permute(1, 2, 0)
        score = torch.linalg.solve_triangular(mixture.scale.mT, columns, upper=True).sum(0).T
    else:
        score = (scores / mixture.scale).sum(-2)
    return log_joint.logsumexp(-1), score.nan_to_num(0.0, 0.0, 0.0)


def pick(logits: Tensor) -> Tensor | None:
    """One index for each row of ``logits``; None if there is nothing to choose."""
    if logits.shape[-1] == 1:
        return None
    uniform = torch.rand((*logits.shape[:-1], 1), dtype=logits.dtype, device=logits.device)
    return (uniform > logits.softmax(-1).cumsum(-1)[..., :-1]).sum(-1)


def of_component(values: Tensor, component: Tensor) -> Tensor:
    """From values of shape (..., K, D), each row's own component."""
    index = component[..., None, None].expand(*component.shape, 1, values.shape[-1])
    return values.gather(-2, index).squeeze(-2)
