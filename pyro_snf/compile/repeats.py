"""Where a graph repeats itself, as the steps of a chain and their gradients do."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.node import map_arg

from pyro_snf.compile.layout import RESHAPES, strided
from pyro_snf.compile.record import Recording

aten = torch.ops.aten

_FREE = {*RESHAPES, strided, aten.expand.default, aten.permute.default, aten.t.default}
#: A shorter period is doubled up, so that the calls between its repeats cost little.
_SHORTEST = 32
#: Fewer operations than this compile in less time than one more run of the compiler takes.
_WORTHWHILE = 100
#: The periods tried are the commonest distances between equal runs of this many operations.
_RUN, _PERIODS = 8, 32


def is_free(node: fx.Node, recording: Recording) -> bool:
    """Whether the node is a view that can be made again wherever it is needed."""
    return node.target in _FREE and recording.is_pure(node)


def stretches(recording: Recording) -> list[list[fx.Node]]:
    """The graph's operations in order, without the free ones, cut between repeats."""
    nodes = [n for n in recording.graph.nodes if n.op == "call_function"]
    nodes = [n for n in nodes if not is_free(n, recording)]
    if any("as_strided" in str(node.target) for node in nodes):  # a cut changes the layout
        return [nodes]
    starts = [i for i, node in enumerate(nodes) if node.target is not operator.getitem]
    codes: dict[Hashable, int] = {}
    recorded = [i for i in starts if nodes[i].meta]  # not the copies of the outputs
    tokens = np.array([codes.setdefault(_token(nodes[i]), len(codes)) for i in recorded])
    cuts = {starts[i] for i in _cuts(tokens) if i < len(starts)} - _while_written(nodes, recording)
    return [nodes[a:b] for a, b in pairwise(sorted({0, *cuts, len(nodes)}))]


def distinct_operations(recording: Recording) -> int:
    """The operations in one of each stretch, with those of nested graphs."""
    distinct = {tuple(map(_token, nodes)): nodes for nodes in stretches(recording)}
    nested = (node.meta.get("nested") for nodes in distinct.values() for node in nodes)
    return sum(graph.distinct_operations if graph else 1 for graph in nested)


def _token(node: fx.Node) -> Hashable:
    """What a node does, whatever it does it to."""
    arguments = repr(map_arg((node.args, node.kwargs), lambda _: ()))
    return node.target, arguments, node.meta.get("shape"), node.meta.get("dtype")


def _cuts(tokens: np.ndarray) -> Iterator[int]:
    """The ends of each repeat in the run that saves the most, and so on to either side of it."""
    pending = [(0, len(tokens))]
    while pending:
        low, high = pending.pop()
        part = tokens[low:high]
        runs = (_longest_run(part, period) for period in _likely_periods(part))
        saved, _, start, period = max(runs, default=(0, 0, 0, 0))
        if saved >= _WORTHWHILE:
            start, stop = low + start, low + start + saved + period
            yield from range(start, stop + 1, period)
            pending += [(low, start), (stop, high)]


def _likely_periods(tokens: np.ndarray) -> set[int]:
    seen: dict[bytes, int] = {}
    distances: Counter[int] = Counter()
    for index in range(len(tokens) - _RUN):
        run = tokens[index : index + _RUN].tobytes()
        if run in seen:
            distances[index - seen[run]] += 1
        seen[run] = index
    return {d * -(-_SHORTEST // d) for d, _ in distances.most_common(_PERIODS)}


def _longest_run(tokens: np.ndarray, period: int) -> tuple[int, int, int, int]:
    """The operations that it saves, a preference for short periods, its start and its period."""
    breaks = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
    longest = int(np.diff(breaks).argmax())
    length = int(breaks[longest + 1] - breaks[longest]) - 1
    return length - length % period, -period, int(breaks[longest]), period


def _while_written(nodes: list[fx.Node], recording: Recording) -> set[int]:
    """The places where a cut would copy memory that is still to be written or viewed."""
    first: dict[Any, int] = {}
    last: dict[Any, int] = {}
    for index, node in enumerate(nodes if recording.mutated else ()):
        for other in (node, *node.all_input_nodes):
            if (root := other.meta.get("root")) in recording.mutated:
                first.setdefault(root, index)
                if other is node or node.meta.get("impure"):
                    last[root] = index
    return {index for root in last for index in range(first[root] + 1, last[root] + 1)}
