"""The update of a Pyro optimiser as one captured function."""

import math
import warnings
from array import array
from collections.abc import Sequence

import pyro
import torch
from pyro.optim import PyroOptim
from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor

from pyro_snf.compile.captured import Captured, SlowPathWarning
from pyro_snf.compile.watch import Unwatched

_MAX_PARAMETER_SETS = 8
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
        self._moments: dict[tuple[int, ...], _Moments] = {}
        self._warned = False

    def __call__(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
        optimizers = [self._adam_of(param) for param in params]
        if params and all(optimizers) and not any(grad is None for grad in grads):
            rates, tensors = array("d"), []
            for optimizer, param in zip(optimizers, params, strict=True):
                assert optimizer is not None
                state = optimizer.state[param]
                rates.extend(_advance(optimizer, state))
                tensors += (param, state["exp_avg"], state["exp_avg_sq"])
            key = tuple(map(id, tensors))
            if key not in self._moments:
                if len(self._moments) == _MAX_PARAMETER_SETS:
                    self._moments.clear()
                self._moments[key] = _Moments(tensors)
            self.captured(self._moments[key], torch.frombuffer(rates, dtype=torch.float64), *grads)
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


class _Moments(Unwatched):
    """Each parameter, followed by its two moments. As one object, they are checked at once."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


@torch.no_grad()
def _adam(moments: _Moments, rates: Tensor, *grads: Tensor) -> tuple[()]:
    for index, (grad, row) in enumerate(zip(grads, rates.view(len(grads), -1), strict=True)):
        param, mean, square = moments.tensors[3 * index : 3 * index + 3]
        clip, decay, shrink, rate1, rate2, eps, step_size = row.to(param)
        grad = grad.clamp(-clip, clip) + decay * param
        mean.lerp_(grad, rate1)
        square.lerp_(grad * grad, rate2)
        param.mul_(shrink).sub_(step_size * mean / (square.sqrt() + eps))
    return ()
