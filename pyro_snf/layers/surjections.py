"""Layers that are deterministic one way and random the other (SurVAE; Nielsen et al., 2020)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from pyro_snf.core import NO_CONTEXT, Context, Layer, Step, check_dim
from pyro_snf.distributions.dynamics import log_standard_normal
from pyro_snf.distributions.scoring import check_value, draw
from pyro_snf.layers.vae import Network, kernel_of


class _Extension(Layer):
    """Between ``dim`` coordinates, and those followed by ``extra`` more."""

    def __init__(self, dim: int, extra: int, network: Network | None = None) -> None:
        super().__init__()
        if min(dim, extra) < 1:
            raise ValueError(f"{type(self).__name__} needs dim, extra >= 1, not {dim}, {extra}.")
        self.dim, self.extra, self.network = dim, extra, network

    def _extend(self, x: Tensor, context: Context) -> Step:
        check_dim(self, x, self.dim)
        if self.network is None:
            rest = torch.randn((*x.shape[:-1], self.extra), dtype=x.dtype, device=x.device)
            return Step(torch.cat([x, rest], -1), -log_standard_normal(rest))
        rest, log_prob, log_choice = draw(self._kernel(x, context), x.shape[:-1])
        return Step(torch.cat([x, rest], -1), -log_prob, log_choice)

    def _truncate(self, whole: Tensor, context: Context) -> Step:
        x, rest = check_dim(self, whole, self.dim + self.extra).split([self.dim, self.extra], -1)
        if self.network is None:
            return Step(x, log_standard_normal(rest))
        kernel = self._kernel(x, context)
        check_value(kernel, rest, f"{type(self).__name__}'s network")
        return Step(x, kernel.log_prob(rest))

    def _kernel(self, x: Tensor, context: Context) -> torch.distributions.Distribution:
        assert self.network is not None
        name = f"{type(self).__name__}'s network"
        kernel = kernel_of(self.network, name, x, context)
        if kernel.event_shape != (self.extra,):
            raise ValueError(f"{name} gives size {kernel.event_shape[0]}, not {self.extra}.")
        return kernel

    def extra_repr(self) -> str:
        return f"dim={self.dim}, extra={self.extra}"


class Slice(_Extension):
    """The latent side has ``dim`` coordinates, and the data side ``extra`` more.

    :param network: maps the kept coordinates to the distribution of the others; N(0, I) if None.
    """

    random_pull = False

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self._extend(x, context)

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self._truncate(y, context)


class Augment(_Extension):
    """The data side has ``dim`` coordinates, and the latent side ``extra`` more.

    :param network: maps the data to the distribution of the added coordinates; N(0, I) if None.
    """

    random_push = False

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self._truncate(x, context)

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self._extend(y, context)


class _Surjection(Layer):
    def __init__(self, dim: int) -> None:
        super().__init__()
        if dim < 1:
            raise ValueError(f"{type(self).__name__} needs dim >= 1, not {dim}.")
        self.dim = dim

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Abs(_Surjection):
    """``pull`` drops the signs and ``push`` draws them, for densities with mirror symmetry.

    The magnitudes are the softplus of the latent side, which may therefore be any real vector.

    :param network: maps the magnitudes to coins that show 1 for a plus sign; fair coins if None.
    """

    random_pull = False

    def __init__(self, dim: int, network: Network | None = None) -> None:
        super().__init__(dim)
        self.network = network

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        size = softplus(check_dim(self, x, self.dim))
        plus, log_prob, log_choice = draw(self._coins(size, context), x.shape[:-1])
        log_choice = 0.0 if self.network is None else log_choice
        return Step(size * (2 * plus - 1), logsigmoid(x).sum(-1) - log_prob, log_choice)

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        size = check_dim(self, y, self.dim).abs()
        x = _softplus_inverse(size)
        log_prob = self._coins(size, context).log_prob((y >= 0).to(y.dtype))
        return Step(x, log_prob - logsigmoid(x).sum(-1))

    def _coins(self, size: Tensor, context: Context) -> torch.distributions.Distribution:
        coins = kernel_of(self.network or _fair_coins, "Abs's network", size, context)
        check_value(coins, torch.zeros_like(size), "Abs's network")
        return coins


def _fair_coins(size: Tensor) -> torch.distributions.Distribution:
    return torch.distributions.Bernoulli(logits=torch.zeros_like(size), validate_args=False)


class Sort(_Surjection):
    """``pull`` sorts the coordinates and ``push`` shuffles them, for exchangeable densities.

    The latent side is the smallest coordinate, then values whose softplus are the gaps. It may
    therefore be any real vector.
    """

    random_pull = False

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        first, rest = check_dim(self, x, self.dim).split([1, self.dim - 1], -1)
        ordered = torch.cat([first, softplus(rest)], -1).cumsum(-1)
        return Step(ordered.gather(-1, torch.rand_like(x).argsort(-1)), self._log_ratio(rest))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        ordered = check_dim(self, y, self.dim).sort(-1).values
        rest = _softplus_inverse(ordered.diff(dim=-1))
        return Step(torch.cat([ordered[..., :1], rest], -1), -self._log_ratio(rest))

    def _log_ratio(self, rest: Tensor) -> Tensor:
        return logsigmoid(rest).sum(-1) + math.lgamma(self.dim + 1)


def _softplus_inverse(size: Tensor) -> Tensor:
    # Exact zeros and ties come from rounding, and stand for values below it.
    size = torch.where(size == 0, torch.finfo(size.dtype).eps, size)
    return size + (-(-size).expm1()).log()


class Dequantize(_Surjection):
    """``push`` rounds down and ``pull`` adds noise in [0, 1), for data that are whole numbers.

    The flow's density at the data is then a probability.

    :param network: maps the data to the distribution of the noise's logit; uniform noise if None.
    """

    random_push = False

    def __init__(self, dim: int, network: Network | None = None) -> None:
        super().__init__(dim)
        self.network = network

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        y = _Floor.apply(check_dim(self, x, self.dim))
        if self.network is None:
            return Step(y, 0 * y.sum(-1))
        logit = (x - y).logit(torch.finfo(x.dtype).eps)
        return Step(y, self._logits(y, context).log_prob(logit) - _log_slope(logit))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        if not (check_dim(self, y, self.dim) == y.floor()).all():
            raise ValueError(
                "Dequantize takes whole numbers, and these data have fractions. Give it the raw "
                "counts or grey levels, and scale them by a layer before it."
            )
        if self.network is None:
            return Step(y + torch.rand_like(y), y.new_zeros(y.shape[:-1]))
        logit, log_prob, log_choice = draw(self._logits(y, context), y.shape[:-1])
        return Step(y + logit.sigmoid(), _log_slope(logit) - log_prob, log_choice)

    def _logits(self, y: Tensor, context: Context) -> torch.distributions.Distribution:
        assert self.network is not None
        logits = kernel_of(self.network, "Dequantize's network", y, context)
        check_value(logits, -torch.ones_like(y), "Dequantize's network")
        return logits


def _log_slope(logit: Tensor) -> Tensor:
    return (logsigmoid(logit) + logsigmoid(-logit)).sum(-1)


class _Floor(torch.autograd.Function):
    """Rounding down, whose zero gradient would silently bias an energy loss."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.floor()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        raise NotImplementedError(
            "No gradient passes through the rounding in Dequantize's push. Train by forward_kl."
        )
