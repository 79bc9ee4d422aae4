"""What every transition kernel has: a starting point, a target and a step size."""

import copy
from typing import ClassVar, Self

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.ops.provenance import extract_provenance, track_provenance
from torch import Tensor

from pyro_snf.annealing import Beta, Bridge, LogDensity, Point
from pyro_snf.core import Step

SCALAR = torch.Size()


class Kernel(TorchDistribution):
    """The distribution of the next state of a Markov chain that stands at ``x``.

    :param x: the current states, of shape ``(..., dim)``.
    :param target: an unnormalised log density, or a :class:`Bridge` from a base to one.
    :param step_size: a number, or a tensor that broadcasts with ``x``.
    :param beta: the place on the bridge to aim at.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, x: Tensor, target: LogDensity | Bridge, step_size: float | Tensor, beta: Beta = 1.0
    ) -> None:
        if x.dim() == 0:
            raise ValueError(f"{type(self).__name__} moves vectors: give x the shape (..., dim).")
        if not isinstance(step_size, Tensor):
            if not step_size > 0:
                raise ValueError(f"{type(self).__name__} needs step_size > 0, not {step_size}.")
            step_size = torch.full((), step_size, dtype=x.dtype, device=x.device)
        # TraceGraph_ELBO wraps tensors to follow them, and its wrapper loses the force's gradient.
        self.x, self.provenance = extract_provenance(x)
        self.step_size, self.beta = step_size, beta
        self.bridge = target if isinstance(target, Bridge) else Bridge(target)
        super().__init__(x.shape[:-1], x.shape[-1:], validate_args=False)

    def transition(self) -> Step:
        """Draw the next states, with the terms that the layer contract asks for."""
        raise NotImplementedError

    def rsample(self, sample_shape: torch.Size = SCALAR) -> Tensor:
        return track_provenance(self._draw(sample_shape).value, self.provenance)

    def _draw(self, sample_shape: torch.Size) -> Step:
        return self.expand(torch.Size(sample_shape) + self.batch_shape).transition()

    def log_prob(self, value: Tensor) -> Tensor:
        value, provenance = extract_provenance(value)
        return track_provenance(self._log_prob(value), self.provenance | provenance)

    def _log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def sample(self, sample_shape: torch.Size = SCALAR) -> Tensor:
        with torch.no_grad():
            # What a shared bridge remembered from here would have lost its gradient.
            detached = self._replace(bridge=Bridge(self.bridge.target, self.bridge.base))
            return detached.rsample(sample_shape)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> Self:
        batch_shape = torch.Size(batch_shape)
        if batch_shape == self.batch_shape:
            return self
        x = self.x.expand(batch_shape + self.event_shape)
        return self._replace(x=x, _batch_shape=batch_shape)

    def _replace(self, **attributes: object) -> Self:
        new = copy.copy(self)
        for name, value in attributes.items():
            setattr(new, name, value)
        return new

    def _at(self, x: Tensor, *, score: bool = True) -> Point:
        return self.bridge.at(x, self.beta, score=score)
