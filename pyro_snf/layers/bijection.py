"""Deterministic layers, which are Pyro transforms as well."""

from typing import Self

from pyro.distributions import TransformModule, constraints
from torch import Tensor, nn

from pyro_snf.core import NO_CONTEXT, Context, Layer, Step


class Bijection(TransformModule, Layer):
    """An invertible map of vectors of size ``dim``.

    A subclass defines :meth:`map` and :meth:`unmap`. Nothing is cached, so nothing goes stale
    when parameters change.
    """

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, dim: int) -> None:
        super().__init__(cache_size=0)
        if dim < 1:
            raise ValueError(f"{type(self).__name__} needs dim >= 1, not {dim}.")
        self.dim = dim

    def map(self, x: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        """The image of ``x``, and the log absolute determinant of the Jacobian there."""
        raise NotImplementedError(f"{type(self).__name__} has no forward map: define map.")

    def unmap(self, y: Tensor, condition: Tensor | None) -> tuple[Tensor, Tensor]:
        """The preimage of ``y``, and the log absolute determinant of the inverse's Jacobian."""
        raise NotImplementedError(
            f"{type(self).__name__} has no inverse, so the flow cannot pull through it. "
            "Define unmap, or train by reverse_kl, which only pushes."
        )

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        y, log_det = self.map(self._checked(x), context.condition)
        return Step(y, log_det.expand(y.shape[:-1]))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        x, log_det = self.unmap(self._checked(y), context.condition)
        return Step(x, log_det.expand(x.shape[:-1]))

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.dim,):
            raise ValueError(
                f"{type(self).__name__} has dimension {self.dim}, "
                f"but its input has shape {tuple(x.shape)}."
            )
        return x

    def _call(self, x: Tensor) -> Tensor:
        return self.push(x).value

    def _inverse(self, y: Tensor) -> Tensor:
        return self.pull(y).value

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.push(x).log_ratio

    def with_cache(self, cache_size: int = 1) -> Self:
        return self

    __repr__ = nn.Module.__repr__

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
