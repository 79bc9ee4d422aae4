"""The Kullback-Leibler divergence between a flow's two chains, in either direction."""

import torch
from torch import Tensor

from pyro_snf.annealing import check_log_density
from pyro_snf.flow import SNF


def forward_kl(flow: SNF, data: Tensor, condition: Tensor | None = None) -> Tensor:
    """The paper's L_SNF less the entropy of the data, as a mean over the rows of ``data``.

    It bounds the negative log-likelihood from above, and equals it for a deterministic flow.
    """
    path = flow.pull(data, condition)
    return _mean_cost(-path.log_density, path.log_choice)


def reverse_kl(flow: SNF, num_particles: int) -> Tensor:
    """Minus the path ELBO of the flow's target, as a mean over ``num_particles`` paths."""
    if flow.target is None:
        raise ValueError("reverse_kl needs a target: build the flow with SNF(..., target=...).")
    path = flow.push(num_particles)
    log_target = flow.target(path.value)
    check_log_density(log_target, path.value, "target")
    return _mean_cost(path.log_density - log_target, path.log_choice)


def _mean_cost(cost: Tensor, log_choice: Tensor | float) -> Tensor:
    """The mean cost, with the score term that makes its gradient unbiased across accept/reject."""
    count = cost.numel()
    if count == 0:
        raise ValueError("The loss needs at least one row or particle.")
    if not isinstance(log_choice, Tensor):
        return cost.mean()
    advantage = cost.detach()
    if count > 1:
        # Each path's baseline is the mean of the others, which its own choices do not affect.
        advantage = (advantage - advantage.mean()) * (count / (count - 1))
    advantage = torch.where(advantage.isfinite(), advantage, 0.0)
    return (cost + advantage * (log_choice - log_choice.detach())).mean()
