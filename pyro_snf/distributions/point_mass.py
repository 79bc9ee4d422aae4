"""Distributions that carry a finished path of a chain into a Pyro trace."""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.distributions.score_parts import ScoreParts
from pyro.distributions.util import sum_rightmost
from torch import Tensor

from pyro_snf.distributions.kernel import SCALAR

Draw = Callable[[torch.Size], tuple[Tensor, Tensor | float]]


class PointMass(TorchDistribution):
    """A fixed value with a given log density.

    It is no ``Delta``, because ``TraceMeanField_ELBO`` would take the closed-form KL divergence
    of one, which leaves that density out.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    has_rsample = True

    def __init__(self, value: Tensor, log_density: Tensor | float, event_dim: int) -> None:
        self.value, self.log_density = value, log_density
        split = value.dim() - event_dim
        super().__init__(value.shape[:split], value.shape[split:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "PointMass":
        if torch.Size(batch_shape) == self.batch_shape:
            return self
        value = self.value.expand(torch.Size(batch_shape) + self.event_shape)
        return PointMass(value, self.log_density, self.event_dim)

    def rsample(self, sample_shape: torch.Size = SCALAR) -> Tensor:
        if not sample_shape:
            return self.value
        return self.value.expand(torch.Size(sample_shape) + self.value.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self.value:
            return value.new_zeros(self.batch_shape) + self.log_density
        if self.value.requires_grad and not value.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "An SNF guide has a density only along the path that it drew, so it cannot learn "
                "from detached or given values, as ReweightedWakeSleep asks. Use Trace_ELBO."
            )
        differs = sum_rightmost(value != self.value, self.event_dim) > 0
        return torch.where(differs, -math.inf, value.new_zeros(()) + self.log_density)


class PathSite(TorchDistribution):
    """The auxiliary site at which a chain runs, once Pyro's plates have set its batch shape.

    Its value packs all that the real sites need. It has no density of its own, but its score
    function is the log-probability of the chain's accept/reject decisions.

    :param draw: maps a batch shape to that value and that log-probability.
    :param baseline: about the log weight of a path. It lowers the score term's variance.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, draw: Draw, size: int, baseline: Tensor, batch_shape: torch.Size = SCALAR
    ) -> None:
        self.draw, self.baseline = draw, baseline
        self.log_choice: Tensor | float = 0.0
        super().__init__(batch_shape, torch.Size([size]), validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> "PathSite":
        return PathSite(self.draw, self.event_shape[0], self.baseline, torch.Size(batch_shape))

    def rsample(self, sample_shape: torch.Size = SCALAR) -> Tensor:
        value, self.log_choice = self.draw(torch.Size(sample_shape) + self.batch_shape)
        # Losses that need a fully reparameterised guide look here, after the draw.
        self.has_rsample = not isinstance(self.log_choice, Tensor)
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        zero = value.new_zeros(value.shape[:-1])
        if not isinstance(self.log_choice, Tensor):
            return zero
        return zero + self.baseline * (self.log_choice - self.log_choice.detach())

    def score_parts(self, value: Tensor) -> ScoreParts:
        log_prob = self.log_prob(value)
        return ScoreParts(log_prob, self.log_choice, log_prob)
