"""Kernels without an accept step. They miss their target slightly; the weights make up for it."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.annealing import Beta, Bridge, LogDensity
from pyro_snf.core import Step
from pyro_snf.distributions.dynamics import (
    Control,
    half_square,
    kick,
    leapfrog,
    log_standard_normal,
)
from pyro_snf.distributions.kernel import Kernel

#: The default bound on each coordinate's drift, in standard deviations of the noise.
MAX_DRIFT = 10.0


class LangevinKernel(Kernel):
    """One Euler step of Langevin dynamics: N(x + h force, 2h), with h the step size.

    :param max_drift: bounds each coordinate of the drift, in standard deviations of the noise.
        Without it a steep target throws a few particles to infinity.
    :param control: a further force for this step, and one for the step back.
    """

    def __init__(
        self,
        x: Tensor,
        target: LogDensity | Bridge,
        step_size: float | Tensor,
        beta: Beta = 1.0,
        max_drift: float = MAX_DRIFT,
        control: Control | None = None,
    ) -> None:
        super().__init__(x, target, step_size, beta)
        self.max_drift, self.control = max_drift, control

    @property
    def scale(self) -> Tensor:
        return (2 * self.step_size).sqrt()

    def transition(self) -> Step:
        # The Euler step is one leapfrog step from a fresh momentum, which ends as the noise
        # that the reverse kernel would need.
        noise = torch.randn_like(self.x)
        start, bound = self._at(self.x), self.max_drift
        end, reverse_noise = leapfrog(
            self.bridge, self.beta, start, noise, self.scale, max_kick=bound, control=self.control
        )
        return Step(end.x, half_square(noise) - half_square(reverse_noise))

    def _log_prob(self, value: Tensor) -> Tensor:
        scale = self.scale
        force = self._at(self.x).force(self.beta)
        force = force if self.control is None else force + self.control[0](self.x)
        drift = kick(force, scale, self.max_drift)
        return _log_normal(value - self.x - scale * drift, scale)


class Refresh(NamedTuple):
    """Mixes a momentum with fresh noise, keeping its law N(0, I)."""

    retention: Tensor
    spread: Tensor

    @classmethod
    def keeping(cls, retention: Tensor) -> "Refresh":
        return cls(retention, (1 - retention**2).sqrt())

    def __call__(self, momentum: Tensor) -> Tensor:
        return self.retention * momentum + self.spread * torch.randn_like(momentum)


class UnderdampedKernel(Kernel):
    """One step of underdamped Langevin dynamics: refresh the momentum, leapfrog, refresh again.

    Its values are the position and the momentum joined, of shape ``(..., 2 * dim)``.

    :param x: position and momentum, joined likewise.
    :param retention: the share of the momentum that a refresh keeps, in (0, 1).
    :param max_drift: bounds each coordinate of the momentum that a half step adds.
    """

    def __init__(
        self,
        x: Tensor,
        target: LogDensity | Bridge,
        step_size: float | Tensor,
        beta: Beta = 1.0,
        retention: float | Tensor = 0.9,
        max_drift: float = MAX_DRIFT,
    ) -> None:
        super().__init__(x, target, step_size, beta)
        if x.shape[-1] % 2:
            raise ValueError(
                "UnderdampedKernel moves torch.cat([position, momentum], -1), whose size is even, "
                f"but x has shape {tuple(x.shape)}."
            )
        self.refresh = Refresh.keeping(torch.as_tensor(retention, dtype=x.dtype, device=x.device))
        self.max_drift = max_drift

    def transition(self) -> Step:
        position, momentum = self.x.chunk(2, -1)
        before = self.refresh(momentum)
        end, after = leapfrog(
            self.bridge, self.beta, self._at(position), before, self.step_size, 1, self.max_drift
        )
        final = self.refresh(after)
        # The reverse kernel is this one with the momentum flipped. A refresh is reversible for
        # N(0, I), so each contributes its change of kinetic energy.
        log_ratio = (
            half_square(before) - half_square(momentum) + half_square(final) - half_square(after)
        )
        return Step(torch.cat([end.x, final], -1), log_ratio)

    def _log_prob(self, value: Tensor) -> Tensor:
        (position, momentum), (end, final) = self.x.chunk(2, -1), value.chunk(2, -1)
        size, (retention, spread) = self.step_size, self.refresh
        velocity = (end - position) / size
        before = velocity - kick(self._at(position).force(self.beta), size, self.max_drift)
        after = velocity + kick(self._at(end).force(self.beta), size, self.max_drift)
        surprise = size * (before - retention * momentum)
        return _log_normal(surprise, size * spread) + _log_normal(final - retention * after, spread)


def _log_normal(residual: Tensor, scale: Tensor) -> Tensor:
    return log_standard_normal(residual / scale) - scale.log().expand_as(residual).sum(-1)
