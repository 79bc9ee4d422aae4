"""Fitting frames to particles and their scores, with one component for each mode."""

import math

import torch
from torch import Tensor

from pyro_snf.smc.mixture import Mixture
from pyro_snf.smc.product import Product

#: Above this dimension, frames are diagonal.
MAX_DENSE_DIM = 256
MAX_COMPONENTS = 64
_MAX_OWN_MODES = 4
#: The log weight of a frame that only fills a table.
_ABSENT = -1e30
#: Each further component must gain this many nats for each particle that it concerns.
_MIN_GAIN = 0.15
_MAX_GROWTH = 10.0
_MERGING_DRAWS = 4096
#: Frames touch if each claims this share of the other's draws. Gaussians 4.5 sd apart just do.
_MIN_OVERLAP = 0.02
#: The nats by which one Gaussian may fit worse than the frames that it replaces.
_MAX_MERGING_LOSS = 3.0


def fit_mixture(x: Tensor, score: Tensor, counts: Tensor, extrapolate: bool) -> Mixture:
    """Frames for distinct particles ``x``, each of which stands ``counts`` times.

    :param extrapolate: follow the scores beyond the particles. That finds a Gaussian exactly
        from wherever they are, but overshoots a density that ends in a wall.
    """
    product = _fit_product(x, score, counts)
    if product is None:
        return _fit_joint(x, score, counts, extrapolate, MAX_COMPONENTS)
    modes = (product.log_weights > _ABSENT).sum(0).double().prod()
    joint = _fit_joint(
        x, score, counts, extrapolate, 4 if modes > 16 * MAX_COMPONENTS else MAX_COMPONENTS
    )
    parameters = joint.scale.count_nonzero() + joint.loc.numel() - 2 * product.loc.numel()
    return product if (product(x) - joint(x)).sum() > -parameters / 2 else joint


def _fit_product(x: Tensor, score: Tensor, counts: Tensor) -> Product | None:
    """Frames for each coordinate, if several have modes of their own and none are correlated."""
    if len(x) < 64:
        return None
    wide = (x.std(0) * score.std(0) > 2).nonzero()[:, 0]
    if not 3 <= len(wide) <= MAX_DENSE_DIM:
        return None
    correlations = x[:, wide].T.corrcoef().fill_diagonal_(0).abs()
    if not correlations.amax(0).median() < 0.2 + 3 / math.sqrt(len(x)):
        return None
    floor = _finest_scale(x, x.dtype)
    loc, scale = (p.repeat(_MAX_OWN_MODES, 1) for p in _fit_gaussian(x, score, floor, False, False))
    log_weights = torch.full_like(loc, _ABSENT).index_fill(0, wide.new_zeros(1), 0.0)
    for column in wide.tolist():
        own = _fit_joint(x[:, [column]], score[:, [column]], counts, False, _MAX_OWN_MODES)
        for table, part in zip((log_weights, loc, scale), own, strict=True):
            table[: own.size, column] = part.flatten()
    sizes = (log_weights > _ABSENT).sum(0)
    if (sizes > 1).sum() < 3:
        return None
    return Product(*(table[: sizes.max()] for table in (log_weights, loc, scale)))


def _fit_joint(x: Tensor, score: Tensor, counts: Tensor, extrapolate: bool, most: int) -> Mixture:
    dtype, dense = x.dtype, x.shape[1] <= MAX_DENSE_DIM
    x, score = x.double(), score.double()
    floor = _finest_scale(x, dtype)

    def fit(clusters: list[Tensor], extrapolate: bool) -> Mixture:
        parts = [_fit_gaussian(x[c], score[c], floor, dense, extrapolate) for c in clusters]
        mass = torch.stack([counts[c].sum() for c in clusters]).double()
        locs, scales = zip(*parts, strict=True)
        return Mixture((mass / mass.sum()).log(), torch.stack(locs), torch.stack(scales))

    def split(rows: Tensor, budget: int) -> tuple[list[Tensor], float]:
        """The best clusters of these rows, and their penalised log-likelihood."""
        n = len(rows)
        whole = fit([rows], False)(x[rows]).sum().item() + n * math.log(n)
        left = _cut(x[rows], score[rows]) if budget > 1 else None
        if left is None:
            return [rows], whole
        share = min(max(round(budget * left.sum().item() / n), 1), budget - 1)
        first, fit_first = split(rows[left], share)
        second, fit_second = split(rows[~left], budget - len(first))
        dim = x.shape[1]
        parameters = dim * (dim + 3) / 2 if dense and n > 2 * dim else 2 * dim
        parted = fit_first + fit_second - parameters
        return (first + second, parted) if parted > whole + _MIN_GAIN * n else ([rows], whole)

    everything = torch.arange(len(x), device=x.device)
    clusters = split(everything, most)[0] if len(x) > 1 else [everything]
    if len(clusters) > 1:
        for _ in range(2):  # a cut can pass through a mode
            nearest = fit(clusters, False).log_joint(x).argmax(-1)
            regrouped = [everything[nearest == k] for k in range(len(clusters))]
            clusters = [c for c in regrouped if len(c) >= _smallest(x)] or clusters
    return Mixture(*(part.to(dtype) for part in fit(clusters, extrapolate)))


def merge_touching(mixture: Mixture) -> Mixture:
    """One frame for each mode that several share, where a single Gaussian is not far off."""
    if mixture.size == 1 or isinstance(mixture, Product):
        return mixture
    x = mixture.sample(_MERGING_DRAWS)
    log_joint = mixture.log_joint(x)
    shares = log_joint.softmax(-1)
    mass = shares.sum(0)
    linked = (shares.T @ shares > _MIN_OVERLAP * torch.minimum(mass, mass[:, None])).to(x.dtype)
    for _ in range(mixture.size.bit_length()):
        linked = (linked @ linked + linked).sign()
    parts = []
    for group in linked.fill_diagonal_(1).bool().unique(dim=0):
        own = Mixture(*(part[group] for part in mixture))
        merged = _moment_matched(own)
        excess = (log_joint[:, group].logsumexp(-1) - merged(x)) @ shares[:, group].sum(-1)
        parts.append(merged if excess < _MAX_MERGING_LOSS * mass[group].sum() else own)
    return Mixture(*map(torch.cat, zip(*parts, strict=True)))


def _moment_matched(mixture: Mixture) -> Mixture:
    weights, scale = mixture.log_weights.softmax(0).double(), mixture.scale.double()
    loc = weights @ mixture.loc.double()
    offsets = mixture.loc - loc
    if mixture.dense:
        spread = scale @ scale.mT + offsets[:, :, None] * offsets[:, None]
        scale = _root(torch.tensordot(weights, spread, 1))
    else:
        scale = (weights @ (scale.square() + offsets.square())).sqrt()
    parts = mixture.log_weights.logsumexp(0), loc, scale
    return Mixture(*(part[None].to(mixture.loc) for part in parts))


def _finest_scale(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounding makes finer scales than this meaningless."""
    return 4 * torch.finfo(dtype).eps * x.abs().median(0).values + 1e-18


def _smallest(x: Tensor) -> int:
    return min(3 + x.shape[1], 8)


def _fit_gaussian(
    x: Tensor, score: Tensor, floor: Tensor, dense: bool, extrapolate: bool
) -> tuple[Tensor, Tensor]:
    """The Gaussian nearest in Fisher divergence.

    Its covariance is the geometric mean of that of the particles and the inverse of that of
    their scores, which leaves no sampling noise where the density is Gaussian.
    """
    n, dim = x.shape
    loc, pull = x.mean(0), score.mean(0)
    spread = torch.maximum(x.std(0, correction=0), floor)
    x, score = (x - loc) / spread, (score - pull) * spread
    # At equilibrium the product of the two covariances is at least 1.
    least = _MAX_GROWTH**-4 if extrapolate else 1.0
    if dense and n >= 2 * dim + 2:
        root = _root(x.T @ x / n)
        curvatures, axes = torch.linalg.eigh(root.T @ (score.T @ score / n) @ root)
        factor = root @ axes * curvatures.clamp(least, 1e12) ** -0.25
        scale = spread[:, None] * _root(factor @ factor.T)
    else:
        scale = spread * score.square().mean(0).clamp(least, 1e12) ** -0.25
        scale = scale.diag() if dense else scale
    if extrapolate:
        newton = pull @ scale if dense else pull * scale
        newton = newton * (3 * math.sqrt(dim) / newton.norm()).clamp(max=1.0)
        loc = loc + (scale @ newton if dense else scale * newton)
    return loc, scale


def _root(covariance: Tensor) -> Tensor:
    jitter = 1e-12 * covariance.diagonal() + 1e-20
    return torch.linalg.cholesky(covariance + jitter.diag())


def _cut(x: Tensor, score: Tensor) -> Tensor | None:
    """A mask that parts the particles, if they spread further than their scores allow one mode."""
    (n, dim), smallest = x.shape, _smallest(x)
    if n < 2 * smallest:
        return None
    x, score = x - x.mean(0), score - score.mean(0)
    # Measure in the scale of a single mode. A Gaussian then has variance 1 along every axis.
    if dim <= MAX_DENSE_DIM and n >= 2 * dim + 2:
        local = x @ _root(score.T @ score / n)
    else:
        local = x * score.std(0)
    along = local[:, local.square().sum(0).argmax()]
    for _ in range(8):  # power iteration
        axis = along @ local
        along = local @ (axis / axis.norm())
    if not along.square().mean() > 1.5 * (1 + math.sqrt(dim / n)) ** 4:
        return None
    ordered, order = along.sort()
    sizes = torch.arange(1, n, device=x.device)
    between = ordered.cumsum(0)[:-1].square() / (sizes * (n - sizes))
    size = smallest + int(between[smallest - 1 : n - smallest].argmax())
    return torch.zeros_like(along, dtype=torch.bool).index_fill(0, order[:size], True)
