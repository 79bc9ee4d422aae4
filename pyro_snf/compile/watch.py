"""Noticing when Python state that a captured function could read has changed.

A graph freezes numbers, branches and the choice of tensor. A :class:`Watch` walks everything
that the function can reach (closures, the globals and attributes that its code names,
containers, arrays) and remembers what each slot held.
"""

import dis
import functools
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from operator import is_
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine import Trace
from torch import nn

from pyro_snf.compile.record import CaptureError, is_library

PLAIN = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, np.generic)
_GENERATORS = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_MODULE_STATE = {"training", "_parameters", "_buffers", "_modules", "_pyro_params", "_pyro_samples"}
_MODULE_STATE |= {"_forward_hooks", "_forward_pre_hooks"}
_MODULE_PLUMBING = {*vars(nn.Module()), "_pyro_context"} - _MODULE_STATE


class Unwatched:
    """A base class for objects whose state does not affect any result."""


class _Slot(NamedTuple):
    holder: Mapping[Any, Any]
    key: Any
    value: Any
    ours: bool  # whether the holder belongs to a library, and not to the user


class _Contents(NamedTuple):
    name: str
    live: Any
    items: list[Any]
    ours: bool


class Watch:
    """What ``roots`` could read at the time of making."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._slots: list[_Slot] = []
        self._contents: list[_Contents] = []
        self._cells: list[tuple[str, Any, Any]] = []
        self._data: list[tuple[str, Callable[..., bool]]] = []
        self._names = {"__call__", "forward", "__getitem__", "__getattr__"}
        self._seen: dict[int, Any] = {}
        self._lookups: list[tuple[Mapping[str, Any], set[str], bool]] = []
        self._queue = deque((root, "the model", False) for root in roots)
        self._params = dict(pyro.get_param_store().named_parameters())
        while self._queue:
            while self._queue:
                self._visit(*self._queue.popleft())
            # Code that was found since may name more attributes of objects found before.
            for holder, done, recorded in self._lookups:
                dynamic = recorded and not self._names.isdisjoint({"getattr", "vars", "__dict__"})
                for key in list(holder.keys() if dynamic else self._names & holder.keys()):
                    if key not in done and (key in self._names or not key.startswith("__")):
                        done.add(key)
                        self._slot(holder, key, ours=False, recorded=recorded)
        if "get_param_store" in self._names:
            stored = pyro.get_param_store().keys()
            self._contents.append(_Contents("the parameter store", stored, list(stored), False))
        self._pack()

    def settle(self) -> None:
        """After one call: forget the libraries' scratch space, and refuse other side effects."""
        self._slots = [s for s in self._slots if not (s.ours and _moved(s))]
        self._contents = [c for c in self._contents if not (c.ours and _refilled(c))]
        self._pack()
        if (name := self.changed()) is not None:
            raise CaptureError(f"each call changes {name!r}, which a graph would not do")

    def changed(self) -> str | None:
        """The name of something that is no longer what it was."""
        store = pyro.get_param_store()._params
        if not all(map(is_, map(store.get, self._params), self._params.values())):
            return "the parameter store"
        if not all(map(is_, map(dict.get, self._holders, self._keys), self._values)):
            for slot in filter(_moved, self._slots):
                return str(slot.key)
        if list(map(len, self._live)) != self._lengths or not all(
            map(is_, chain.from_iterable(self._live), self._items)
        ):
            for contents in filter(_refilled, self._contents):
                return contents.name
        for slot in self._class_slots:
            if _moved(slot):
                return str(slot.key)
        for name, cell, value in self._cells:
            if not _same(cell.cell_contents, value):
                return name
        for name, is_unchanged in self._data:
            if not is_unchanged():
                return name
        return None

    def _pack(self) -> None:
        """Flat lists, so that the usual check runs without a Python loop."""
        plain = [slot for slot in self._slots if isinstance(slot.holder, dict)]
        self._class_slots = [slot for slot in self._slots if not isinstance(slot.holder, dict)]
        self._holders: list[Any] = [slot.holder for slot in plain]
        self._keys = [slot.key for slot in plain]
        self._values = [slot.value for slot in plain]
        self._live = [contents.live for contents in self._contents]
        self._lengths = [len(contents.items) for contents in self._contents]
        self._items = [item for contents in self._contents for item in contents.items]

    def _slot(self, holder: Mapping[Any, Any], key: Any, ours: bool, recorded: bool = True) -> None:
        value = holder[key]
        if recorded:
            self._slots.append(_Slot(holder, key, value, ours))
        if recorded or isinstance(value, ModuleType | BuiltinFunctionType | MethodType):
            self._queue.append((value, str(key), ours))

    def _visit(self, value: Any, name: str, ours: bool) -> None:
        if isinstance(value, (*PLAIN, torch.Tensor, Trace, Unwatched)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, _GENERATORS) or value is time:
            raise CaptureError(f"{name!r} gives a new value at each call, outside of torch")
        if isinstance(value, np.ndarray):
            data = value.tobytes()
            self._data.append((name, lambda: value.tobytes() == data))
        elif is_library(type(value).__module__) and hasattr(type(value), "equals"):  # a table
            self._data.append((name, functools.partial(value.equals, value.copy())))
        elif isinstance(value, dict | list | set | deque | tuple | frozenset):
            live = value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple | frozenset):
                self._contents.append(_Contents(name, live, list(live), ours))
            if isinstance(value, dict) and not ours and name not in _MODULE_STATE:
                self._contents.append(_Contents(name, value.keys(), list(value), ours))
            self._queue.extend((item, name, ours) for item in live if not isinstance(item, PLAIN))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            self._lookups.append((vars(value), set(), not is_library(value.__name__)))
        elif isinstance(value, type):
            for cls in value.__mro__:
                if not is_library(cls.__module__):
                    self._lookups.append((vars(cls), set(), True))
        else:
            self._queue.extend((part, name, ours) for part in _wrapped(value))
            self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        code, library = function.__code__, is_library(function.__globals__.get("__name__", ""))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:  # not assigned yet
                continue
            self._cells.append((name, cell, value))
            self._queue.append((value, name, library))
        if not library:
            names = {name for part in _nested(code) for name in part.co_names}
            self._names |= names
            self._queue.extend((sys.modules.get(name), name, False) for name in _imports(code))
            for name in names & function.__globals__.keys():
                self._slot(function.__globals__, name, ours=False)
            self._queue.append(((function.__defaults__, function.__kwdefaults__), "default", False))
            self._lookups.append((vars(function), set(), True))

    def _visit_instance(self, instance: Any) -> None:
        classes = type(instance).__mro__
        self._queue.append((type(instance), "", False))
        for cls in classes:
            if not is_library(cls.__module__):
                for name, member in vars(cls).items():
                    if isinstance(member, MemberDescriptorType) and hasattr(instance, name):
                        self._slot(_Attributes(instance), name, ours=False)
        state = getattr(instance, "__dict__", None)
        if not isinstance(state, dict):
            return
        if not is_library(classes[0].__module__):  # a new attribute may hide one of the class's
            name = f"the attributes of a {classes[0].__name__}"
            self._contents.append(_Contents(name, state.keys(), list(state), True))
        # Library code is not searched for names, so any attribute of its classes may matter.
        if any(
            is_library(c.__module__) and c not in (object, nn.Module, PyroModule) for c in classes
        ):
            keys, ours = state.keys() - _MODULE_PLUMBING, is_library(classes[0].__module__)
        else:
            keys, ours = state.keys() & _MODULE_STATE, False
        self._lookups.append((state, set(keys) | _MODULE_PLUMBING, True))
        for key in keys:
            self._slot(state, key, ours or (key not in self._names and key not in _MODULE_STATE))


class _Attributes(Mapping[str, Any]):
    """An object with ``__slots__``, as a mapping."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def __getitem__(self, name: str) -> Any:
        return getattr(self.instance, name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(dir(self.instance))

    def __len__(self) -> int:
        return len(dir(self.instance))


def _wrapped(value: Any) -> tuple[Any, ...]:
    """What a callable or descriptor holds outside its ``__dict__``."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, MethodType | BuiltinFunctionType | staticmethod | classmethod):
        return getattr(value, "__func__", None), getattr(value, "__self__", None)
    return ()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imports(code: CodeType) -> Iterator[str]:
    for instruction in chain.from_iterable(map(dis.get_instructions, _nested(code))):
        if instruction.opname == "IMPORT_NAME":
            yield instruction.argval


def _same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, PLAIN) and now == before)


def _moved(slot: _Slot) -> bool:
    return not _same(slot.holder.get(slot.key), slot.value)


def _refilled(contents: _Contents) -> bool:
    live, items = contents.live, contents.items
    return len(live) != len(items) or not all(map(_same, live, items))
