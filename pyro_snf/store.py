"""The place of a guide or a flow in Pyro's global parameter store.

Each takes a name of its own, its ``kind`` with a number, so that a second one never trains or
replaces the first. The store holds its buffers as well, so that a saved store holds all of it.
"""

import itertools
import re

import pyro
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

#: Tensors that this process put in the store. Any others under our names were loaded.
_PLACED = WeakTensorKeyDictionary()


def _match(kind: str, key: str) -> re.Match[str] | None:
    return re.match(rf"({kind}(?:_\d+)?)\.", key)


def loaded_state(kind: str, name: str | None) -> tuple[str, dict[str, Tensor]] | None:
    """The saved state that was loaded into the store under ``name``, or under any if None."""
    states: dict[str, dict[str, Tensor]] = {}
    for key, tensor in pyro.get_param_store().named_parameters():
        if tensor not in _PLACED and (match := _match(kind, key)) and name in (None, match[1]):
            states.setdefault(match[1], {})[key[match.end() :]] = tensor.detach()
    if len(states) > 1:
        raise ValueError(
            f"The parameter store holds several saved states ({', '.join(states)}), and this one "
            "cannot tell which it is. Use load_state_dict, or pyro.clear_param_store()."
        )
    return next(iter(states.items()), None)


def holds(name: str, module: nn.Module) -> bool:
    stored = pyro.get_param_store()._params
    return all(stored.get(f"{name}.{key}") is p for key, p in module.named_parameters())


def place(kind: str, module: nn.Module) -> str:
    """Put the module in the store under the first free name, and give that name."""
    store = pyro.get_param_store()
    taken = {match[1] for key in store if (match := _match(kind, key))}
    names = itertools.chain([kind], (f"{kind}_{i}" for i in itertools.count(1)))
    name = next(name for name in names if name not in taken)
    for key, tensor in module.state_dict(keep_vars=True).items():
        frozen = not tensor.requires_grad
        if not isinstance(tensor, nn.Parameter):
            tensor = tensor.detach() if tensor.is_floating_point() else tensor.double()
        store[f"{name}.{key}"] = tensor
        tensor.requires_grad_(not frozen)
        _PLACED[tensor] = True
    return name


def remove(name: str) -> None:
    store = pyro.get_param_store()
    for key in [key for key in store if key.startswith(f"{name}.")]:
        del store[key]


def announce(name: str, module: nn.Module) -> None:
    """Make the param statements by which SVI finds what to train."""
    for key, parameter in module.named_parameters():
        if parameter.requires_grad:
            pyro.param(f"{name}.{key}")


def find(kind: str, module: nn.Module) -> str | None:
    """The name under which the store already holds ``module``, if it does."""
    names = {match[1] for key in pyro.get_param_store() if (match := _match(kind, key))}
    return next((name for name in sorted(names) if holds(name, module)), None)


def make_picklable(module: nn.Module) -> None:
    """Drop the weak references that ``pyro.param`` adds to parameters. It adds them again."""
    for parameter in module.parameters():
        vars(parameter).pop("unconstrained", None)
