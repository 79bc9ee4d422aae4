"""A graph as a sequence of calls to smaller ones, in which each repeat is the same function."""

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from pyro_snf.compile.record import Recording
from pyro_snf.compile.repeats import is_free

aten = torch.ops.aten

#: Compiles a graph for inputs like these. Gives a maker of functions that share no outputs.
Compiler = Callable[[fx.GraphModule, list[Tensor]], Callable[[], Callable[..., Any]]]


class _Segment:
    """Some consecutive operations, with the views that they need."""

    def __init__(self, own: list[fx.Node], recording: Recording, examples: dict[fx.Node, Tensor]):
        self.own, self.recording, self.examples = own, recording, examples
        self.inputs: list[fx.Node] = []
        self.nodes: list[fx.Node] = []
        self._places: dict[fx.Node, tuple[str, int]] = {}
        self._code: list[Hashable] = []
        for node in own:
            self._add(node)
        #: Equal for segments that one function can stand for.
        self.key = tuple(self._code), tuple(map(self._layout, self.inputs))

    def _add(self, node: fx.Node) -> None:
        self._code.append((node.target, repr(map_arg((node.args, node.kwargs), self._place))))
        self._places[node] = "node", len(self.nodes)
        self.nodes.append(node)

    def _place(self, node: fx.Node) -> Any:
        if node not in self._places:
            if is_free(node, self.recording):
                self._add(node)
            else:
                self._places[node] = "input", len(self.inputs)
                self.inputs.append(node)
        return self._places[node]

    def _layout(self, node: fx.Node) -> Hashable:
        given = self.examples.get(node)
        strides = None if given is None or given.is_contiguous() else given.stride()
        return *(node.meta[key] for key in ("shape", "dtype", "device")), strides


def in_segments(
    recording: Recording,
    stretches: list[list[fx.Node]],
    given: dict[fx.Node, Tensor],
    held: dict[fx.Node, Tensor],
    compiler: Compiler,
) -> Callable[..., Any]:
    """The graph as a function of the keys of ``given``, with each distinct stretch compiled.

    It holds the other placeholders' values. A call may overwrite what the last one gave.
    """
    examples = {node: x.detach() for node, x in (given | held).items()}
    segments = _joining_singles([_Segment(own, recording, examples) for own in stretches])
    results = recording.graph.output_node().all_input_nodes
    wanted = {*results, *(node for segment in segments for node in segment.inputs)}
    groups: dict[Hashable, list[_Segment]] = {}
    for segment in segments:
        groups.setdefault(segment.key, []).append(segment)
    functions = {key: _Function(group, wanted, compiler) for key, group in groups.items()}

    # As source, since a loop over the calls would take as long as small ones do.
    scope: dict[str, Any] = {node.name: x for node, x in held.items()}
    lines = []
    for index, segment in enumerate(segments):
        function = functions[segment.key]
        scope[f"call_{index}"] = function.make()
        taken = _names(segment.inputs[i] for i in function.inputs)
        made = _names(segment.nodes[i] for i in function.outputs)
        lines.append(f"[{made}] = call_{index}([{taken}])")
    lines.append(f"return [{_names(results)}]")
    exec("\n    ".join([f"def run({_names(given)}):", *lines]), scope)
    return scope["run"]


def _names(nodes: Any) -> str:
    return ", ".join(node.name for node in nodes)


def _joining_singles(segments: list[_Segment]) -> list[_Segment]:
    """A chain's first and last steps often differ from the rest, and then join their neighbours."""
    counts, joined = Counter(segment.key for segment in segments), []
    for single, group in groupby(segments, lambda segment: counts[segment.key] == 1):
        parts = list(group)
        if single and len(parts) > 1:
            own = [node for part in parts for node in part.own]
            parts = [_Segment(own, parts[0].recording, parts[0].examples)]
        joined += parts
    return joined


class _Function:
    """What a group of equal segments do. It gives each value that any of them must."""

    def __init__(self, group: list[_Segment], wanted: set[fx.Node], compiler: Compiler) -> None:
        first, graph = group[0], fx.Graph()
        recording = first.recording
        self.inputs: list[int] = []
        copies, examples, numbers = {}, [], {}
        for index, node in enumerate(first.inputs):
            values = {_number(segment.inputs[index], recording) for segment in group}
            if len(values) == 1 and None not in values:
                numbers[node] = recording.constants[node]  # the compiler writes these into its code
                continue
            copies[node] = graph.placeholder(f"input{index}")
            self.inputs.append(index)
            examples.append(first.examples[node] if node in first.examples else _blank(node))
        for node, value in numbers.items():
            options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
            copies[node] = graph.call_function(aten.full.default, ([], value.item()), options)
        for node in first.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        self.outputs = [
            index
            for index, node in enumerate(first.nodes)
            if not is_free(node, recording)
            and any(segment.nodes[index] in wanted or _must_run(node) for segment in group)
        ]
        dense: dict[str, Any] = {"memory_format": torch.contiguous_format}
        ends = (copies[first.nodes[index]] for index in self.outputs)
        graph.output(tuple(graph.call_function(aten.clone.default, (x,), dense) for x in ends))
        self.make = compiler(fx.GraphModule({}, graph), examples)


def _number(node: fx.Node, recording: Recording) -> str | None:
    value = recording.constants.get(node)
    return None if value is None or value.dim() else repr(value.item())


def _must_run(node: fx.Node) -> bool:
    """Whether only an effect keeps it in the graph: a draw, or a write to a buffer."""
    return not node.users and "shape" in node.meta


def _blank(node: fx.Node) -> Tensor:
    return torch.empty(node.meta["shape"], dtype=node.meta["dtype"], device=node.meta["device"])
