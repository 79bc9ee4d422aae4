"""MCMC layers: moves aimed at the bridge from the flow's base to its target."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyro_snf.annealing import Beta, Bridge, Schedule
from pyro_snf.conditioning import given
from pyro_snf.core import NO_CONTEXT, Context, Layer, Move, Stage, Step, combine
from pyro_snf.distributions.adjusted import AdjustedKernel, HMCKernel, MALAKernel, MetropolisKernel
from pyro_snf.distributions.kernel import Kernel

Betas = float | Sequence[float] | Schedule
Target = Callable[..., Tensor]
Aim = tuple[Beta, dict[str, Any]]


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
        return combine(x, self._moves(self._checked(x), context, backwards=False))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return combine(y, self._moves(self._checked(y), context, backwards=True))

    def _aims(self, context: Context, backwards: bool) -> list[Aim]:
        """Each move's beta and further arguments, in the order taken."""
        return [(beta, self.options) for beta in self.betas()][:: -1 if backwards else 1]

    def _moves(self, x: Tensor, context: Context, backwards: bool) -> Iterator[Step]:
        bridge, step_size = self._bridge(context), self.step_size
        for beta, options in self._aims(context, backwards):
            step = self.kernel(x, bridge, step_size, beta, **options).transition()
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

        def move(aim: Aim) -> Move:
            def kernel(x: Tensor) -> Kernel:
                return self.kernel(self._checked(x), bridge, step_size, aim[0], **aim[1])

            return Move(lambda x: kernel(x).transition(), kernel=kernel)

        for aims in self._both_ways(context):
            yield Stage(*map(move, aims))

    def _both_ways(self, context: Context) -> Iterator[tuple[Aim, Aim]]:
        return zip(self._aims(context, False), self._aims(context, True)[::-1], strict=True)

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
        if self._sizes not in (1, x.shape[-1]):
            raise ValueError(
                f"{type(self).__name__} has {self._sizes} step sizes, "
                f"but its input has dimension {x.shape[-1]}."
            )
        return x

    @property
    def _sizes(self) -> int:
        return max(size.numel() for size in self.parameters(recurse=False))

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


def _fixed_betas(name: str, beta: float | Sequence[float], steps: int) -> tuple[float, ...]:
    values = torch.as_tensor(beta, dtype=torch.float64)
    if values.requires_grad:
        raise ValueError(f"{name} would not learn this beta: pass beta=Schedule({steps}).")
    if values.dim() > 1 or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"{name} needs beta in [0, 1], not {beta}.")
    return tuple((values if values.dim() else values.expand(steps)).tolist())
