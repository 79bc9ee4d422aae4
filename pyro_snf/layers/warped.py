"""MCMC moves in the coordinates that a bijection straightens (Hoffman et al., 2019)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.annealing import Bridge, LogDensity, finite
from pyro_snf.core import NO_CONTEXT, Context, Layer, Stage, Step, combine


class Warped(Layer):
    """``moves`` and then ``bijection``, with the moves aimed at the target as seen through it.

    In a plain chain, moves after a bijection still anneal from the base, which undoes its work.
    """

    def __init__(self, moves: Layer, bijection: Layer) -> None:
        super().__init__()
        if not (isinstance(moves, Layer) and isinstance(bijection, Layer)):
            raise TypeError("Warped takes two layers. Put several in a Chain.")
        if bijection.random_push or bijection.random_pull:
            raise ValueError(f"Warped needs a bijection, not a {type(bijection).__name__}.")
        self.moves, self.bijection = moves, bijection
        self.random_push, self.random_pull = moves.random_push, moves.random_pull

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        first = self.moves.push(x, self._inner(context))
        return combine(x, [first, self.bijection.push(first.value, context)])

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        first = self.bijection.pull(y, context)
        return combine(y, [first, self.moves.pull(first.value, self._inner(context))])

    def stages(self, context: Context) -> Iterator[Stage]:
        yield from self.moves.stages(self._inner(context))
        yield from self.bijection.stages(context)

    def _inner(self, context: Context) -> Context:
        bridge = context.bridge
        if bridge is None or bridge.target is None:
            return context
        target = _PulledBack(bridge.target, self.bijection, context)
        return context._replace(bridge=Bridge(target, bridge.base))


class _PulledBack(NamedTuple):
    target: LogDensity
    bijection: Layer
    context: Context

    def value_and_score(self, z: Tensor) -> tuple[Tensor, Tensor]:
        (x, log_det), pullback = torch.func.vjp(self._map, z)[:2]
        point = Bridge(self.target).at(x, 1.0, score=True)
        (score,) = pullback((point.force(1.0), torch.ones_like(log_det)))
        return point.log_prob(1.0) + log_det, finite(score)

    def _map(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.bijection.push(z, self.context)[:2]

    def __call__(self, z: Tensor) -> Tensor:
        return self.value_and_score(z)[0]
