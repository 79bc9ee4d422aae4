"""What :func:`fit` returns."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from pyro_snf.guides.auto import AutoSNF
from pyro_snf.guides.density import Density
from pyro_snf.posterior import export
from pyro_snf.posterior.correction import POPULATIONS, Corrector, Draws
from pyro_snf.posterior.diagnostics import Diagnostics
from pyro_snf.seeding import seeded


class Result:
    """A fitted posterior.

    :ivar guide: the trained :class:`AutoSNF`. Its own draws are not corrected.
    :ivar losses: the loss at each training step.
    :ivar diagnostics: the verdict.
    """

    def __init__(
        self, corrector: Corrector, draws: Draws, diagnostics: Diagnostics, losses: list[float]
    ) -> None:
        self.guide: AutoSNF = corrector.guide
        self.diagnostics, self.losses = diagnostics, losses
        self._corrector = corrector
        self._draws, self._log_density = draws.point.x, draws.point.log_prob(1.0)
        self._fingerprint = fingerprint(self.guide.density, self._draws)

    @property
    def log_evidence(self) -> float:
        return self.diagnostics.log_evidence

    def sample(self, n: int, *, seed: int | None = None) -> dict[str, Tensor]:
        """``n`` new, corrected, equally weighted draws of each latent and deterministic site.

        Each has shape ``(n, *site_shape)``. Without a seed, torch's global generator is used.
        """
        if operator.index(n) < 1:
            raise ValueError(f"sample needs n >= 1, not {n}.")
        self._refuse_changed_model()
        # Resampling needs a crowd, and only two batch sizes are ever captured.
        full = len(self._draws)
        size = full // POPULATIONS if n <= full // POPULATIONS else full
        with seeded(seed):
            batches = [self._corrector.draw(size).point.x for _ in range(math.ceil(n / size))]
            u = torch.cat(batches)
            return export.parameters(self.guide.density, u[torch.randperm(len(u))[:n]])

    def to_arviz(self, *, seed: int | None = None) -> Any:
        """The draws behind the verdict for ArviZ, with the independent populations as chains."""
        self._refuse_changed_model()
        with seeded(seed):
            return export.to_arviz(self.guide.density, self._draws, self._log_density, POPULATIONS)

    def _refuse_changed_model(self) -> None:
        if not same_density(fingerprint(self.guide.density, self._draws), self._fingerprint):
            raise RuntimeError(
                "The model's density has changed since it was fitted: data, a global variable or "
                "a pyro.param that it reads is no longer the same. Restore it, or fit again. "
                "Data passed in model_args stay with the result."
            )

    def __repr__(self) -> str:
        return f"Posterior of {', '.join(self.guide.density.flat.latents)}\n{self.diagnostics}"


@torch.no_grad()
def fingerprint(density: Density, u: Tensor) -> Tensor:
    """The log density at a few points, straight from the model's code."""
    return density.map(density.flat.log_density, u[:2], loop=True)[0]


def same_density(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=8 * torch.finfo(one.dtype).eps, atol=0, equal_nan=True)
