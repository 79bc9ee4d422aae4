"""Compiling a graph with Inductor.

Inductor is tuned for large tensors. Ours are small and many, and what they cost is the Python
between kernels. So the graph is made one unbroken run of loops, and its buffers are kept.
"""

import ast
import inspect
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import accumulate, groupby
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from pyro_snf.compile.record import Recording, is_random

aten = torch.ops.aten

#: Below this many elements, a call to BLAS, to malloc or to a second thread outweighs the work.
_SMALL = 1 << 15
_DRAWS: dict[Any, Any] = {
    aten.rand.default: aten.rand.default,
    aten.rand_like.default: aten.rand.default,
    aten.randn.default: aten.randn.default,
    aten.randn_like.default: aten.randn.default,
}


def tune_for_compiler(recording: Recording) -> None:
    """Replace or move the operations that Inductor would call out for."""
    graph = recording.graph
    _hoist_draws(graph)
    for node in graph.nodes:
        if node.target is aten._is_all_true.default:
            node.target = aten.all.default
        elif node.target in (aten.mm.default, aten.bmm.default) and (
            node.meta["shape"].numel() * node.args[0].meta["shape"][-1] <= _SMALL
        ):
            node.target = _product
        elif (
            node.target is aten.cumsum.default and _is_short(node.args[0].meta) and not node.kwargs
        ):
            node.target, node.args = _running_sum, node.args[:1]
    for node, value in list(recording.constants.items()):
        if value.dim() == 0:  # the compiler writes these into its code
            with graph.inserting_after(node):
                options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
                full = graph.call_function(aten.full.default, ([], value.item()), options)
            node.replace_all_uses_with(full)
            graph.erase_node(node)
            del recording.constants[node]


def _hoist_draws(graph: fx.Graph) -> None:
    """Draw all noise first, in the same order, if none of it depends on a value."""
    draws = [node for node in graph.nodes if is_random(node.target)]
    if not draws or not all(n.target in _DRAWS and n.meta["contiguous"] for n in draws):
        return
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for _, group in groupby(draws, _stream):
        nodes = list(group)
        meta, sizes = nodes[0].meta, [node.meta["shape"].numel() for node in nodes]
        options = {"dtype": meta["dtype"], "device": meta["device"]}
        with graph.inserting_before(first):
            noise = graph.call_function(_DRAWS[nodes[0].target], ([sum(sizes)],), options)
            for node, size, stop in zip(nodes, sizes, accumulate(sizes), strict=True):
                part = graph.call_function(aten.slice.Tensor, (noise, 0, stop - size, stop))
                part = graph.call_function(aten.view.default, (part, list(node.meta["shape"])))
                part.meta.update(node.meta)
                node.replace_all_uses_with(part)
    for node in draws:
        graph.erase_node(node)


def _stream(draw: fx.Node) -> Hashable:
    """Equal for draws that one call would give as well: the CPU makes 16 normals at a time."""
    if draw.meta["device"].type == "cpu" and draw.meta["shape"].numel() % 16 == 0:
        return _DRAWS[draw.target], draw.meta["dtype"]
    return draw


def _product(left: Tensor, right: Tensor) -> Tensor:
    from torch._inductor.inductor_prims import force_stride_order

    # Fixing both factors keeps them from being recomputed for each entry, and with the right
    # one in row order the loop is vectorised along the result's rows.
    left = force_stride_order(left, left.stride())
    right = force_stride_order(right, right.new_empty(right.shape).stride())
    return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)


def _is_short(meta: dict[str, Any]) -> bool:
    return len(meta["shape"]) == 1 and meta["shape"][0] <= 64 and meta["dtype"].is_floating_point


def _running_sum(x: Tensor) -> Tensor:
    return x.expand(len(x), -1).tril().sum(-1)


def compile_natively(module: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    import torch._inductor
    from torch._inductor.codecache import PyCodeCache

    options: dict[str, Any] = {
        # Draw from torch's generator in the recorded order, as eager code does.
        "fallback_random": True,
        # Graph.is_current and the caller's signature have checked the layouts.
        "size_asserts": False,
        "alignment_asserts": False,
    }
    metas = [node.meta for node in module.graph.nodes if "device" in node.meta]
    small = all(m["shape"].numel() <= _SMALL and m["device"].type == "cpu" for m in metas)
    if small:  # everything stays in cache, so storing a value beats computing it again
        options |= {
            "cpp.threads": 1,
            "cpp.enable_loop_tail_vec": False,  # masked loads are slower than scalar ones
            "cpp.enable_floating_point_contract_flag": "fast",
            "realize_acc_reads_threshold": 6,
            "realize_opcount_threshold": 8,
            "realize_reads_threshold": 2,
        }
    loaded = len(PyCodeCache.modules)
    with torch.no_grad(), torch.random.fork_rng(), warnings.catch_warnings():
        for category in (DeprecationWarning, FutureWarning):  # the compiler's, about itself
            warnings.filterwarnings("ignore", category=category, module="torch")
        run = torch._inductor.compile(module, [t.detach() for t in examples], options)
    generated = PyCodeCache.modules[loaded:]
    if small and len(generated) == 1:
        outputs = len(module.graph.output_node().all_input_nodes)
        return _with_kept_buffers(generated[0], len(examples), outputs) or run
    return run


def _with_kept_buffers(
    generated: ModuleType, inputs: int, outputs: int
) -> Callable[..., Any] | None:
    """Inductor's wrapper, with its buffers and its views of them made once and for all.

    The wrapper is straight-line code. Making and freeing its several hundred buffers at each
    call took two thirds of a step. None if it does not take and give what the graph does.
    """
    tree = ast.parse(textwrap.dedent(inspect.getsource(generated.call)))
    function: Any = tree.body[0]
    taken, given = function.body[0].targets[0], function.body[-1].value
    if (len(getattr(taken, "elts", ())), len(getattr(given, "elts", ()))) != (inputs, outputs):
        return None
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assignments = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    scope, kept, body = (
        dict(vars(generated)),
        {"empty_strided_cpu", "reinterpret_tensor", "torch"},
        [],
    )
    for statement in function.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Name() | ast.Call(ast.Name()) as value) if (
                assignments[name] == 1
                and kept.issuperset(n.id for n in ast.walk(value) if isinstance(n, ast.Name))
            ):
                scope[name] = eval(
                    compile(ast.Expression(value), generated.__name__, "eval"), scope
                )
                kept.add(name)
            case ast.Delete([ast.Name(name)]) if name in kept:
                pass
            case _:
                body.append(statement)
    function.body = body
    exec(compile(tree, generated.__name__, "exec"), scope)
    call = MethodType(scope[function.name], generated.call.__self__)
    # The outputs lie in the kept buffers.
    return lambda *tensors: [output.clone() for output in call(list(tensors))]
