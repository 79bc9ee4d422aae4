"""The update of a Pyro optimiser in one fused kernel."""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from types import NoneType
from typing import Any

import pyro
import torch
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from pyro_snf.compile.captured import SlowPathWarning

#: For each device, dtype and settings: the parameters, with gradient and moments.
_Batches = dict[tuple[Any, ...], list[tuple[Tensor, ...]]]

_MAX_PLANS = 8
_ADAMS = (torch.optim.Adam, torch.optim.AdamW, ClippedAdam)
_VARIANTS = ("amsgrad", "maximize", "centered_variance")


class Update:
    """Steps the parameters as ``optim`` would, on the optimiser's own state.

    Pyro keeps one torch optimiser for each parameter, and their Python overhead outweighs a
    compiled gradient. The Adam family's update is one call of torch's fused kernel, with the
    hyperparameters read afresh at each step. Any other optimiser is called as it is.
    """

    def __init__(self, optim: PyroOptim) -> None:
        self.optim = optim
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._warned = False

    def __call__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        plan = self._plan(params) if NoneType not in map(type, grads) else None
        if plan is not None:
            plan.step(grads)
            return
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else grad.clone()  # an optimiser may keep it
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
            if not (param.is_contiguous() and optimizer.state[param]["exp_avg"].is_contiguous()):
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
                "plain Adam, AdamW and ClippedAdam, without clip_args, are fused.",
                SlowPathWarning,
                stacklevel=2,
            )
        return plain


class LightAdam(PyroOptim):
    """``ClippedAdam`` with no torch optimiser, the first of which imports torch's compiler.

    That import takes as long as the rest of a small fit.
    """

    def __init__(self, lr: float, betas: tuple[float, float], clip: float = 10.0) -> None:
        super().__init__(ClippedAdam, {})
        self.lr, self.betas, self.clip = lr, betas, clip
        #: Factors on the rate of some parameters.
        self.boosts: dict[Tensor, float] = {}
        #: Each parameter's steps so far, and its two moments.
        self.moments: dict[Tensor, list[Any]] = {}

    @torch.no_grad()
    def __call__(self, params: Sequence[Tensor]) -> None:
        batches: _Batches = {}
        for param in params:
            if param.grad is None:
                continue
            if param not in self.moments:
                self.moments[param] = [0, torch.zeros_like(param), torch.zeros_like(param)]
            state = self.moments[param]
            state[0] += 1
            rate = self.lr * self.boosts.get(param, 1.0)
            key = (param.device, param.dtype, state[0], rate, *self.betas, 1e-8, 0, None, self.clip)
            grad = torch.empty_like(param).copy_(param.grad)  # the kernel needs one layout
            batches.setdefault(key, []).append((param, grad, *state[1:]))
        _step_all(batches)


def _optimizer(optim: PyroOptim, param: Tensor) -> Any:
    optimizer = optim.optim_objs.get(param)
    return getattr(optimizer, "optimizer", optimizer)  # a scheduler holds one


class _Plan:
    """Some parameters, with the optimisers that have taken their first step."""

    def __init__(self, params: Sequence[Tensor], optimizers: list[Any]) -> None:
        self.params, self.optimizers = list(params), optimizers
        self.states = [o.state[param] for o, param in zip(optimizers, params, strict=True)]

    def is_current(self, optim: PyroOptim) -> bool:
        """False once an optimiser has been replaced, reset or loaded."""
        for param, optimizer, state in zip(self.params, self.optimizers, self.states, strict=True):
            if _optimizer(optim, param) is not optimizer or optimizer.state[param] is not state:
                return False
        return True

    def step(self, grads: Sequence[Any]) -> None:
        batches: _Batches = {}
        for param, grad, optimizer, state in zip(
            self.params, grads, self.optimizers, self.states, strict=True
        ):
            key = (param.device, param.dtype, *_advance(optimizer, state))
            row = param, grad.contiguous(), state["exp_avg"], state["exp_avg_sq"]
            batches.setdefault(key, []).append(row)
        _step_all(batches)


def _step_all(batches: _Batches) -> None:
    with torch.set_grad_enabled(False):
        for (device, _, *settings), rows in batches.items():
            _adam([*zip(*rows, strict=True), [_late(device)] * len(rows)], *settings)


@cache
@torch.inference_mode(False)
def _late(device: torch.device) -> Tensor:
    """A step count at which the kernel makes no bias corrections, as the rates hold them."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)


def _advance(optimizer: Any, state: dict[str, Any]) -> tuple[Any, ...]:
    group = optimizer.param_groups[0]
    step, clip = float(state["step"]) + 1, None
    if type(optimizer) is ClippedAdam:
        state["step"] += 1
        group["lr"] *= group["lrd"]
        clip = group["clip_norm"]
    else:
        state["step"].fill_(step)
    decay = group["weight_decay"], group.get("decoupled_weight_decay")
    return step, float(group["lr"]), *group["betas"], group["eps"], *decay, clip


def _adam(
    columns: list[Any],
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    decoupled: bool,
    clip: float | None,
) -> None:
    params, grads, means, squares, steps = columns
    correction = math.sqrt(1 - beta2**step)
    factor = correction / (1 - beta1**step)
    if clip is not None:
        grads = [grad.clamp(-clip, clip) for grad in grads]
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        *(params, grads, means, squares, (), steps),
        lr=lr * factor,
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay / factor if decoupled else decay,
        eps=eps * correction if clip is None else eps,
        amsgrad=False,
        maximize=False,
    )
