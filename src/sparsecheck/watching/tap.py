"""Overhear the gradients that enter and leave one call, without changing autograd's graph.

An input's `.grad` also holds what its other users gave it, and an alias of it would change the
order of that sum. So hooks lie on the call's own nodes, at each edge that leaves them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]  # a node of the graph, and which of its inputs
Grads = tuple[Tensor | None, ...]


class Entrance:
    """Where a call's inputs lie in the graph. It is taken before the call."""

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self.names: dict[Edge, list[str]] = defaultdict(list)  # one tensor may be q, k and v
        for name, tensor in inputs.items():
            self.names[_edge_of(tensor)].append(name)
        self.first_node: int = torch._C._autograd._get_sequence_nr()


class Tap:
    """Only the hooks hold it, so it lives as long as the graph. It hears one backward pass."""

    def __init__(
        self,
        entrance: Entrance,
        outputs: Mapping[str, Tensor],
        keep: Callable[[str, Tensor], Tensor | None],
        on_end: Callable[["Tap"], None],
    ) -> None:
        self.inputs = list(entrance.names.values())
        self.arrived: dict[str, Tensor] = {}  # at each output, from all its users
        # What the call's nodes sent to each input, and to each output that another is made from.
        self.sent: dict[str, list[Tensor]] = defaultdict(list)
        self.is_closed = True  # no edge leads to a tensor that is not an input
        self.is_whole = False  # the pass wanted every gradient, so one that is absent is zero
        self._keep, self._on_end, self._has_begun = keep, on_end, False
        ends = {_edge_of(tensor): name for name, tensor in outputs.items()}
        names = ends | {edge: names[0] for edge, names in entrance.names.items()}
        self._hooks = [
            node.register_prehook(functools.partial(self._arrive, name, slot))
            for (node, slot), name in ends.items()
        ]
        waiting = [node for node, _ in ends.keys() - entrance.names.keys()]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            edges = [(slot, edge) for slot, edge in enumerate(node.next_functions) if edge[0]]
            if slots := {slot: names[edge] for slot, edge in edges if edge in names}:
                self._hooks.append(node.register_hook(functools.partial(self._send, slots)))
            for child in {edge[0] for _, edge in edges if edge not in entrance.names} - seen:
                seen.add(child)
                if hasattr(child, "variable") or child._sequence_nr() < entrance.first_node:
                    self.is_closed = False
                else:
                    waiting.append(child)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _arrive(self, name: str, slot: int, grads: Grads) -> None:
        if (kept := self._kept(name, grads[slot])) is not None:
            self.arrived[name] = kept

    def _send(self, slots: dict[int, str], grads: Grads, _: Grads) -> None:
        for slot, name in slots.items():
            if (kept := self._kept(name, grads[slot])) is not None:
                self.sent[name].append(kept)

    def _kept(self, name: str, grad: Tensor | None) -> Tensor | None:
        if not self._has_begun:
            self._has_begun, self.is_whole = True, torch.autograd._is_checkpoint_valid()
            torch.autograd.Variable._execution_engine.queue_callback(self._end)
        return None if grad is None else self._keep(name, grad)

    def _end(self) -> None:
        self.remove()
        self._on_end(self)


def _edge_of(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr
