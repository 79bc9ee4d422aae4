"""The Euler-Maruyama step of a stochastic differential equation."""

import pyro.distributions as dist
import torch
from torch import Tensor


class EulerKernel(dist.Independent):
    """N(x + h drift, h noise^2), with h the step size: equation 41 of the paper.

    :param x: the current states, of shape ``(..., dim)``. The other arguments broadcast with it.
    :param drift: the drift's value at ``x``.
    """

    def __init__(
        self, x: Tensor, drift: Tensor, step_size: float | Tensor, noise: float | Tensor
    ) -> None:
        scale = torch.as_tensor(step_size**0.5 * noise, dtype=x.dtype, device=x.device)
        super().__init__(dist.Normal(x + step_size * drift, scale, False), 1, False)

    def expand(self, batch_shape: torch.Size, _instance: None = None) -> dist.Independent:
        return dist.Independent(self.base_dist, 1, False).expand(batch_shape)
