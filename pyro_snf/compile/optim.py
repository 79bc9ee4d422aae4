"""The update of a Pyro optimiser as one captured function."""

import math
import warnings
from array import array
from collections.abc import Sequence
from types import NoneType
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from pyro_snf.compile.captured import Captured, SlowPathWarning
from pyro_snf.compile.watch import Unwatched

_MAX_PLANS = 8
_RATES = 7
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, ClippedAdam)
_VARIANTS = ("amsgrad", "maximize", "centered_variance")


class Update:
    """Steps the parameters as ``optim`` would, on the optimiser's own state.

    Pyro keeps one torch optimiser for each parameter, and their Python overhead outweighs a
    compiled gradient. The Adam family's update is captured, with the hyperparameters as an
    input that is read afresh at each step. Any other optimiser is called as it is.
    """

    def __init__(self, optim: PyroOptim) -> None:
        self.optim = optim
        self.captured = Captured(_adam, "The optimiser")
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._warned = False

    def __call__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        plan = self._plan(params) if NoneType not in map(type, grads) else None
        if plan is not None:
            self.captured(plan, plan.advance(), *grads)
            return
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        self.optim(params)
        pyro.infer.util.zero_grads(params)

    def _plan(self, params: Sequence[Tensor]) -> "_Plan | None":
        key = tuple(map(id, params))
        plan = self._plans.get(key)
        if plan is not None and plan.is_current(self.optim):
            return plan
        optimizers = [_optimizer(self.optim, param) for param in params]
        if not params or None in optimizers:
            return None
        for optimizer, param in zip(optimizers, params, strict=True):
            if not self._is_adam(optimizer, param) or not optimizer.state.get(param):
                return None
        if len(self._plans) == _MAX_PLANS:
            self._plans.clear()
        plan = self._plans[key] = _Plan(params, optimizers)
        return plan

    def _is_adam(self, optimizer: Any, param: Tensor) -> bool:
        plain = (
            type(optimizer) in _ADAMS
            and type(self.optim) in (PyroOptim, PyroLRScheduler)
            and self.optim.grad_clip[param] is None
            and not any(map(optimizer.param_groups[0].get, _VARIANTS))
        )
        if not plain and not self._warned:
            self._warned = True
            warnings.warn(
                f"The update of this {type(optimizer).__name__} optimiser runs in Python: only "
                "plain Adam, AdamW and ClippedAdam, without clip_args, are captured.",
                SlowPathWarning,
                stacklevel=2,
            )
        return plain


def _optimizer(optim: PyroOptim, param: Tensor) -> Any:
    optimizer = optim.optim_objs.get(param)
    return getattr(optimizer, "optimizer", optimizer)  # a scheduler holds one


class _Plan(Unwatched):
    """Some parameters, with the optimisers that have taken their first step."""

    def __init__(self, params: Sequence[Tensor], optimizers: list[Any]) -> None:
        self.params, self.optimizers = list(params), optimizers
        self.states = [o.state[param] for o, param in zip(optimizers, params, strict=True)]
        self.moments = [(state["exp_avg"], state["exp_avg_sq"]) for state in self.states]
        self.rates = array("d", [0.0] * _RATES * len(params))
        self.table = torch.frombuffer(self.rates, dtype=torch.float64).view(-1, _RATES)

    def is_current(self, optim: PyroOptim) -> bool:
        """False once an optimiser has been replaced, reset or loaded."""
        for param, optimizer, state in zip(self.params, self.optimizers, self.states, strict=True):
            if _optimizer(optim, param) is not optimizer or optimizer.state[param] is not state:
                return False
        return True

    def advance(self) -> Tensor:
        """Each parameter's coefficients for the next step, as :func:`_adam` takes them."""
        rates: list[float] = []
        for optimizer, state in zip(self.optimizers, self.states, strict=True):
            group = optimizer.param_groups[0]
            step = float(state["step"]) + 1
            (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
            correction, clip, shrink = math.sqrt(1 - beta2**step), math.inf, 1.0
            if type(optimizer) is ClippedAdam:
                state["step"] += 1
                group["lr"] *= group["lrd"]
                clip = group["clip_norm"]
            else:
                eps *= correction
                if group["decoupled_weight_decay"]:
                    shrink, decay = 1 - group["lr"] * decay, 0.0
            step_size = group["lr"] * correction / (1 - beta1**step)
            rates += (clip, decay, shrink, 1 - beta1, 1 - beta2, eps, step_size)
        self.rates[:] = array("d", rates)
        return self.table


@torch.no_grad()
def _adam(plan: _Plan, table: Tensor, *grads: Tensor) -> tuple[()]:
    for param, (mean, square), state, grad, rates in zip(
        plan.params, plan.moments, plan.states, grads, table, strict=True
    ):
        clip, decay, shrink, rate1, rate2, eps, step_size = rates.to(param)
        grad = grad.clamp(-clip, clip) + decay * param
        mean.lerp_(grad, rate1)
        square.lerp_(grad * grad, rate2)
        param.mul_(shrink).sub_(step_size * mean / (square.sqrt() + eps))
        if isinstance(state["step"], Tensor):
            state["step"].add_(1)
    return ()
