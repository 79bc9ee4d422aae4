"""The integrator and the accept step that all kernels share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyro_snf.annealing import Beta, Bridge, Point

LinearMap = Callable[[Tensor], Tensor]
Control = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]

#: The bound on a kick under an accept step. It only keeps a diverging trajectory finite.
FAR_KICK = 1e6


def half_square(x: Tensor) -> Tensor:
    return 0.5 * (x * x).sum(-1)


def log_standard_normal(x: Tensor) -> Tensor:
    return -half_square(x) - 0.5 * x.shape[-1] * math.log(2 * math.pi)


def kick(force: Tensor, step_size: Tensor, bound: float) -> Tensor:
    """The momentum that half a step adds. Any function of position keeps the weights exact."""
    return (0.5 * (step_size * force)).clamp(-bound, bound)


def leapfrog(
    bridge: Bridge,
    beta: Beta,
    point: Point,
    momentum: Tensor,
    step_size: Tensor,
    steps: int = 1,
    max_kick: float = FAR_KICK,
    metric: tuple[LinearMap, LinearMap] | None = None,
    control: Control | None = None,
) -> tuple[Point, Tensor]:
    """Follow Hamilton's equations for ``p_beta``. The map is reversible and keeps volume.

    ``metric`` is a matrix L and its transpose, as functions: the momentum has unit mass in
    the coordinates z, where x = L z. ``control`` adds to the force at a step's start and at its
    end; the step is then undone by the one with those two swapped.
    """

    def half_kick(point: Point, side: int) -> Tensor:
        force = point.force(beta)
        force = force if control is None else force + control[side](point.x)
        return kick(force if metric is None else metric[1](force), step_size, max_kick)

    impulse = half_kick(point, 0)
    for _ in range(steps):
        momentum = momentum + impulse
        velocity = momentum if metric is None else metric[0](momentum)
        point = bridge.at(point.x + step_size * velocity, beta, score=True)
        impulse = half_kick(point, 1)
        momentum = momentum + impulse
    return point, momentum


def accept(log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """Accept with probability min(1, odds). Gives the decisions and their log-probabilities."""
    log_accept = torch.where(log_odds.isnan(), -math.inf, log_odds).clamp(max=0.0)
    accepted = torch.rand_like(log_accept).log() < log_accept
    # The branch that is not taken must be finite too, or its gradient is 0 * inf.
    log_reject = (-torch.where(accepted, -1.0, log_accept).expm1()).log()
    return accepted, torch.where(accepted, log_accept, log_reject)
