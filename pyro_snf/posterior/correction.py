"""Correcting a guide's draws by weights, resampling and Metropolis-adjusted moves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_snf.annealing import Bridge, Point
from pyro_snf.guides.auto import AutoSNF
from pyro_snf.smc.diagnostics import Reference, memory, pareto_k
from pyro_snf.smc.mixture import HeavyTailed, Mixture, of_component
from pyro_snf.smc.moves import Mover
from pyro_snf.smc.tempering import anneal, effective_size, log_mean_exp, resample

POPULATIONS = 4
MAX_MEMORY = 0.1
_MAX_ROUNDS = 40
_MAX_OVERSAMPLING = 4


class Weights(NamedTuple):
    """What the guide's importance weights say about it."""

    elbo: float
    efficiency: float
    pareto_k: float

    @classmethod
    def of(cls, log_weights: Tensor) -> "Weights":
        efficiency = effective_size(log_weights).item() / len(log_weights)
        return cls(log_weights.mean().item(), efficiency, pareto_k(log_weights))

    @property
    def suffice(self) -> bool:
        return self.efficiency > 0.5 or (self.efficiency > 0.1 and self.pareto_k < 0.7)


class Draws(NamedTuple):
    """Equally weighted draws in equal blocks, one for each population, and how they came about."""

    point: Point
    log_evidence: float
    log_evidence_error: float
    rounds: int
    acceptance: float
    #: Each coordinate's correlation with its value before the moves.
    memory: Tensor
    #: A coordinate whose law the moves changed: the weights had not reached the posterior.
    drifted: int | None


@dataclass
class Corrector:
    """A way to turn the guide's draws into the posterior's."""

    guide: AutoSNF
    mover: Mover
    #: The guide's draws for each one kept.
    oversampling: int = 1
    #: 0 if the weights suffice. Otherwise temper from the guide's frames, with this many moves.
    tempering: int = 0

    @classmethod
    @torch.no_grad()
    def tuned(
        cls, guide: AutoSNF, n: int, tick: Callable[[], object]
    ) -> tuple["Corrector", Weights, Draws]:
        """The cheapest corrector that passes its checks, and its first ``n`` draws."""
        self = cls(guide, Mover(guide.frames()))
        x, log_weights = self._propose(n)
        weights = Weights.of(log_weights)
        if weights.efficiency > 0.05:
            self.oversampling = min(math.ceil(0.6 / weights.efficiency), _MAX_OVERSAMPLING)
            x, log_weights = self._more(x, log_weights)
            weights = Weights.of(log_weights)
        if weights.suffice:
            draws = self._from_weights(x, log_weights, n, tick)
            if draws.drifted is None:
                return self, weights, draws
        for self.tempering in (1, 4):
            draws = self._from_tempering(n, tick)
            if draws.drifted is None and draws.log_evidence_error < 0.05:
                break
        return self, weights, draws

    @torch.no_grad()
    def draw(self, n: int) -> Draws:
        """``n`` new draws. The tuning stays as it is, so one seed always gives the same."""
        fresh = replace(self, mover=replace(self.mover))
        if self.tempering:
            return fresh._from_tempering(n, lambda: None)
        return fresh._from_weights(*self._more(*self._propose(n)), n, lambda: None)

    def _propose(self, n: int) -> tuple[Tensor, Tensor]:
        x, log_density, _ = self.guide.propose((n,))
        log_weights = self.guide.density(x).double() - log_density.double()
        return x, log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)

    def _more(self, x: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
        batches = [(x, log_weights), *(self._propose(len(x)) for _ in range(self.oversampling - 1))]
        return torch.cat([x for x, _ in batches]), torch.cat([w for _, w in batches])

    def _from_weights(
        self, x: Tensor, log_weights: Tensor, n: int, tick: Callable[[], object]
    ) -> Draws:
        size = effective_size(log_weights).item()
        error = math.sqrt(max(1 / size - 1 / len(x), 0.0))
        rows = resample(log_weights.reshape(POPULATIONS, -1), n // POPULATIONS)
        point = Bridge(self.guide.density).at(x[rows], 1.0, score=True)
        return self._move(point, log_mean_exp(log_weights).item(), error, min(size, n), tick)

    def _from_tempering(self, n: int, tick: Callable[[], object]) -> Draws:
        start = HeavyTailed(self.guide.frames())
        point, log_masses = anneal(
            Bridge(self.guide.density, start),
            start.sample(n),
            self.mover,
            populations=POPULATIONS,
            keep=0.8,
            rounds=self.tempering,
            max_leapfrogs=16,
            tick=tick,
        )
        error = log_masses.std().item() / math.sqrt(POPULATIONS)
        return self._move(point, log_mean_exp(log_masses).item(), error, n / 4, tick)

    def _move(
        self,
        point: Point,
        log_evidence: float,
        error: float,
        size: float,
        tick: Callable[[], object],
    ) -> Draws:
        """Move until the particles have forgotten where resampling put them."""
        mover, bridge = self.mover, Bridge(self.guide.density)
        _, copies, counts = point.x.unique(dim=0, return_inverse=True, return_counts=True)
        distinct = torch.empty_like(counts).scatter_(
            0, copies, torch.arange(len(copies)).to(copies)
        )
        mover.refit(point.take(distinct), 1.0, counts, extrapolate=False)
        reference, before = Reference(point.x, size), _whiten(mover.mixture, point.x)
        for rounds in range(1, _MAX_ROUNDS + 1):
            point = mover.move(bridge, 1.0, point, max_leapfrogs=32)
            tick()
            remembered = memory(before, _whiten(mover.mixture, point.x))
            if rounds >= 2 and remembered.max() < memory_limit(len(before)):
                break
        drifted = reference.drifted(point.x)
        return Draws(point, log_evidence, error, rounds, mover.acceptance, remembered, drifted)


def memory_limit(n: int) -> float:
    return max(MAX_MEMORY, 5 / math.sqrt(n))


def _whiten(mixture: Mixture, x: Tensor) -> Tensor:
    """Each particle in its own mode's frame: moves need not mix what the weights get right."""
    return of_component(mixture.whiten(x), mixture.log_joint(x).argmax(-1))
