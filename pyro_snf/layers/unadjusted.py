"""MCMC layers with no accept step, whose forces may be steered by a learnt control."""

from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from pyro_snf.annealing import Bridge
from pyro_snf.conditioning import field_at
from pyro_snf.core import Context, Move, Stage, Step
from pyro_snf.distributions.dynamics import half_square, leapfrog, log_standard_normal
from pyro_snf.distributions.unadjusted import MAX_DRIFT, LangevinKernel, Refresh
from pyro_snf.layers.fields import Field
from pyro_snf.layers.mcmc import Aim, Betas, MCMCLayer, Target


class UnadjustedLayer(MCMCLayer):
    """Moves with no accept step, so that the gradient has no score term.

    :param max_drift: bounds each coordinate of the drift, in standard deviations of the noise.
    :param control: a function of ``(x, t)``, such as a :class:`TimeNet`, with t from 0 to 1 along
        the layer. ``push`` adds it to the force and ``pull`` subtracts it (Vargas et al., 2024).
    :param mass: one for each coordinate, by which the force is divided. It is learnt.
    """

    mass_power: ClassVar[float] = 1.0

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        max_drift: float = MAX_DRIFT,
        *,
        target: Target | None = None,
        control: Field | None = None,
        mass: Tensor | None = None,
    ) -> None:
        super().__init__(step_size, steps, beta, target=target)
        if not max_drift > 0:
            raise ValueError(f"{type(self).__name__} needs max_drift > 0, not {max_drift}.")
        self.options, self.control, self.log_mass = {"max_drift": max_drift}, control, None
        if mass is not None:
            self.log_mass = nn.Parameter(torch.as_tensor(mass).detach().log())
            fits = self.log_mass.dim() == 1 and self.log_step_size.numel() in (1, len(mass))
            if not (fits and self.log_mass.isfinite().all()):
                raise ValueError(f"{type(self).__name__} needs one positive mass a coordinate.")

    @property
    def step_size(self) -> Tensor:
        """For a momentum of unit mass, which makes the same moves."""
        if self.log_mass is None:
            return super().step_size
        return (self.log_step_size - self.mass_power * self.log_mass).exp()

    def _aims(self, context: Context, backwards: bool) -> list[Aim]:
        aims, control = super()._aims(context, backwards), self.control
        if control is None:
            return aims
        name = f"{type(self).__name__}'s control"
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def force(knot: int, sign: int, x: Tensor) -> Tensor:
            # One move ends where the next starts.
            if knot not in seen or seen[knot][0] is not x:
                t = x.new_full((), knot / self.steps)
                seen[knot] = x, field_at(control, name, x, t, context.condition)
            return seen[knot][1] if sign > 0 else -seen[knot][1]

        way = -1 if backwards else 1
        pairs = [
            (partial(force, i, 1), partial(force, i + 1, -1))[::way] for i in range(self.steps)
        ]
        return [
            (beta, {**options, "control": pair})
            for (beta, options), pair in zip(aims, pairs[::way], strict=True)
        ]


class Langevin(UnadjustedLayer):
    """Langevin moves, y = x + h force + sqrt(2h) noise, with h the step size."""

    kernel = LangevinKernel


class Underdamped(UnadjustedLayer):
    """Unadjusted leapfrog steps that share a momentum, partly refreshed between them.

    This is a run of :class:`UnderdampedKernel` from a fresh momentum, with adjacent refreshes
    merged. ``step_size`` is the leapfrog step.

    :param retention: the share of the momentum that a refresh keeps, in (0, 1). It is learnt.
    """

    mass_power = 0.5

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        max_drift: float = MAX_DRIFT,
        retention: float = 0.9,
        *,
        target: Target | None = None,
        control: Field | None = None,
        mass: Tensor | None = None,
    ) -> None:
        super().__init__(
            step_size, steps, beta, max_drift, target=target, control=control, mass=mass
        )
        if not 0 < retention < 1:
            raise ValueError(f"Underdamped needs 0 < retention < 1, not {retention}.")
        self.logit_retention = nn.Parameter(torch.tensor(retention).logit())

    def _moves(self, x: Tensor, context: Context, backwards: bool) -> Iterator[Step]:
        bridge = self._bridge(context)
        # Expanded here, their gradients are summed over particles once and not at every step.
        step_size = self.step_size.expand_as(x)
        refresh = Refresh.keeping(self.logit_retention.sigmoid())
        refresh = Refresh(*(part.expand_as(x) for part in refresh))
        momentum = None
        for aim in self._aims(context, backwards):
            before = torch.randn_like(x) if momentum is None else refresh(momentum)
            x, momentum = _leap(bridge, aim, x, before, step_size)
            yield Step(x, half_square(before) - half_square(momentum))

    def stages(self, context: Context) -> Iterator[Stage]:
        """The same steps on position and momentum joined.

        With the momentum flipped after each leap and before each refresh, the same steps serve
        both directions.
        """
        bridge, step_size = self._bridge(context), self.step_size
        refresh = Refresh.keeping(self.logit_retention.sigmoid())

        def leap(aim: Aim, state: Tensor) -> Step:
            x, momentum = state.chunk(2, -1)
            x, momentum = _leap(bridge, aim, self._checked(x), momentum, step_size)
            return Step(torch.cat([x, -momentum], -1), state.new_zeros(state.shape[:-1]))

        def shake(state: Tensor) -> Step:
            x, old = state.chunk(2, -1)
            new = refresh(-old)
            return Step(torch.cat([x, new], -1), half_square(new) - half_square(old))

        attach, detach = Move(_attach_momentum), Move(_detach_momentum, random=False)
        yield Stage(attach, detach)
        for index, aims in enumerate(self._both_ways(context)):
            if index:
                yield Stage(Move(shake), Move(shake))
            yield Stage(*(Move(partial(leap, aim), random=False) for aim in aims))
        yield Stage(detach, attach)


def _leap(
    bridge: Bridge, aim: Aim, x: Tensor, momentum: Tensor, step_size: Tensor
) -> tuple[Tensor, Tensor]:
    beta, options = aim
    start, bound, control = (
        bridge.at(x, beta, score=True),
        options["max_drift"],
        options.get("control"),
    )
    end, momentum = leapfrog(bridge, beta, start, momentum, step_size, 1, bound, control=control)
    return end.x, momentum


def _attach_momentum(x: Tensor) -> Step:
    momentum = torch.randn_like(x)
    return Step(torch.cat([x, momentum], -1), -log_standard_normal(momentum))


def _detach_momentum(state: Tensor) -> Step:
    x, momentum = state.chunk(2, -1)
    return Step(x, log_standard_normal(momentum))
