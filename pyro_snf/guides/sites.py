"""What is read off a single sample site."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Independent, Transform, biject_to, constraints

Message = dict[str, Any]

_LOCATION_SCALE = (
    torch.distributions.Cauchy,
    torch.distributions.Gumbel,
    torch.distributions.Laplace,
    torch.distributions.LogNormal,
    torch.distributions.Normal,
    torch.distributions.StudentT,
    dist.Logistic,
)


def is_latent(msg: Message) -> bool:
    return not msg["is_observed"] and msg["value"] is None and not site_is_subsample(msg)


def is_deterministic(msg: Message) -> bool:
    """Whether the site only names a value: ``pyro.deterministic``, or a reparameterised site."""
    masked = isinstance(msg["fn"], MaskedDistribution) and msg["fn"]._mask is False
    return msg["is_observed"] and masked and isinstance(_core(msg["fn"]), dist.Delta)


def is_data(msg: Message) -> bool:
    return (
        msg["is_observed"]
        and not is_deterministic(msg)
        and not isinstance(_core(msg["fn"]), dist.Unit)
    )


def has_prior(msg: Message) -> bool:
    """Whether the site's distribution says anything about where its value lies."""
    return _mask(msg) is not False and not isinstance(_core(msg["fn"]), dist.ImproperUniform)


def to_support(msg: Message) -> Transform:
    """The bijection from free coordinates to a latent site's support, which may vary by run."""
    name, fn = msg["name"], msg["fn"]
    if isinstance(_core(fn), dist.Delta):
        raise NotImplementedError(
            f"The latent site {name!r} is a Delta, which has no density. Use pyro.deterministic."
        )
    try:
        support = _unmixed(fn.support)
        if not support.is_discrete:
            return biject_to(support)
    except (AttributeError, NotImplementedError) as error:
        raise NotImplementedError(
            f"No bijection is known from the reals to the support of the latent site {name!r}, a "
            f"{type(_core(fn)).__name__}. Sample a variable with a plainer support and transform "
            "it, or use poutine.reparam."
        ) from error
    raise NotImplementedError(
        f"The latent site {name!r} is discrete, and AutoSNF moves only continuous sites. Sum it "
        "out (with MixtureSameFamily, or a logsumexp in pyro.factor), or observe it."
    )


def location_scale(msg: Message) -> tuple[Tensor, Tensor] | None:
    """The prior's location and scale in free coordinates, if it is of such a family."""
    fn = _core(msg["fn"])
    return (fn.loc, fn.scale) if isinstance(fn, _LOCATION_SCALE) else None


def log_prob(msg: Message) -> Tensor:
    fn, value = msg["fn"], msg["value"]
    result = fn.log_prob(value, *msg["args"], **msg["kwargs"])
    return scale_and_mask(result, msg["scale"], msg["mask"])


def has_moving_support(msg: Message) -> bool:
    """Whether a bound of the site's support is a tensor, which a latent may then set."""
    try:
        support = msg["fn"].support
    except (AttributeError, NotImplementedError):
        return False
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support is not None and any(isinstance(x, Tensor) for x in vars(support).values())


def log_in_support(msg: Message) -> Tensor | float:
    """-inf if data lie outside the support, where an unvalidated log_prob is arbitrary; else 0."""
    mask = _mask(msg)
    if mask is False:
        return 0.0
    inside = msg["fn"].support.check(msg["value"])
    if isinstance(mask, Tensor):
        inside = inside | ~mask
    return torch.where(inside.all(), 0.0, -math.inf)


def _mask(msg: Message) -> Tensor | bool | None:
    """The site's mask; False as well where a distribution's own mask lies within an event."""
    mask, fn, outermost = msg["mask"], msg["fn"], True
    while isinstance(fn, Independent | MaskedDistribution):
        if isinstance(fn, MaskedDistribution) and fn._mask is not True:
            if fn._mask is False or mask is False or not outermost:
                return False
            mask = fn._mask if mask is None or mask is True else mask & fn._mask
        outermost &= not isinstance(fn, Independent)
        fn = fn.base_dist
    return mask


def _core(fn: Any) -> Any:
    while isinstance(fn, Independent | MaskedDistribution):
        fn = fn.base_dist
    return fn


def _unmixed(support: constraints.Constraint) -> constraints.Constraint:
    if isinstance(support, constraints.independent):
        inner = _unmixed(support.base_constraint)
        return constraints.independent(inner, support.reinterpreted_batch_ndims)
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        if any(isinstance(bound, Tensor) for bound in vars(support.base_constraint).values()):
            raise NotImplementedError("the components differ in support")
        return _unmixed(support.base_constraint)
    return support
