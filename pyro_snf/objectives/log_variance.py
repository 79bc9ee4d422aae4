"""The log-variance loss (Richter et al., 2020)."""

import torch
from torch import Tensor

from pyro_snf.annealing import check_log_density
from pyro_snf.flow import SNF


def log_variance(flow: SNF, num_particles: int, condition: Tensor | None = None) -> Tensor:
    """Half the variance of the log weights, which near the optimum is about the ELBO's gap.

    The states that the base and each transition distribution draw are held fixed, so no gradient
    passes along the path. A step that has no such distribution is held by its noise.
    """
    chains = flow.chains(condition)
    if chains.target is None or num_particles < 2:
        raise ValueError("log_variance needs a flow with a target, and num_particles >= 2.")
    shape = torch.Size([num_particles, *chains.batch_shape])
    x = chains.base.expand(shape).sample()
    log_weights = -chains.base.log_prob(x)
    for push, pull in chains.layers.stages(chains.context()):
        if push.kernel is None or pull.kernel is None:
            x, log_ratio, _ = push.draw(x)
        else:
            start, kernel = x, push.kernel(x)
            x = kernel.sample()
            log_ratio = pull.kernel(x).log_prob(start) - kernel.log_prob(x)
        log_weights = log_weights + log_ratio
    log_target = chains.target(x)
    check_log_density(log_target, x, "target")
    return (log_weights + log_target).var(0).mean() / 2
