"""The layer contract: a pair of Markov kernels, K from latent to data and R back."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_snf.annealing import Bridge


class Step(NamedTuple):
    """One draw from one of a layer's kernels."""

    value: Tensor
    #: The log of the opposite kernel over the kernel taken.
    log_ratio: Tensor
    #: The log-probability of the accept/reject decisions; the number 0 if there were none.
    log_choice: Tensor | float = 0.0


class Context(NamedTuple):
    """What a layer may need besides its input. A flow makes one for each pass."""

    bridge: Bridge | None = None
    condition: Tensor | None = None
    #: How diffusions are to be solved, if not as they were built.
    steps: int | None = None
    ode: bool = False


NO_CONTEXT = Context()


class Ledger:
    """The choices along a path, each with the part of the path's cost that was settled before it.

    The cost is minus the log weight. Crediting a choice only with what comes after it keeps its
    score term unbiased. Without that, the noise of Metropolis layers makes training diverge.
    """

    def __init__(self) -> None:
        self.choices: list[tuple[Tensor, Tensor | float]] = []
        self._cost: Tensor | float = 0.0

    def record(self, step: Step, log_invariant: Tensor | float = 0.0) -> None:
        if isinstance(step.log_choice, Tensor):
            self.choices.append((step.log_choice, self._cost - log_invariant))
        self._cost = self._cost - step.log_ratio.detach()


class Move(NamedTuple):
    """One kernel of one elementary step."""

    draw: Callable[[Tensor], Step]
    random: bool = True
    #: The kernel as a distribution, if the opposite kernel is one too.
    kernel: Callable[[Tensor], Distribution] | None = None


class Stage(NamedTuple):
    """An elementary step, which takes at most one site of a Pyro trace."""

    push: Move
    pull: Move


class Layer(nn.Module):
    """A pair of Markov kernels on tensors of shape ``(..., dim)``."""

    #: Whether ``push`` and ``pull`` draw random numbers.
    random_push = True
    random_pull = True

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        """Draw from K(x, .), towards the data."""
        raise NotImplementedError(f"{type(self).__name__} has no forward kernel: define push.")

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        """Draw from R(y, .), towards the latent."""
        raise NotImplementedError(f"{type(self).__name__} has no reverse kernel: define pull.")

    def log_invariant(self, x: Tensor, context: Context, backwards: bool) -> Tensor | float:
        """At ``x``, the log density for which the layer's first move is reversible, or 0."""
        return 0.0

    def stages(self, context: Context) -> Iterator[Stage]:
        """The layer's elementary steps, from latent to data."""
        yield Stage(
            Move(partial(self.push, context=context), self.random_push),
            Move(partial(self.pull, context=context), self.random_pull),
        )

    def describe(self) -> str:
        """The layer in one line."""
        parts = [part.describe() for part in self.children() if isinstance(part, Layer)]
        return f"{type(self).__name__}({', '.join(filter(None, [self.extra_repr(), *parts]))})"


class Chain(Layer):
    """Layers one after another, itself a layer."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"Layer {index} is a {type(layer).__name__}, which has no push and pull. "
                    "Subclass pyro_snf.Layer, or wrap a transform in pyro_snf.FromTransform."
                )
            self.add_module(str(index), layer)
        self.random_push = any(layer.random_push for layer in self)
        self.random_pull = any(layer.random_pull for layer in self)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Layer]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Layer:
        if isinstance(index, slice):
            return Chain(list(self)[index])
        return getattr(self, str(range(len(self))[index]))

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        return combine(x, self.walk(x, context))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return combine(y, self.walk(y, context, backwards=True))

    def walk(
        self, x: Tensor, context: Context, *, backwards: bool = False, ledger: Ledger | None = None
    ) -> Iterator[Step]:
        """Each layer's step, in the order taken."""
        order = range(len(self))
        for index in reversed(order) if backwards else order:
            layer = self[index]
            try:
                if ledger is not None and type(layer) is Chain:
                    step = combine(x, layer.walk(x, context, backwards=backwards, ledger=ledger))
                else:
                    level = 0.0 if ledger is None else layer.log_invariant(x, context, backwards)
                    step = layer.pull(x, context) if backwards else layer.push(x, context)
                    if ledger is not None:
                        ledger.record(step, level)
            except Exception as error:
                error.add_note(f"In layer {index} of the chain, a {type(layer).__name__}.")
                raise
            x = step.value
            yield step

    def stages(self, context: Context) -> Iterator[Stage]:
        for layer in self:
            yield from layer.stages(context)

    def rows(self) -> list[tuple[str, str]]:
        """Each layer's place and description, for a table."""
        return [(f"layer {index}", layer.describe()) for index, layer in enumerate(self)]


class Reversed(Layer):
    """A layer with its two kernels swapped."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.random_push, self.random_pull = layer.random_pull, layer.random_push

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self.layer.pull(x, context)

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        return self.layer.push(y, context)

    def log_invariant(self, x: Tensor, context: Context, backwards: bool) -> Tensor | float:
        return self.layer.log_invariant(x, context, not backwards)

    def stages(self, context: Context) -> Iterator[Stage]:
        for push, pull in reversed(list(self.layer.stages(context))):
            yield Stage(pull, push)


def count_parameters(module: nn.Module) -> str:
    return f"{sum(param.numel() for param in module.parameters()):,} parameters"


def check_dim(layer: nn.Module, x: Tensor, dim: int) -> Tensor:
    if x.shape[-1:] != (dim,):
        raise ValueError(
            f"{type(layer).__name__} has dimension {dim}, but its input has shape {tuple(x.shape)}."
        )
    return x


def combine(start: Tensor, steps: Iterable[Step]) -> Step:
    """Successive steps from ``start`` as one."""
    total = Step(start, start.new_zeros(start.shape[:-1]))
    for value, log_ratio, log_choice in steps:
        total = Step(value, total.log_ratio + log_ratio, total.log_choice + log_choice)
    return total
