"""The update of a Pyro optimiser as one captured function."""

import math
import warnings
from collections.abc import Sequence

import pyro
import torch
from pyro.optim import PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from pyro_snf.compile.captured import Captured, SlowPathWarning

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
        self._warned = False

    def __call__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        optimizers = [self._adam_of(p) for p in params]
        if params and None not in optimizers and not any(grad is None for grad in grads):
            rates, tensors = [], []
            for optimizer, param, grad in zip(optimizers, params, grads, strict=True):
                assert optimizer is not None
                state = optimizer.state[param]
                rates.append(_advance(optimizer, state))
                tensors += [param, grad, state["exp_avg"], state["exp_avg_sq"]]
            table = torch.tensor(rates, dtype=torch.float64, device=params[0].device)
            with torch.no_grad():
                self.captured(table, *tensors)
            return
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        self.optim(params)
        pyro.infer.util.zero_grads(params)

    def _adam_of(self, param: Tensor) -> torch.optim.Optimizer | None:
        """The parameter's optimiser, if it has taken its first step and can be captured."""
        optimizer = self.optim.optim_objs.get(param)
        if optimizer is None:
            return None
        optimizer = getattr(optimizer, "optimizer", optimizer)  # a scheduler holds one
        if (
            type(optimizer) in _ADAMS
            and type(self.optim).__module__ in ("pyro.optim.optim", "pyro.optim.lr_scheduler")
            and self.optim.grad_clip[param] is None
            and not any(map(optimizer.param_groups[0].get, _VARIANTS))
        ):
            return optimizer if optimizer.state.get(param) else None
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The update of this {type(optimizer).__name__} optimiser runs in Python: only "
                "plain Adam, AdamW and ClippedAdam, without clip_args, are captured.",
                SlowPathWarning,
                stacklevel=2,
            )
        return None


def _advance(optimizer: torch.optim.Optimizer, state: dict) -> list[float]:
    """Count a step, and give its coefficients in the order that :func:`_adam` takes them."""
    group = optimizer.param_groups[0]
    step = float(state["step"]) + 1
    (beta1, beta2), eps, decay = group["betas"], group["eps"], group["weight_decay"]
    correction = math.sqrt(1 - beta2**step)
    if isinstance(optimizer, ClippedAdam):
        state["step"] += 1
        group["lr"] *= group["lrd"]
        clip, shrink = group["clip_norm"], 1.0
    else:
        state["step"].fill_(step)
        clip, eps, shrink = math.inf, eps * correction, 1.0
        if group["decoupled_weight_decay"]:
            shrink, decay = 1 - group["lr"] * decay, 0.0
    step_size = group["lr"] * correction / (1 - beta1**step)
    return [clip, decay, shrink, 1 - beta1, 1 - beta2, eps, step_size]


def _adam(table: Tensor, *tensors: Tensor) -> tuple[()]:
    for index, row in enumerate(table):
        param, grad, mean, square = tensors[4 * index : 4 * index + 4]
        clip, decay, shrink, rate1, rate2, eps, step_size = row.to(param.dtype)
        grad = grad.clamp(-clip, clip) + decay * param
        mean.lerp_(grad, rate1)
        square.lerp_(grad * grad, rate2)
        param.mul_(shrink).sub_(step_size * mean / (square.sqrt() + eps))
    return ()
