"""The Kullback-Leibler divergence between a flow's two chains, in either direction."""

import torch
from torch import Tensor

from pyro_snf.annealing import check_log_density
from pyro_snf.distributions.scoring import with_score
from pyro_snf.flow import SNF


def forward_kl(flow: SNF, data: Tensor, condition: Tensor | None = None) -> Tensor:
    """The paper's L_SNF less the entropy of the data, as a mean over the rows of ``data``.

    It bounds the negative log-likelihood from above, and equals it for a deterministic flow.
    """
    path = flow.pull(data, condition)
    return _mean(with_score(-path.log_density, path.log_choice))


def reverse_kl(flow: SNF, num_particles: int, condition: Tensor | None = None) -> Tensor:
    """Minus the path ELBO of the flow's target: a mean over ``num_particles`` paths a condition."""
    chains = flow.chains(condition)
    if chains.target is None:
        raise ValueError("reverse_kl needs a target: build the flow with SNF(..., target=...).")
    path = chains.push(torch.Size([num_particles, *chains.batch_shape]))
    log_target = chains.target(path.value)
    check_log_density(log_target, path.value, "target")
    # Each condition has its own evidence, and so its own baseline.
    across = 0 if num_particles > 1 else None
    return _mean(with_score(path.log_density - log_target, path.log_choice, across))


def _mean(cost: Tensor) -> Tensor:
    if not cost.numel():
        raise ValueError("The loss needs at least one row or particle.")
    return cost.mean()
