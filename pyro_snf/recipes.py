"""Good flows in one line. Each is a plain function of the layers, to be read and adapted."""

from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch

from pyro_snf.annealing import Schedule
from pyro_snf.core import Chain, Layer, Reversed
from pyro_snf.flow import SNF, Target
from pyro_snf.layers.autoregressive import Autoregressive
from pyro_snf.layers.coupling import Coupling
from pyro_snf.layers.diffusion import Diffusion
from pyro_snf.layers.elementwise import Kind
from pyro_snf.layers.fields import DriftNet, Field, LinearDrift, ScoreNet
from pyro_snf.layers.linear import ActNorm, LULinear, Permute
from pyro_snf.layers.residual import Residual
from pyro_snf.layers.unadjusted import Underdamped


def coupling_block(dim: int, context_dim: int = 0, kind: Kind = "affine", **options: Any) -> Chain:
    """Two couplings that between them map every coordinate. It starts as the identity."""
    first, second = (Coupling(dim, context_dim, kind, **options) for _ in range(2))
    return Chain([first, Permute(dim), second, Permute(dim)])


def glow_step(dim: int, context_dim: int = 0, kind: Kind = "affine", **options: Any) -> Chain:
    """From the data side: scaling set by the data, a linear map, and a coupling."""
    coupling = Coupling(dim, context_dim, kind, **options)
    return Chain([coupling, Permute(dim), LULinear(dim), ActNorm(dim)])


def coupling_flow(
    dim: int,
    context_dim: int = 0,
    *,
    blocks: int = 3,
    kind: Kind = "spline",
    target: Target | None = None,
    **options: Any,
) -> SNF:
    """Coupling blocks, with a linear map after each. ``options`` go to :class:`Coupling`."""
    return _stack(
        dim,
        blocks,
        lambda: [coupling_block(dim, context_dim, kind, **options), LULinear(dim)],
        target,
    )


def glow_flow(
    dim: int,
    context_dim: int = 0,
    *,
    blocks: int = 6,
    kind: Kind = "affine",
    target: Target | None = None,
    **options: Any,
) -> SNF:
    """Glow steps. ``options`` go to :class:`Coupling`."""
    return _stack(dim, blocks, lambda: [glow_step(dim, context_dim, kind, **options)], target)


def autoregressive_flow(
    dim: int,
    context_dim: int = 0,
    *,
    blocks: int = 3,
    kind: Kind = "spline",
    target: Target | None = None,
    **options: Any,
) -> SNF:
    """:class:`Autoregressive` layers in alternating order; fast to push if there is a target."""
    options.setdefault("fast", "pull" if target is None else "push")
    return _stack(
        dim,
        blocks,
        lambda: [Autoregressive(dim, context_dim, kind, **options), Permute(dim)],
        target,
    )


def residual_flow(
    dim: int, context_dim: int = 0, *, blocks: int = 8, target: Target | None = None, **options: Any
) -> SNF:
    """:class:`Residual` blocks with scaling between them; fast to push if there is a target."""
    options.setdefault("fast", "pull" if target is None else "push")
    return _stack(
        dim, blocks, lambda: [ActNorm(dim), Residual(dim, context_dim, **options)], target
    )


def annealed_flow(
    dim: int,
    target: Target,
    context_dim: int = 0,
    *,
    blocks: int = 3,
    kind: Kind = "spline",
    move: Callable[..., Layer] = Underdamped,
    step_size: float = 0.1,
    steps: int = 4,
    **options: Any,
) -> SNF:
    """Coupling blocks, each followed by ``steps`` MCMC moves that anneal towards ``target``.

    :param move: an MCMC layer's class. Each layer learns its step sizes and its part of the
        schedule.
    """
    layers: list[Layer] = []
    for index in _each(blocks):
        schedule = Schedule(steps, index / blocks, (index + 1) / blocks)
        layers.append(coupling_block(dim, context_dim, kind, **options))
        layers.append(move(torch.full((dim,), step_size), steps, schedule))
    return SNF(standard_normal(dim), layers, target)


def diffusion_flow(
    dim: int, context_dim: int = 0, *, steps: int = 50, hidden: Sequence[int] = (128, 128, 128)
) -> SNF:
    """Zhang and Chen's diffusion normalizing flow: drift and score are learnt, by L_SNF."""
    return _noising(DriftNet(dim, context_dim, hidden=(32, 32)), dim, context_dim, steps, hidden)


def score_sde(
    dim: int, context_dim: int = 0, *, steps: int = 200, hidden: Sequence[int] = (128, 128, 128)
) -> SNF:
    """Song et al.'s variance-preserving SDE: fixed noising, and a score for ``score_matching``."""
    return _noising(LinearDrift(), dim, context_dim, steps, hidden)


def _noising(drift: Field, dim: int, context_dim: int, steps: int, hidden: Sequence[int]) -> SNF:
    # The noise is constant and the steps grow, so both kernels of a step have one variance.
    score = ScoreNet(dim, context_dim, hidden=hidden, octaves=min(6, 16 // max(dim, 1)))
    layer = Diffusion(drift, score, 2**0.5, steps, duration=3.0, power=3.0)
    return SNF(standard_normal(dim), [Reversed(layer), ActNorm(dim)])


def standard_normal(dim: int) -> dist.Distribution:
    return dist.Normal(torch.zeros(dim), 1.0).to_event(1)


def _stack(
    dim: int, blocks: int, block: Callable[[], Sequence[Layer]], target: Target | None
) -> SNF:
    """The last layer standardises the data, so that their units do not matter."""
    layers = [layer for _ in _each(blocks) for layer in block()]
    return SNF(standard_normal(dim), [*layers, ActNorm(dim)], target)


def _each(blocks: int) -> range:
    if blocks < 1:
        raise ValueError(f"A flow needs blocks >= 1, not {blocks}.")
    return range(blocks)
