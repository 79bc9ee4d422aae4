"""The signal-to-noise ratio of a loss's gradient (Rainforth et al., 2018)."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from pyro.optim import SGD
from torch import Tensor

from pyro_snf.compile.svi import CompiledSVI


def gradient_snr(
    loss: Any,
    model: Callable[..., Any],
    guide: Callable[..., Any],
    *args: Any,
    repeats: int = 1000,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """For each parameter, abs(mean) / sd of each coordinate of its gradient. None is trained.

    A ratio under about ``repeats ** -0.5`` cannot be told from 0.

    :param loss: any loss that ``SVI`` takes.
    :param args: the arguments of the model and the guide, as are ``kwargs``.
    """
    if operator.index(repeats) < 2:
        raise ValueError(f"A standard deviation needs repeats >= 2, not {repeats}.")
    svi = CompiledSVI(model, guide, SGD({"lr": 0.0}), loss, expected_steps=repeats)
    # Sums about the first gradient keep their precision where the noise is small.
    moments: dict[str, tuple[Tensor, Tensor, Tensor]] = {}
    counts: dict[str, int] = {}
    for _ in range(repeats):
        for name, gradient in svi.gradients(*args, **kwargs).items():
            if name not in moments:
                first = gradient.double()
                moments[name] = first, torch.zeros_like(first), torch.zeros_like(first)
            first, total, squares = moments[name]
            deviation = gradient - first
            total.add_(deviation)
            squares.addcmul_(deviation, deviation)
            counts[name] = counts.get(name, 0) + 1
    ratios = {}
    for name, (first, total, squares) in moments.items():
        unused = repeats - counts[name]  # in those steps the gradient was 0
        shift = (total - unused * first) / repeats
        variance = (squares + unused * first**2 - repeats * shift**2).clamp(min=0) / (repeats - 1)
        mean = (first + shift).abs()
        ratios[name] = torch.where(mean == 0, 0.0, mean / variance.sqrt())
    return ratios
