"""Inductor's wrapper, with its buffers and its views of them made once and for all.

The wrapper is straight-line code. Making and freeing its several hundred buffers at each call
took two thirds of a small step.
"""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

_MAKERS = {"empty_strided_cpu", "reinterpret_tensor", "torch"}
#: Beyond this many bytes, buffers are better freed as soon as they have been read.
_MOST_KEPT = 1 << 27


def with_kept_buffers(
    call: Any, inputs: int, outputs: int
) -> Callable[[], Callable[..., Any]] | None:
    """A maker of functions like ``call``, which share their scratch space but not their outputs.

    Each call overwrites the outputs of the last. None if ``call`` has not the usual form.
    """
    if not isinstance(call, MethodType):
        return None
    tree = ast.parse(textwrap.dedent(inspect.getsource(call)))
    function: Any = tree.body[0]
    taken, given = getattr(function.body[0], "targets", [None])[0], function.body[-1].value
    if (len(getattr(taken, "elts", ())), len(getattr(given, "elts", ()))) != (inputs, outputs):
        return None
    kept, function.body = _hoisted(function)

    def evaluate(scope: dict[str, Any], names: Any) -> dict[str, Any]:
        for name in names:
            scope[name] = eval(compile(ast.Expression(kept[name]), "<kept>", "eval"), scope)
        return scope

    shared = evaluate(dict(call.__func__.__globals__), kept)
    memory = {name: _address(shared[name]) for name in kept}
    if sum({memory[n]: shared[n].untyped_storage().nbytes() for n in kept}.values()) > _MOST_KEPT:
        return None
    exec(compile(tree, call.__func__.__code__.co_filename, "exec"), shared)
    own = _owners(function, given, memory)

    def make() -> Callable[..., Any]:
        scope = evaluate(dict(shared), [name for name in kept if memory[name] in own])
        # A code object caches its look-ups of globals, so each function needs its own.
        code = shared[function.name].__code__.replace()
        return MethodType(FunctionType(code, scope), call.__self__)

    return make


def _hoisted(function: ast.FunctionDef) -> tuple[dict[str, ast.expr], list[ast.stmt]]:
    """The names that are the same at each call, with their expressions; and the other lines."""
    stored = (n for n in ast.walk(function) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store)
    assignments = Counter(node.id for node in stored)
    kept: dict[str, ast.expr] = {}
    body = []

    class Views(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if not isinstance(node.func, ast.Name) or not is_fixed(node):
                return self.generic_visit(node)
            kept[name := f"kept_view_{len(kept)}"] = node
            return ast.copy_location(ast.Name(name, ast.Load()), node)

    def is_fixed(value: ast.AST) -> bool:
        return all(name in kept or name in _MAKERS for name in _names(value))

    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name() | ast.Call(ast.Name()) as value) if (
                assignments[name] == 1 and is_fixed(value)
            ):
                kept[name] = value
            case ast.Delete([ast.Name(name)]) if name in kept:
                pass
            case _:
                body.append(Views().visit(statement))
    return kept, body


def _owners(function: ast.FunctionDef, given: ast.AST, memory: dict[str, int]) -> set[int]:
    """The kept memory that the outputs may lie in."""
    names = set(_names(given))
    for statement in reversed(function.body):
        if isinstance(statement, ast.Assign) and names & set(_names(statement.targets[0])):
            names.update(_names(statement.value))
    return {memory[name] for name in names & memory.keys()}


def _names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
