"""Linear bijections."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyro_snf.layers.bijection import Bijection


class Affine(Bijection):
    """y = loc + exp(log_scale) * x, coordinate by coordinate. It starts as the identity."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.loc = nn.Parameter(torch.zeros(dim))
        self.log_scale = nn.Parameter(torch.zeros(dim))

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.loc + self.log_scale.exp() * x, self.log_scale.sum()

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        return (y - self.loc) / self.log_scale.exp(), -self.log_scale.sum()


class LULinear(Bijection):
    """y = L U x, with L unit lower triangular and U upper. It starts as the identity."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        # L lies below the diagonal, U above it, and the log of U's diagonal on it.
        self.packed = nn.Parameter(torch.zeros(dim, dim))

    def _factors(self) -> tuple[Tensor, Tensor, Tensor]:
        log_diagonal = self.packed.diagonal()
        lower = self.packed.tril(-1) + torch.ones_like(log_diagonal).diag()
        return lower, self.packed.triu(1) + log_diagonal.exp().diag(), log_diagonal.sum()

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        lower, upper, log_det = self._factors()
        return x @ upper.T @ lower.T, log_det

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        lower, upper, log_det = self._factors()
        rows = y.reshape(-1, self.dim)
        rows = torch.linalg.solve_triangular(lower.T, rows, upper=True, left=False)
        rows = torch.linalg.solve_triangular(upper.T, rows, upper=False, left=False)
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
