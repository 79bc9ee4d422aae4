"""What is read off a single sample site."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import MaskedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Independent,
    Transform,
    TransformedDistribution,
    biject_to,
    constraints,
)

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
_PERIODIC = (torch.distributions.VonMises, dist.SineBivariateVonMises, dist.SineSkewed)


def is_latent(msg: Message) -> bool:
    return not msg["is_observed"] and msg["value"] is None and not site_is_subsample(msg)


def is_enumerable(msg: Message) -> bool:
    return getattr(msg["fn"], "has_enumerate_support", False)


def is_deterministic(msg: Message) -> bool:
    """Whether the site only names a value: ``pyro.deterministic``, or a reparameterised site."""
    masked = isinstance(msg["fn"], MaskedDistribution) and msg["fn"]._mask is False
    return msg["is_observed"] and masked and isinstance(core(msg["fn"]), dist.Delta)


def is_data(msg: Message) -> bool:
    return (
        msg["is_observed"]
        and not is_deterministic(msg)
        and not isinstance(core(msg["fn"]), dist.Unit)
    )


def has_prior(msg: Message) -> bool:
    """Whether the site's distribution says anything about where its value lies."""
    return mask_of(msg) is not False and not isinstance(core(msg["fn"]), dist.ImproperUniform)


def to_support(msg: Message) -> Transform:
    """The bijection from free coordinates to a latent site's support, which may vary by run."""
    name, fn = msg["name"], msg["fn"]
    if isinstance(core(fn), dist.Delta):
        raise NotImplementedError(
            f"The latent site {name!r} is a Delta, which has no density. Use pyro.deterministic."
        )
    try:
        support, onward = _true_support(fn)
        if not support.is_discrete:
            return ComposeTransform([biject_to(_unmixed(support)), *onward])
    except (AttributeError, NotImplementedError) as error:
        raise NotImplementedError(
            f"No bijection is known from the reals to the support of the latent site {name!r}, a "
            f"{type(core(fn)).__name__}. Sample a variable with a plainer support and transform "
            "it, or use poutine.reparam."
        ) from error
    raise NotImplementedError(
        f"The latent site {name!r} is discrete, and its values cannot be listed. Give it a finite "
        "support (a Categorical), put vectors of them in a plate and not in to_event, or sum it "
        "out by a logsumexp in pyro.factor."
    )


def location_scale(msg: Message) -> tuple[Tensor, Tensor] | None:
    """The prior's location and scale in free coordinates, if it is of such a family."""
    fn = core(msg["fn"])
    return (fn.loc, fn.scale) if isinstance(fn, _LOCATION_SCALE) else None


def log_prob(msg: Message) -> Tensor:
    fn, value = msg["fn"], msg["value"]
    result = fn.log_prob(value, *msg["args"], **msg["kwargs"])
    return scale_and_mask(result, msg["scale"], msg["mask"])


def log_in_support(msg: Message) -> Tensor | float:
    inside = in_support(msg)
    return 0.0 if inside is None else torch.where(inside.all(), 0.0, -math.inf)


def in_support(msg: Message) -> Tensor | None:
    """Which of the site's data lie in its support, if a latent can move that.

    An unvalidated ``log_prob`` gives an arbitrary number outside.
    """
    mask = mask_of(msg)
    if mask is False or not is_data(msg):
        return None
    try:
        support, onward = _true_support(msg["fn"])
    except (AttributeError, NotImplementedError):
        return None
    if not onward and not _has_tensor_bound(support):
        return None
    inside = support.check(ComposeTransform(onward).inv(msg["value"]))
    if (within_event := min(msg["fn"].event_dim - support.event_dim, inside.dim())) > 0:
        inside = inside.flatten(-within_event).all(-1)
    return inside | ~mask if isinstance(mask, Tensor) else inside


def _true_support(fn: Any) -> tuple[constraints.Constraint, list[Transform]]:
    """A constraint, and the transforms that take it to the values that ``fn`` can have."""
    inner = core(fn)
    if isinstance(inner, _PERIODIC):  # these claim the whole line, and repeat on it
        return constraints.interval(-math.pi, math.pi), []
    # Unless a subclass knows better, a transformed one claims all that its last transform can give.
    if getattr(type(inner), "support", None) is TransformedDistribution.support and all(
        t.bijective for t in inner.transforms
    ):
        support, onward = _true_support(inner.base_dist)
        if onward or not _is_real(support):
            return support, [*onward, *inner.transforms]
    return fn.support, []


def _is_real(support: Any) -> bool:
    return innermost(support) is constraints.real


def is_unbounded(fn: Any) -> bool:
    """Whether a distribution's free coordinates are on the scale of its values."""
    return _is_real(_true_support(fn)[0])


def support_may_move(fn: Any) -> bool:
    """Whether a distribution's parameters may set the edges of its support."""
    try:
        support, onward = _true_support(fn)
    except (AttributeError, NotImplementedError):
        return True
    return support is None or bool(onward) or _has_tensor_bound(support)


def is_transformed(fn: Any) -> bool:
    return isinstance(core(fn), TransformedDistribution)


def _has_tensor_bound(support: Any) -> bool:
    bounds = getattr(innermost(support), "__dict__", {})
    return any(isinstance(bound, Tensor) for bound in bounds.values())


def innermost(support: Any) -> Any:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def mask_of(msg: Message) -> Tensor | bool | None:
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


def core(fn: Any) -> Any:
    while isinstance(fn, Independent | MaskedDistribution):
        fn = fn.base_dist
    return fn


def _unmixed(support: constraints.Constraint) -> constraints.Constraint:
    if isinstance(support, constraints.independent):
        inner = _unmixed(support.base_constraint)
        return constraints.independent(inner, support.reinterpreted_batch_ndims)
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        if _has_tensor_bound(support):
            raise NotImplementedError("the components differ in support")
        return _unmixed(support.base_constraint)
    return support
