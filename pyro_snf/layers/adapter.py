"""Other libraries' transforms as layers."""

from pyro.distributions.transforms import Sylvester
from torch import Tensor
from torch.distributions import Transform

from pyro_snf.core import NO_CONTEXT, Context, Layer, Step


class FromTransform(Layer):
    """A torch or Pyro transform of scalars or vectors, as a layer."""

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        name = type(transform).__name__
        if not isinstance(transform, Transform) or transform.domain.event_dim > 1:
            raise TypeError(f"FromTransform takes a transform of scalars or vectors, not a {name}.")
        if any(isinstance(part, Sylvester) for part in getattr(transform, "parts", [transform])):
            raise ValueError(
                "Pyro's Sylvester transform reports a wrong log-determinant once it is trained, "
                "which would make the weights wrong. Use Planar or Coupling."
            )
        self.transform = transform

    def push(self, x: Tensor, context: Context = NO_CONTEXT) -> Step:
        # Pyro's transforms cache by identity, and would answer for older parameters.
        x = x.clone()
        y = self.transform(x)
        return Step(y.clone(), self._log_det(x, y))

    def pull(self, y: Tensor, context: Context = NO_CONTEXT) -> Step:
        y = y.clone()
        try:
            x = self.transform.inv(y)
        except (KeyError, NotImplementedError) as error:
            raise NotImplementedError(
                f"FromTransform({type(self.transform).__name__}) has no inverse, so the flow "
                "cannot pull through it. Use an invertible layer, or train by reverse_kl."
            ) from error
        return Step(x.clone(), -self._log_det(x, y))

    def _log_det(self, x: Tensor, y: Tensor) -> Tensor:
        log_det = self.transform.log_abs_det_jacobian(x, y)
        for part in getattr(self.transform, "parts", [self.transform]):
            # A cached graph would keep the layer from being copied.
            part.clear_cache()
            cached = [k for k, v in vars(part).items() if getattr(v, "grad_fn", None) is not None]
            vars(part).update(dict.fromkeys(k for k in cached if k.startswith("_cache")))
        if self.transform.domain.event_dim == 0:
            return log_det.expand(x.shape).sum(-1)
        return log_det.expand(x.shape[:-1])
