"""MCMC layers: moves aimed at the bridge from the flow's base to its target."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyro_snf.annealing import Beta, Bridge, Schedule
from pyro_snf.conditioning import given
from pyro_snf.core import NO_CONTEXT, Context, Layer, Move, Stage, Step, combine
from pyro_snf.distributions.adjusted import AdjustedKernel, HMCKernel, MALAKernel, MetropolisKernel
from pyro_snf.distributions.dynamics import half_square, leapfrog, log_standard_normal
from pyro_snf.distributions.kernel import Kernel
from pyro_snf.distributions.unadjusted import MAX_DRIFT, LangevinKernel, Refresh

Betas = float | Sequence[float] | Schedule
Target = Callable[..., Tensor]


class MCMCLayer(Layer):
    """``steps`` moves of one kind. The reverse kernel makes the same moves in reverse order.

    :param step_size: a number, or one for each coordinate. It is learnt.
    :param steps: the number of moves.
    :param beta: where to aim between the base (0) and the target (1): one number, one for each
        move, or a learnable :class:`Schedule`.
    :param target: a log density to aim at in place of the flow's, as a layer needs where the
        dimension is not the data's.
    """

    kernel: ClassVar[type[Kernel]] = Kernel

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        *,
        target: Target | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        size = torch.as_tensor(step_size).detach() * 1.0
        if size.dim() > 1 or not ((size > 0) & size.isfinite()).all():
            raise ValueError(f"{name} needs a positive step_size, or a vector of them: {step_size}")
        if steps < 1:
            raise ValueError(f"{name} needs steps >= 1, not {steps}.")
        self.log_step_size = nn.Parameter(size.log())
        self.steps, self.target = steps, target
        self.options: dict[str, Any] = {}
        self.beta = beta if isinstance(beta, Schedule) else _fixed_betas(name, beta, steps)
        if len(self.betas()) != steps:
            raise ValueError(f"{name} has {steps} steps but {len(self.betas())} betas.")

    @property
    def step_size(self) -> Tensor:
        return self.log_step_size.exp()

    def betas(self) -> Sequence[Beta]:
        return self.beta().unbind() if isinstance(self.beta, Schedule) else self.beta

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        return combine(x, self._moves(self._checked(x), self._bridge(context), self.betas()))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return combine(y, self._moves(self._checked(y), self._bridge(context), self.betas()[::-1]))

    def _moves(self, x: Tensor, bridge: Bridge, betas: Sequence[Beta]) -> Iterator[Step]:
        step_size = self.step_size
        for beta in betas:
            step = self.kernel(x, bridge, step_size, beta, **self.options).transition()
            x = step.value
            yield step

    def log_invariant(self, x: Tensor, context: Context, backwards: bool) -> Tensor | float:
        if not issubclass(self.kernel, AdjustedKernel):
            return 0.0
        beta = self.betas()[-1 if backwards else 0]
        point = self._bridge(context).at(self._checked(x), beta, score=self.kernel.uses_force)
        return point.log_prob(beta).detach()

    def stages(self, context: Context) -> Iterator[Stage]:
        bridge, step_size = self._bridge(context), self.step_size

        def kernel(beta: Beta, x: Tensor) -> Kernel:
            return self.kernel(self._checked(x), bridge, step_size, beta, **self.options)

        def draw(beta: Beta, x: Tensor) -> Step:
            return kernel(beta, x).transition()

        for beta in self.betas():
            move = Move(partial(draw, beta), kernel=partial(kernel, beta))
            yield Stage(move, move)

    def _bridge(self, context: Context) -> Bridge:
        bridge = context.bridge or Bridge(None)
        if self.target is not None:
            return Bridge(given(self.target, context.condition), bridge.base)
        if bridge.target is None:
            raise ValueError(
                f"{type(self).__name__} moves towards a target, and has none: "
                "build the flow with SNF(base, layers, target=log_density)."
            )
        return bridge

    def _checked(self, x: Tensor) -> Tensor:
        if self.log_step_size.numel() not in (1, x.shape[-1]):
            raise ValueError(
                f"{type(self).__name__} has {self.log_step_size.numel()} step sizes, "
                f"but its input has dimension {x.shape[-1]}."
            )
        return x

    def extra_repr(self) -> str:
        return f"step_size={self.step_size.mean().item():.3g}, steps={self.steps}"


class Metropolis(MCMCLayer):
    """Random-walk Metropolis moves; ``step_size`` is the proposal's standard deviation."""

    kernel = MetropolisKernel


class MALA(MCMCLayer):
    """Langevin proposals with an accept step."""

    kernel = MALAKernel


class HMC(MCMCLayer):
    """Hamiltonian Monte Carlo moves, each of ``leapfrog_steps`` steps."""

    kernel = HMCKernel

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        leapfrog_steps: int = 5,
        *,
        target: Target | None = None,
    ) -> None:
        super().__init__(step_size, steps, beta, target=target)
        if leapfrog_steps < 1:
            raise ValueError(f"HMC needs leapfrog_steps >= 1, not {leapfrog_steps}.")
        self.options = {"leapfrog_steps": leapfrog_steps}


class UnadjustedLayer(MCMCLayer):
    """Moves with no accept step, so that the gradient has no score term.

    :param max_drift: bounds each coordinate of the drift, in standard deviations of the noise.
    """

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        max_drift: float = MAX_DRIFT,
        *,
        target: Target | None = None,
    ) -> None:
        super().__init__(step_size, steps, beta, target=target)
        if not max_drift > 0:
            raise ValueError(f"{type(self).__name__} needs max_drift > 0, not {max_drift}.")
        self.options = {"max_drift": max_drift}


class Langevin(UnadjustedLayer):
    """Langevin moves, y = x + h force + sqrt(2h) noise, with h the step size."""

    kernel = LangevinKernel


class Underdamped(UnadjustedLayer):
    """Unadjusted leapfrog steps that share a momentum, partly refreshed between them.

    This is a run of :class:`UnderdampedKernel` from a fresh momentum, with adjacent refreshes
    merged. ``step_size`` is the leapfrog step.

    :param retention: the share of the momentum that a refresh keeps, in (0, 1). It is learnt.
    """

    def __init__(
        self,
        step_size: float | Tensor,
        steps: int = 1,
        beta: Betas = 1.0,
        max_drift: float = MAX_DRIFT,
        retention: float = 0.9,
        *,
        target: Target | None = None,
    ) -> None:
        super().__init__(step_size, steps, beta, max_drift, target=target)
        if not 0 < retention < 1:
            raise ValueError(f"Underdamped needs 0 < retention < 1, not {retention}.")
        self.logit_retention = nn.Parameter(torch.tensor(retention).logit())

    def _moves(self, x: Tensor, bridge: Bridge, betas: Sequence[Beta]) -> Iterator[Step]:
        # Expanded here, their gradients are summed over particles once and not at every step.
        step_size = self.step_size.expand_as(x)
        refresh = Refresh.keeping(self.logit_retention.sigmoid())
        refresh = Refresh(*(part.expand_as(x) for part in refresh))
        momentum = None
        for beta in betas:
            before = torch.randn_like(x) if momentum is None else refresh(momentum)
            x, momentum = self._leap(bridge, beta, x, before, step_size)
            yield Step(x, half_square(before) - half_square(momentum))

    def _leap(
        self, bridge: Bridge, beta: Beta, x: Tensor, momentum: Tensor, step_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        start, bound = bridge.at(x, beta, score=True), self.options["max_drift"]
        end, momentum = leapfrog(bridge, beta, start, momentum, step_size, max_kick=bound)
        return end.x, momentum

    def stages(self, context: Context) -> Iterator[Stage]:
        """The same steps on position and momentum joined.

        With the momentum flipped after each leap and before each refresh, every step is its own
        reverse.
        """
        bridge, step_size = self._bridge(context), self.step_size
        refresh = Refresh.keeping(self.logit_retention.sigmoid())

        def leap(beta: Beta, state: Tensor) -> Step:
            x, momentum = state.chunk(2, -1)
            x, momentum = self._leap(bridge, beta, self._checked(x), momentum, step_size)
            return Step(torch.cat([x, -momentum], -1), state.new_zeros(state.shape[:-1]))

        def shake(state: Tensor) -> Step:
            x, old = state.chunk(2, -1)
            new = refresh(-old)
            return Step(torch.cat([x, new], -1), half_square(new) - half_square(old))

        attach, detach = Move(_attach_momentum), Move(_detach_momentum, random=False)
        yield Stage(attach, detach)
        for index, beta in enumerate(self.betas()):
            if index:
                yield Stage(Move(shake), Move(shake))
            move = Move(partial(leap, beta), random=False)
            yield Stage(move, move)
        yield Stage(detach, attach)


def _attach_momentum(x: Tensor) -> Step:
    momentum = torch.randn_like(x)
    return Step(torch.cat([x, momentum], -1), -log_standard_normal(momentum))


def _detach_momentum(state: Tensor) -> Step:
    x, momentum = state.chunk(2, -1)
    return Step(x, log_standard_normal(momentum))


def _fixed_betas(name: str, beta: float | Sequence[float], steps: int) -> tuple[float, ...]:
    values = torch.as_tensor(beta, dtype=torch.float64)
    if values.requires_grad:
        raise ValueError(f"{name} would not learn this beta: pass beta=Schedule({steps}).")
    if values.dim() > 1 or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} needs beta in [0, 1], not {beta}.")
    return tuple((values if values.dim() else values.expand(steps)).tolist())
