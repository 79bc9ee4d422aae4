"""A recording made callable, by Python or as native code."""

from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from pyro_snf.compile.batching import first_line
from pyro_snf.compile.interpreted import tune_for_python
from pyro_snf.compile.native import compile_natively
from pyro_snf.compile.record import CaptureError, Recording, is_random
from pyro_snf.compile.repeats import distinct_operations
from pyro_snf.compile.simplify import simplify, work
from pyro_snf.seeding import generator_states, restore_generators

aten = torch.ops.aten
_LAYOUT = attrgetter("shape", "dtype", "requires_grad", "_backward_hooks")


class Graph:
    """Repeats a recorded call on new inputs. Native code may overwrite what it gave before.

    :param fold_data: compute once what depends only on tensors that need no gradient.
    :param native: compile with Inductor.
    """

    def __init__(
        self, recording: Recording, inputs: Sequence[Tensor], *, fold_data: bool, native: bool
    ) -> None:
        externals = recording.externals
        data = {node: t for node, t in externals.items() if fold_data and not t.requires_grad}
        self._externals = list(externals.values())
        self._folded = [t for t in data.values() if not t.is_inference()]
        self._state = self._tensor_state()
        simplify(recording, data)
        self.work, self.native, self._recording = work(recording), native, recording

        self._template = [None if isinstance(x, fx.Node) else x for x in recording.outputs]
        self._slots = [i for i, x in enumerate(recording.outputs) if isinstance(x, fx.Node)]
        self._checked = [where for _, where in recording.checks]
        self._written = [t for node, t in externals.items() if node in recording.mutated]
        self._random = any(is_random(node.target) for node in recording.graph.nodes)
        self._proven = False
        _close(recording)
        if not native:
            tune_for_python(recording)
        held = {**recording.externals, **recording.constants}
        self._held = list(held.values())
        given = dict(zip(recording.inputs, inputs, strict=True)) | held
        self._run = compile_natively(recording, given) if native else _as_python(recording, given)

    @cached_property
    def distinct_operations(self) -> int:
        """About how many operations the compiler would be given, as repeats count once."""
        return distinct_operations(self._recording)

    def _tensor_state(self) -> list[Any]:
        layouts = list(map(_LAYOUT, self._externals)), list(map(Tensor.stride, self._externals))
        return [layouts, [(t._version, t.data_ptr()) for t in self._folded]]

    def is_current(self) -> bool:
        """Whether the tensors that the graph holds are still what it took them for."""
        return self._tensor_state() == self._state

    def __call__(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Raises CaptureError, having undone its effects, if the graph cannot serve this call."""
        random_state = generator_states() if self._random else ()
        with torch.set_grad_enabled(False):
            at_risk = self._written if self._checked or not self._proven else ()
            backups = [tensor.clone() for tensor in at_risk]
            try:
                values = self._checked_run(inputs)
            except CaptureError:
                restore_generators(random_state)
                for tensor, backup in zip(at_risk, backups, strict=True):
                    tensor.copy_(backup)
                raise
        self._proven = True
        result = list(self._template)
        for slot, value in zip(self._slots, values, strict=False):
            result[slot] = value
        return result

    def gives(
        self, expected: Sequence[Any], inputs: Sequence[Tensor], states: list[Tensor]
    ) -> bool:
        """Whether it repeats the call that was recorded from these states of the generators.

        This finds a compiler's faults, and not its rounding. A call that writes is not repeated.
        """
        if self._written or self._recording.mutated.intersection(self._recording.inputs):
            return True
        with torch.random.fork_rng():
            restore_generators(states)
            found = self(inputs)
        pairs = [
            [x[slot].double().nan_to_num(0, 0, 0) for x in (found, expected)]
            for slot in self._slots
        ]
        floor = 1e-4 * max((float(wanted.norm()) for _, wanted in pairs), default=0)
        return all((x - wanted).norm() <= 0.1 * wanted.norm() + floor for x, wanted in pairs)

    def _checked_run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        try:
            values = self._run(*inputs, *self._held)
        except (IndexError, RuntimeError) as error:
            if isinstance(error, torch.linalg.LinAlgError) and not self._checked:
                raise
            # If the fault is the user's, their own code will raise it in its usual form.
            raise CaptureError(f"its graph fails with {first_line(error)}") from error
        if self._checked and not all(passed := values[-1].tolist()):
            where = self._checked[passed.index(False)]
            raise CaptureError(f"{where} reads the value of a tensor that changes")
        return values


def _as_python(recording: Recording, given: dict[fx.Node, Tensor]) -> Callable[..., Any]:
    for node in reversed(given):
        first = next(iter(recording.graph.nodes))
        if first is not node:
            first.prepend(node)
    return fx.GraphModule({}, recording.graph).forward


def _close(recording: Recording) -> None:
    """Add the output node: each tensor in memory of its own, then the checks."""
    graph, outputs = recording.graph, []
    taken = {node for node in graph.nodes if node.op == "placeholder"}
    for node in recording.outputs:
        if isinstance(node, fx.Node):
            if node in taken or node.meta["root"] is not node:
                node = graph.call_function(aten.clone.default, (node,))
            taken.add(node)
            outputs.append(node)
    if recording.checks:
        checks = [node for node, _ in recording.checks]
        outputs.append(graph.call_function(aten.stack.default, (checks,)))
    graph.output(tuple(outputs))
