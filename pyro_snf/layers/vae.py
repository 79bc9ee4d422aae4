"""A variational autoencoder as a layer: section 5 of the paper."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor
from torch.distributions import Distribution

from pyro_snf.conditioning import given
from pyro_snf.core import NO_CONTEXT, Context, Layer, Move, Stage, Step
from pyro_snf.distributions.scoring import check_value, draw, over_vectors

Network = Callable[..., Distribution]


class VAELayer(Layer):
    """The decoder is the forward kernel, and the encoder the reverse one.

    Each maps a value, and the condition if it takes a second argument, to a distribution over
    vectors. The two sides may differ in dimension.
    """

    def __init__(self, decoder: Network, encoder: Network) -> None:
        super().__init__()
        if not (callable(decoder) and callable(encoder)) or isinstance(decoder, Distribution):
            raise TypeError("VAELayer takes two functions or modules that give distributions.")
        self.decoder, self.encoder = decoder, encoder

    def decode(self, z: Tensor, context: Context = NO_CONTEXT) -> Distribution:
        return kernel_of(self.decoder, "VAELayer's decoder", z, context)

    def encode(self, x: Tensor, context: Context = NO_CONTEXT) -> Distribution:
        return kernel_of(self.encoder, "VAELayer's encoder", x, context)

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        y, log_taken, log_choice = draw(self.decode(x, context), x.shape[:-1])
        opposite = self.encode(y, context)
        check_value(opposite, x, "VAELayer's encoder")
        return Step(y, opposite.log_prob(x) - log_taken, log_choice)

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        x, log_taken, log_choice = draw(self.encode(y, context), y.shape[:-1])
        opposite = self.decode(x, context)
        check_value(opposite, y, "VAELayer's decoder")
        return Step(x, opposite.log_prob(y) - log_taken, log_choice)

    def stages(self, context: Context) -> Iterator[Stage]:
        yield Stage(
            Move(partial(self.push, context=context), kernel=partial(self.decode, context=context)),
            Move(partial(self.pull, context=context), kernel=partial(self.encode, context=context)),
        )


def kernel_of(network: Network, name: str, x: Tensor, context: Context) -> Distribution:
    """What ``network`` gives for ``x``, as one distribution over vectors for each row."""
    try:
        output = given(network, context.condition)(x)
    except (RuntimeError, ValueError) as error:
        if type(error) not in (RuntimeError, ValueError):
            raise
        raise type(error)(f"{name} fails on an input of shape {tuple(x.shape)}: {error}") from error
    kernel = over_vectors(output, f"What {name} gives")
    if kernel.batch_shape == x.shape[:-1]:
        return kernel
    if kernel.batch_shape != x.shape[-1 - len(kernel.batch_shape) : -1]:
        raise ValueError(
            f"{name} must give one distribution over vectors for each row, but gave the batch "
            f"shape {tuple(kernel.batch_shape)} for an input of shape {tuple(x.shape)}."
        )
    return kernel.expand(x.shape[:-1])
