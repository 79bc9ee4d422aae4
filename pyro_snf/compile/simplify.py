"""Passes that drop the work which a recorded graph need not repeat."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from pyro_snf.compile.record import Recording

aten = torch.ops.aten

_SAME_IF_SAME_SHAPE = {
    aten._unsafe_view.default,
    aten.alias.default,
    aten.detach.default,
    aten.expand.default,
    aten.view.default,
}
_SAME_IF_ONE = {
    aten.div.Scalar,
    aten.div.Tensor,
    aten.mul.Scalar,
    aten.mul.Tensor,
    aten.pow.Tensor_Scalar,
}
_SHAPE_ONLY = {
    aten.empty_like.default,
    aten.full_like.default,
    aten.new_full.default,
    aten.new_ones.default,
    aten.new_zeros.default,
    aten.ones_like.default,
    aten.zeros_like.default,
}
#: Folding must not pin a large buffer that the graph could fill as fast as read.
_LARGEST_FILL = 1 << 16


def simplify(recording: Recording, fixed: dict[fx.Node, Tensor]) -> None:
    """Fold what depends only on constants and ``fixed``, merge repeats and drop dead code."""
    known = {node: tensor for node, tensor in fixed.items() if node not in recording.mutated}
    known.update(recording.constants)
    replaced: dict[fx.Node, fx.Node] = {}
    seen: dict[Hashable, fx.Node] = {}
    for node in list(recording.graph.nodes):
        if node.op == "placeholder" or not _is_pure(node, recording):
            continue
        twin = _source(node) or seen.setdefault(_signature(node), node)
        if twin is not node:
            node.replace_all_uses_with(twin)
            replaced[node] = twin
        elif (value := _fold(node, known)) is not None:
            known[node] = value

    constants: dict[Hashable, fx.Node] = {}
    for node, value in known.items():
        if node.op != "placeholder" and isinstance(value, Tensor):
            key = (repr(value.item()), value.dtype, value.device) if value.dim() == 0 else node
            if key not in constants:
                constants[key] = recording.constant(value)
            node.replace_all_uses_with(constants[key])
            replaced[node] = constants[key]

    def final(node: fx.Node) -> fx.Node:
        return final(replaced[node]) if node in replaced else node

    recording.outputs = [final(x) if isinstance(x, fx.Node) else x for x in recording.outputs]
    checks = {final(node): where for node, where in recording.checks}
    recording.checks = [check for check in checks.items() if check[0] not in recording.constants]
    _drop_dead_code(recording)


def _is_pure(node: fx.Node, recording: Recording) -> bool:
    """Whether the node's value is the same wherever in the graph it is computed or read."""
    return not node.meta.get("impure") and not any(
        other.meta["root"] in recording.mutated for other in (node, *node.all_input_nodes)
    )


def _source(node: fx.Node) -> fx.Node | None:
    """The input that this node hands on unchanged, if it does."""
    if node.target in _SAME_IF_SAME_SHAPE or (
        node.target in _SAME_IF_ONE and not isinstance(node.args[1], fx.Node) and node.args[1] == 1
    ):
        source = node.args[0]
        if isinstance(source, fx.Node) and all(
            source.meta[key] == node.meta[key] for key in ("shape", "dtype")
        ):
            return source
    return None


def _signature(node: fx.Node) -> Hashable:
    # By repr, since 1, 1.0 and True are equal but give different dtypes.
    return node.target, repr(node.args), repr(node.kwargs)


def _fold(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    assert callable(node.target)
    if all(source in known for source in node.all_input_nodes):
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        with torch.no_grad():
            return node.target(*args, **kwargs)
    if node.target in _SHAPE_ONLY and node.meta["shape"].numel() <= _LARGEST_FILL:
        source = node.all_input_nodes[0].meta
        like = torch.empty(source["shape"], dtype=source["dtype"], device=source["device"])
        return node.target(like, *node.args[1:], **node.kwargs)
    return None


def _drop_dead_code(recording: Recording) -> None:
    kept = {x for x in recording.outputs if isinstance(x, fx.Node)}
    kept.update(recording.inputs, (node for node, _ in recording.checks))
    for node in reversed(list(recording.graph.nodes)):
        if not (node.users or node in kept or node.meta.get("impure")):
            recording.graph.erase_node(node)
            recording.constants.pop(node, None)
            recording.externals.pop(node, None)


_ARITHMETIC = {
    getattr(getattr(aten, name), overload): getattr(torch, name)
    for name in ("add", "div", "mul", "sub")
    for overload in ("Scalar", "Tensor")
}
_BINDINGS = {
    **{
        getattr(aten, name).default: getattr(torch, name)
        for name in (
            *("abs", "addmm", "bmm", "cat", "clamp", "exp", "log", "log1p", "mm", "neg"),
            *("permute", "sigmoid", "sqrt", "stack", "t", "tanh", "unsqueeze"),
        )
    },
    aten.expand.default: Tensor.expand,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.select.int: torch.select,
    aten.squeeze.dim: torch.squeeze,
    aten.view.default: Tensor.view,
    aten.where.self: torch.where,
}


def tune_for_python(recording: Recording) -> None:
    """Call torch's direct bindings, with tensors for numbers: 3 us an operation, not 5 to 9."""
    numbers: dict[Hashable, fx.Node] = {}
    for node in list(recording.graph.nodes):
        if node.target in _ARITHMETIC and len(node.args) == 2:
            node.target = _ARITHMETIC[node.target]
            (left, right), dtype = node.args, node.meta["dtype"]
            if (
                isinstance(right, int | float)
                and isinstance(left, fx.Node)
                and left.meta["dtype"] == dtype
                and dtype in (torch.float32, torch.float64)
            ):
                key = (repr(right), dtype)
                if key not in numbers:
                    numbers[key] = recording.constant(
                        torch.tensor(right, dtype=dtype, device="cpu")
                    )
                node.update_arg(1, numbers[key])
        elif node.target in _BINDINGS:
            node.target = _BINDINGS[node.target]


def work(recording: Recording) -> tuple[int, int]:
    """The operations in the graph and the elements that they write, nested graphs included."""
    operations = elements = 0
    for node in recording.graph.nodes:
        if "work" in node.meta:
            operations += node.meta["work"][0]
            elements += node.meta["work"][1]
        elif node.op == "call_function" and node.target is not operator.getitem:
            operations += 1
            if node.meta["root"] is node and "shape" in node.meta:
                elements += node.meta["shape"].numel()
    return operations, elements
