"""A stochastic normalizing flow: a base distribution and a chain of layers."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent

from pyro_snf.annealing import Bridge, LogDensity
from pyro_snf.core import Chain, Context, Layer, combine


class Path(NamedTuple):
    """One pass through a flow, for a batch of particles."""

    #: Where the pass ended: a data point after ``push``, a latent after ``pull``.
    value: Tensor
    #: After ``push``, ``target(value) - log_density`` is the log importance weight. After
    #: ``pull(x)``, its exponential is an unbiased estimate of the flow's density at ``x``.
    log_density: Tensor
    #: The start, then the value after each layer, in the order visited.
    states: tuple[Tensor, ...]
    #: The log-probability of all accept/reject decisions; the number 0 if there were none.
    log_choice: Tensor | float


class SNF(nn.Module):
    """The pair of Markov chains that ``layers`` make from ``base``.

    :param base: a distribution over vectors. A batch of scalars, such as
        ``Normal(torch.zeros(2), 1)``, is read as one vector.
    :param layers: in order from latent to data.
    :param target: maps points of shape ``(..., dim)`` to their unnormalised log densities.
        MCMC layers and :func:`reverse_kl` need it.
    """

    def __init__(
        self, base: Distribution, layers: Iterable[Layer], target: LogDensity | None = None
    ) -> None:
        super().__init__()
        if not isinstance(base, Distribution):
            raise TypeError(f"base must be a distribution, not a {type(base).__name__}.")
        if not base.event_shape and len(base.batch_shape) == 1:
            base = Independent(base, 1)
        if len(base.event_shape) != 1 or base.batch_shape:
            raise ValueError(
                "base must be one distribution over vectors, such as Normal(torch.zeros(dim), 1), "
                f"but has batch shape {tuple(base.batch_shape)} and event shape "
                f"{tuple(base.event_shape)}."
            )
        self.base = base
        self.layers = Chain(layers)
        self.target = target

    def push(self, n: int | Sequence[int], condition: Tensor | None = None) -> Path:
        """Draw ``n`` paths (or a batch of that shape) from latent to data."""
        shape = torch.Size(n if isinstance(n, Sequence) else [n])
        z = self.base.rsample(shape) if self.base.has_rsample else self.base.sample(shape)
        steps = list(self.layers.walk(z, self._context(condition)))
        x, log_ratio, log_choice = combine(z, steps)
        log_base = self.base.log_prob(z)
        if not self.base.has_rsample:
            # Such a draw is a choice too: its gradient is a score term.
            log_choice = log_choice + log_base
        return Path(x, log_base - log_ratio, (z, *(step.value for step in steps)), log_choice)

    def pull(self, x: Tensor, condition: Tensor | None = None) -> Path:
        """Draw one path from each row of ``x`` back to the latent."""
        steps = list(self.layers.walk(x, self._context(condition), backwards=True))
        z, log_ratio, log_choice = combine(x, steps)
        if z.shape[-1:] != self.base.event_shape:
            raise ValueError(
                f"The layers take data of shape {tuple(x.shape)} to shape {tuple(z.shape)}, but "
                f"the base has dimension {self.base.event_shape[0]}."
            )
        log_density = self.base.log_prob(z) + log_ratio
        return Path(z, log_density, (x, *(step.value for step in steps)), log_choice)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A distribution is no module, so .to() and .double() would leave the base behind.
        self.base = _converted(self.base, fn)
        return super()._apply(fn, recurse)

    def _context(self, condition: Tensor | None) -> Context:
        return Context(Bridge(self.target, self.base.log_prob), condition)


def _converted(value: Any, fn: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, Distribution):
        return fn(value) if isinstance(value, Tensor) else value
    converted = copy.copy(value)
    for name, part in vars(value).items():
        setattr(converted, name, _converted(part, fn))
    return converted
