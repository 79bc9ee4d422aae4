"""A guide's place in Pyro's global parameter store.

Each guide takes a name of its own, so that a second guide never trains or replaces the first.
The store holds its buffers as well, so that a saved store holds the whole guide.
"""

import itertools
import re

import pyro
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_BASE = "AutoSNF"
_NAME = re.compile(rf"({_BASE}(?:_\d+)?)\.")
#: Tensors that a guide of this process put in the store. Any others under our names were loaded.
_PLACED = WeakTensorKeyDictionary()


def loaded_state(name: str | None) -> tuple[str, dict[str, Tensor]] | None:
    """The saved guide that was loaded into the store under ``name``, or under any if None."""
    states: dict[str, dict[str, Tensor]] = {}
    for key, tensor in pyro.get_param_store().named_parameters():
        if tensor not in _PLACED and (match := _NAME.match(key)) and name in (None, match[1]):
            states.setdefault(match[1], {})[key[match.end() :]] = tensor.detach()
    if len(states) > 1:
        raise ValueError(
            f"The parameter store holds several saved guides ({', '.join(states)}), and this one "
            "cannot tell which it is. Use guide.load_state_dict, or pyro.clear_param_store()."
        )
    return next(iter(states.items()), None)


def holds(name: str, guide: nn.Module) -> bool:
    stored = pyro.get_param_store()._params
    return all(stored.get(f"{name}.{key}") is p for key, p in guide.named_parameters())


def place(guide: nn.Module) -> str:
    """Put the guide in the store under the first free name, and give that name."""
    store = pyro.get_param_store()
    taken = {match[1] for key in store if (match := _NAME.match(key))}
    names = itertools.chain([_BASE], (f"{_BASE}_{i}" for i in itertools.count(1)))
    name = next(name for name in names if name not in taken)
    for key, tensor in guide.state_dict(keep_vars=True).items():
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
