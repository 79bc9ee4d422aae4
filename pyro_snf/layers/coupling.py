"""Coupling layers (Dinh et al., 2017)."""

from collections.abc import Sequence
from typing import Literal

import torch
from pyro.nn import DenseNN
from torch import Tensor, nn

from pyro_snf.layers.bijection import Bijection
from pyro_snf.layers.elementwise import AffineMap, SplineMap


class Coupling(Bijection):
    """Keeps the first ``dim // 2`` coordinates, and maps the rest by a function of them.

    It starts as the identity. Put a :class:`Permute` between couplings, so that all coordinates
    are mapped.

    :param context_dim: the size of the condition that the network sees as well.
    :param kind: ``"affine"``, or ``"spline"`` for a spline of ``bins`` bins within ``bound``.
    :param hidden: the widths of the network's hidden layers.
    """

    def __init__(
        self,
        dim: int,
        context_dim: int = 0,
        kind: Literal["affine", "spline"] = "affine",
        *,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        bound: float = 5.0,
    ) -> None:
        super().__init__(dim)
        if kind not in ("affine", "spline"):
            raise ValueError(f"Coupling's kind is 'affine' or 'spline', not {kind!r}.")
        self.context_dim = context_dim
        self.kept = dim // 2
        self.elementwise = AffineMap() if kind == "affine" else SplineMap(bins, bound)
        outputs = (dim - self.kept) * self.elementwise.size
        self.net = DenseNN(max(self.kept + context_dim, 1), list(hidden), [outputs], nn.SiLU())
        for parameter in self.net.layers[-1].parameters():
            nn.init.zeros_(parameter)

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._couple(x, condition, inverse=False)

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._couple(y, condition, inverse=True)

    def _couple(self, x: Tensor, condition: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        kept, changed = x.split([self.kept, self.dim - self.kept], -1)
        raw = self.net(self._inputs(kept, condition)).unflatten(-1, (-1, self.elementwise.size))
        changed, log_slopes = self.elementwise(changed, raw, inverse)
        return torch.cat([kept, changed], -1), log_slopes.sum(-1)

    def _inputs(self, kept: Tensor, condition: Tensor | None) -> Tensor:
        batch_shape = kept.shape[:-1]
        if not self.context_dim:
            return kept if self.kept else kept.new_zeros((*batch_shape, 1))
        if condition is None or condition.shape[-1:] != (self.context_dim,):
            given = "none" if condition is None else f"shape {tuple(condition.shape)}"
            raise ValueError(
                f"Coupling needs a condition of size {self.context_dim}, but was given {given}."
            )
        return torch.cat([kept, condition.expand(*batch_shape, -1)], -1)
