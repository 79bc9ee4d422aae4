"""The guide's set-up: anneal from a wide start to find the posterior's modes and scales."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.annealing import LOG_ZERO, Bridge, Point
from pyro_snf.guides import survey
from pyro_snf.guides.centring import Centring, recentre
from pyro_snf.guides.density import Density
from pyro_snf.smc.clustering import MAX_DENSE_DIM
from pyro_snf.smc.diagnostics import Reference
from pyro_snf.smc.mixture import HeavyTailed, Mixture
from pyro_snf.smc.moves import Mover
from pyro_snf.smc.tempering import anneal, log_mean_exp

_MAX_ROUNDS = 60
#: Rounds in a row in which the particles' spread must not change.
_QUIET_ROUNDS = 3
_MAX_RECENTRINGS = 4
#: A coordinate that spreads this many times further than it started has no posterior.
_RUNAWAY = 1e12


class Findings(NamedTuple):
    mixture: Mixture
    centring: Centring
    #: A rough estimate, good enough for a baseline.
    log_evidence: Tensor


@torch.no_grad()
def explore(density: Density, tick: Callable[[], object]) -> Findings:
    """Find frames for the posterior, and leave ``density`` in the coordinates that they use."""
    flat = density.flat
    particles = 128 if not density.batched else 1024 if 128 < flat.dim <= MAX_DENSE_DIM else 512
    start, x = _start(density, particles)
    mover = Mover(start)
    point, _ = anneal(Bridge(density, start), x, mover, tick=tick)
    survey.validate(flat, point.x[0])

    # Tempering cannot travel further than the start reaches, nor enter the neck of a funnel.
    bridge, counts = Bridge(density), torch.ones(particles, device=flat.device)
    centring = Centring(torch.full_like(x[0], math.inf), torch.zeros_like(x[0]))
    recentrings = quiet = 0
    for _ in range(_MAX_ROUNDS):
        if quiet < 2 and recentrings < _MAX_RECENTRINGS and (change := _recentre(density, point.x)):
            centring, x = change
            flat.use(centring)
            point, quiet, recentrings = bridge.at(x, 1.0, score=True), 0, recentrings + 1
        if quiet == 0:
            reference = Reference(point.x, particles / 4)
        mover.refit(point, 1.0, counts, extrapolate=quiet == 0)
        point = mover.move(bridge, 1.0, point, max_leapfrogs=16)
        _refuse_runaway(density, point, start)
        tick()
        quiet = 0 if reference.drifted(point.x) is not None else quiet + 1
        if quiet == _QUIET_ROUNDS:
            break
    mover.refit(point, 1.0, counts, extrapolate=False)

    proposer = HeavyTailed(mover.mixture)
    x = proposer.sample(particles)
    return Findings(
        mover.mixture, centring, log_mean_exp(density(x) - proposer(x)).nan_to_num(0, 0, 0)
    )


def _start(density: Density, particles: int) -> tuple[Mixture, Tensor]:
    """The widest start at which the density is mostly finite, and draws from it."""
    wide = survey.wide_start(density.flat)
    best, most = wide, 0.0
    for factor in (1, 0.1, 0.01, 1e-4, 1e-6, 10, 1000):
        # Shrink wide scales towards the unit scale, or else widen all.
        scale = torch.maximum(wide.scale * factor, wide.scale.clamp(max=max(factor, 0.1)))
        loc = torch.where(wide.loc.abs() < wide.scale, wide.loc * min(factor, 1), wide.loc)
        start = wide._replace(loc=loc, scale=scale)
        x = start.sample(particles)
        finite = density(x) > LOG_ZERO
        share = finite.double().mean().item()
        if share > 2 * most:
            best, draws, most, usable = start, x, share, x[finite][:8]
        if most > 0.2:
            break
    if most == 0:
        raise survey.explain_failure(density.flat, wide.loc[0])
    if not density.raw_value_and_score(usable)[1].isfinite().all(-1).any():
        raise survey.explain_failure(density.flat, usable[0])
    return best, draws


def _recentre(density: Density, u: Tensor) -> tuple[Centring, Tensor] | None:
    flat = density.flat
    spans = [latent.span for latent in flat.latents.values() if latent.hierarchical]
    if not spans:
        return None

    def hierarchy(row: Tensor) -> tuple[Tensor, ...]:
        found = flat.run(row, latents_only=True).hierarchy
        terms = [torch.broadcast_tensors(*found[name]) for name in flat.latents if name in found]
        return tuple(torch.cat([x.reshape(-1) for x in xs]) for xs in zip(*terms, strict=True))

    columns = torch.cat([torch.arange(span.start, span.stop, device=u.device) for span in spans])
    value, loc, scale, log_stretch = density.map(hierarchy, u)
    return recentre(u, value, loc, scale, log_stretch, columns)


def _refuse_runaway(density: Density, point: Point, start: Mixture) -> None:
    reach = (point.x - start.loc).abs().median(0).values / start.scale[0].clamp(min=1.0)
    if reach.max() > _RUNAWAY:
        raise ValueError(
            f"The posterior seems improper: the site {density.flat.site_of(int(reach.argmax()))!r} "
            "spreads without bound. Give it a proper prior."
        )
