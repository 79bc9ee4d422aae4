"""Linear bijections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyro_snf.conditioning import checked
from pyro_snf.core import NO_CONTEXT, Context, Step, check_dim
from pyro_snf.layers.bijection import Bijection
from pyro_snf.layers.elementwise import bounded
from pyro_snf.layers.networks import HIDDEN, dense


class Affine(Bijection):
    """y = loc + exp(log_scale) * x, coordinate by coordinate. It starts as the identity.

    :param context_dim: the size of a condition, from which a network adds to both parameters.
    """

    def __init__(self, dim: int, context_dim: int = 0, *, hidden: Sequence[int] = HIDDEN) -> None:
        super().__init__(dim)
        self.context_dim = context_dim
        self.loc = nn.Parameter(torch.zeros(dim))
        self.log_scale = nn.Parameter(torch.zeros(dim))
        if context_dim:
            self.net = dense(context_dim, hidden, 2 * dim)

    def _given(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self.context_dim:
            return self.loc, self.log_scale
        shift, log_scale = self.net(checked(self, x, condition)).chunk(2, -1)
        return self.loc + shift, self.log_scale + bounded(log_scale)

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        loc, log_scale = self._given(x, condition)
        return loc + log_scale.exp() * x, log_scale.sum(-1)

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        loc, log_scale = self._given(y, condition)
        return (y - loc) / log_scale.exp(), -log_scale.sum(-1)


class ActNorm(Affine):
    """An :class:`Affine` that starts by standardising the data (Kingma and Dhariwal, 2018).

    That happens in the first ``pull`` of two or more rows in training mode, unless the layer has
    been trained or loaded by then.
    """

    _waiting = True

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        if self._waiting and self.training and check_dim(self, y, self.dim).numel() > self.dim:
            rows = y.detach().reshape(-1, self.dim)
            if rows.isfinite().all():
                self._waiting = False
                self._standardise(rows)
        return super().pull(y, context)

    def _standardise(self, rows: Tensor) -> None:
        if not (self.loc.any() or self.log_scale.any()):
            spread, mean = torch.std_mean(rows, 0, correction=0)
            # Through .data, as a push in the same step may have saved them for its gradient.
            self.loc.data.copy_(mean)
            self.log_scale.data.copy_(torch.where(spread > 0, spread, 1.0).log())


class LULinear(Bijection):
    """y = L U x, with L unit lower triangular and U upper. It starts as the identity.

    :param context_dim: the size of a condition, from which a network adds to both factors.
    """

    def __init__(self, dim: int, context_dim: int = 0, *, hidden: Sequence[int] = HIDDEN) -> None:
        super().__init__(dim)
        self.context_dim = context_dim
        # L lies below the diagonal, U above it, and the log of U's diagonal on it.
        self.packed = nn.Parameter(torch.zeros(dim, dim))
        if context_dim:
            self.net = dense(context_dim, hidden, dim * dim)

    def _factors(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        packed: Tensor = self.packed
        if self.context_dim:
            raw = self.net(checked(self, x, condition))
            packed = packed + bounded(raw).unflatten(-1, packed.shape)
        log_diagonal = packed.diagonal(0, -2, -1)
        lower = packed.tril(-1) + torch.ones_like(log_diagonal).diag_embed()
        return lower, packed.triu(1) + log_diagonal.exp().diag_embed(), log_diagonal.sum(-1)

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        lower, upper, log_det = self._factors(x, condition)
        return (x.unsqueeze(-2) @ upper.mT @ lower.mT).squeeze(-2), log_det

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        lower, upper, log_det = self._factors(y, condition)
        rows = y.reshape(-1, self.dim) if lower.dim() == 2 else y.unsqueeze(-2)
        rows = torch.linalg.solve_triangular(lower.mT, rows, upper=True, left=False)
        rows = torch.linalg.solve_triangular(upper.mT, rows, upper=False, left=False)
        return rows.reshape(y.shape), -log_det


class Permute(Bijection):
    """y = x[..., permutation]. The default reverses the order, which swaps a coupling's halves."""

    permutation: Tensor

    def __init__(self, dim: int, permutation: Sequence[int] | Tensor | None = None) -> None:
        super().__init__(dim)
        order = torch.arange(dim).flip(0) if permutation is None else torch.as_tensor(permutation)
        if sorted(order.tolist()) != list(range(dim)):
            raise ValueError(f"Permute needs each of 0 to {dim - 1} once, not {permutation}.")
        self.register_buffer("permutation", order.long().clone())

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return x.index_select(-1, self.permutation), x.new_zeros(())

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return y.index_select(-1, self.permutation.argsort()), y.new_zeros(())
