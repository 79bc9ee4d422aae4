"""Modules that are a Pyro model and its guide at once."""

from typing import Any

from torch import Tensor, nn

from pyro_snf import store


class Paired(nn.Module):
    """A subclass defines ``_stored``, ``_run_model`` and ``_run_guide``.

    Its parameters enter Pyro's store under a name of their own, at the first call of either.
    """

    def __init__(self) -> None:
        super().__init__()
        self._name: str | None = None
        # In a tuple, since they are modules that hold this one.
        self._programs = (_Program(self, "_run_model"), _Program(self, "_run_guide"))

    @property
    def model(self) -> nn.Module:
        return self._programs[0]

    @property
    def guide(self) -> nn.Module:
        return self._programs[1]

    def _stored(self) -> tuple[str, nn.Module]:
        """The kind of name to take in the store, and what to put there."""
        raise NotImplementedError

    def _enter_store(self) -> tuple[str, nn.Module]:
        kind, module = self._stored()
        if self._name is None:
            self._name = store.find(kind, module)
        if self._name is None or not store.holds(self._name, module):
            if loaded := store.loaded_state(kind, self._name):
                _load(module, *loaded)
            self._name = store.place(kind, module)
        return self._name, module

    def _take_loaded(self) -> None:
        """For methods that use the parameters without the model or the guide."""
        if store.loaded_state(self._stored()[0], self._name):
            self._enter_store()

    def __getstate__(self) -> dict[str, Any]:
        store.make_picklable(self)
        return {**vars(self), "_name": None}


def _load(module: nn.Module, name: str, state: dict[str, Tensor]) -> None:
    # torch would copy the tensors that fit before it raised.
    own = module.state_dict()
    for key in sorted({*own, *state}):
        if key not in own or key not in state or own[key].shape != state[key].shape:
            raise ValueError(
                f"The parameter store holds a saved {name} of another architecture: they differ at "
                f"{key!r}. Build the same one, or call pyro.clear_param_store() to start afresh."
            )
    module.load_state_dict(state)
    store.remove(name)


class _Program(nn.Module):
    def __init__(self, owner: Paired, method: str) -> None:
        super().__init__()
        self.owner, self.method = owner, method

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        store.announce(*self.owner._enter_store())
        return getattr(self.owner, self.method)(*args, **kwargs)
