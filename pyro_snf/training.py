"""Training a guide by SVI until it stops improving."""

import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro.optim import ClippedAdam
from torch import Tensor

from pyro_snf.compile.batching import unvalidated
from pyro_snf.compile.svi import CompiledSVI
from pyro_snf.guides.auto import AutoSNF

_WINDOW = 25
_MAX_STEPS = 5000
#: One rate suits every model, because the guide's parameters are in whitened units.
_LEARNING_RATE = 0.02
_DECAY = 0.3
_PLATEAUS = 2
#: A smaller gain than this, in nats, is not worth another window.
_TOLERANCE = 0.02
#: Where steps are dear, the correction closes a small gap more cheaply than training does.
_NATS_PER_SECOND = 2.0


class Training(NamedTuple):
    losses: list[float]
    problems: list[str]


def train(
    guide: AutoSNF, loss: Any, steps: int | None, report: Callable[[float], object]
) -> Training:
    """Take ``steps`` steps or, given None, lower the rate at each plateau and stop at the second.

    The parameters of the best window are kept, so a run that diverges loses nothing.
    """
    model, args, kwargs = guide.density.flat.call
    optim = ClippedAdam({"lr": _LEARNING_RATE, "betas": (0.9, 0.99)})
    svi = CompiledSVI(model, guide, optim, loss, expected_steps=steps or 0)
    own = _model_params(guide)
    params = [*guide.parameters(), *own.values()]
    particles = getattr(loss, "num_particles", 1)

    losses: list[float] = []
    limit = _MAX_STEPS if steps is None else steps
    best, best_error, kept = math.inf, 0.0, _snapshot(params)
    rate, plateaus = _LEARNING_RATE, 0
    while len(losses) < limit:
        window = []
        for _ in range(min(_WINDOW, limit - len(losses))):
            window.append(_step(svi, args, kwargs))
            report(window[-1])
        losses += window
        mean, error = _mean_and_error(window)
        noise = math.hypot(error, best_error)
        sound = math.isfinite(mean) and all(param.isfinite().all() for param in params)
        improved = sound and mean < best - max(noise, _TOLERANCE)
        if sound and mean < best + 3 * best_error + _TOLERANCE:
            kept = _snapshot(params)
            best, best_error = min((best, best_error), (mean, error))
        elif not sound or mean > best + 10 * best_error + 1:
            _restore(params, kept, optim)
            rate *= _DECAY
        if steps is not None:
            factor = 0.02 + 0.49 * (1 + math.cos(math.pi * len(losses) / steps))
        else:
            plateaus += not improved
            factor = _DECAY**plateaus
            # Half the variance of a log weight is about what the ELBO has left to gain.
            left = error**2 * _WINDOW * particles / 2
            negligible = min(2 * _TOLERANCE + _NATS_PER_SECOND * svi.graph_seconds, 0.5)
            if plateaus == _PLATEAUS + bool(own) or (sound and not own and left < negligible):
                break
        for optimizer in optim.optim_objs.values():
            optimizer.param_groups[0]["lr"] = rate * factor
        optim.pt_optim_args["lr"] = rate * factor
    _restore(params, kept, optim)

    problems = []
    if own and (not math.isfinite(best) or (steps is None and len(losses) == limit)):
        problems.append(
            f"The model's parameters ({', '.join(own)}) did not converge. Start them nearer "
            "their optimum, or give them priors."
        )
    return Training(losses, problems)


def _step(svi: CompiledSVI, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    # A draw where the model has no density spoils its window, and must not end the fit.
    with unvalidated(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")
        try:
            return svi.step(*args, **kwargs)
        except torch.linalg.LinAlgError:
            return math.inf


def _model_params(guide: AutoSNF) -> dict[str, Tensor]:
    with torch.no_grad(), unvalidated():
        return guide.density.flat.run(guide.frames.loc[0]).params


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    if not all(map(math.isfinite, values)):
        return math.inf, 0.0
    return statistics.fmean(values), statistics.pstdev(values) / math.sqrt(len(values))


def _snapshot(params: list[Tensor]) -> list[Tensor]:
    return [param.detach().clone() for param in params]


@torch.no_grad()
def _restore(params: list[Tensor], values: list[Tensor], optim: Any) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(value)
    optim.optim_objs.clear()  # their moments may hold NaN
