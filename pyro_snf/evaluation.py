"""Using a trained module: no gradients, no side effects, and bounded memory."""

import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

#: Numbers in one batch of vectors: enough to keep the processor busy, and few enough to fit.
_CHUNK = 1 << 20
#: Rows are taken few enough at a time for this many particles each.
_PARTICLES = 64


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _capacity(dim: int) -> int:
    return max(1, _CHUNK // max(dim, 256))


def chunks(
    x: Tensor, condition: Tensor | None, dim: int, particles: int = _PARTICLES
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Rows with their conditions, for work on vectors of about the size ``dim``."""
    if operator.index(particles) < 1:
        raise ValueError(f"num_particles must be 1 or more, not {particles}.")
    size = max(1, _capacity(dim) // min(particles, _PARTICLES))
    for start in range(0, len(x), size):
        rows = slice(start, start + size)
        yield x[rows], None if condition is None else condition[rows]


def log_mean_weight(
    log_weights: Callable[[torch.Size], Tensor], x: Tensor, dim: int, particles: int
) -> Tensor:
    """For each row of ``x``, from a function that draws log weights of a given shape."""
    most = max(1, _capacity(dim) // len(x))
    total = x.new_full((len(x),), -math.inf)
    for done in range(0, particles, most):
        shape = torch.Size([min(most, particles - done), len(x)])
        total = total.logaddexp(log_weights(shape).logsumexp(0))
    return total - math.log(particles)
