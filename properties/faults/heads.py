"""Run the attention model on each head of a case."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults.model import BY_SLOT, HeadModel, Walk
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import MAPS, TENSORS

Tensors = dict[str, Floats]


class Run(NamedTuple):
    fault: Fault | None = None
    walk: Walk = BY_SLOT
    backward_only: bool = False  # the fault spares the forward
    eager: bool = False

    def stage(self, name: str, value: Any, at: Any) -> Any:
        return self.fault.change(value, at) if self.fault and self.fault.stage == name else value


def run_heads(case: Case, run: Run, kind: type[HeadModel] = HeadModel) -> Tensors:
    """out and lse, and with a grad_out also dq, dk and dv. They are not yet rounded."""
    tensors = _zeros(case, TENSORS if case.grad_out is not None else TENSORS[:2])
    tensors["lse"][:] = -np.inf

    def forward_of(head: HeadModel) -> HeadModel:
        if run.backward_only:
            return kind(case, head.span, head.number, None, run.walk, run.eager)
        return head

    for _, heads in _groups(case, run, kind):
        _attend(tensors, heads, forward_of)
    return tensors


def run_pooling(case: Case, run: Run) -> Tensors:
    tensors = _zeros(case, MAPS)
    for sequence, (head,) in _groups(case, run, HeadModel):
        _pool(tensors, head, sequence)
    return tensors


def _zeros(case: Case, names: tuple[str, ...]) -> Tensors:
    return {name: np.zeros(case.shape_of(name), np.float32) for name in names}


def _groups(case: Case, run: Run, kind: type[HeadModel]) -> Iterator[tuple[int, list[HeadModel]]]:
    """A sequence's number, and the heads that share one of its KV heads."""
    lists = case.list_heads // case.kv_heads
    for sequence, span in enumerate(case.sequences()):
        for kv_head in range(case.kv_heads if span.q_len and span.k_len else 0):
            own = range(kv_head * lists, (kv_head + 1) * lists)
            yield sequence, [kind(case, span, n, run.fault, run.walk, run.eager) for n in own]


def _attend(
    tensors: Tensors, heads: list[HeadModel], forward_of: Callable[[HeadModel], HeadModel]
) -> None:
    """`heads` share one KV head."""
    span, shares = heads[0].span, []
    for head in heads:
        ahead = forward_of(head)
        ahead.forward()
        by_row = {"out": ahead.out, "lse": ahead.lse[..., 0]}
        if "dq" in tensors:
            by_row["dq"], *of_keys = head.backward(ahead.out, ahead.lse)
            shares.append(of_keys)
        for name, values in by_row.items():
            tensors[name][span.queries][:, head.heads] = values.swapaxes(0, 1)
    for name, by_head in zip(("dk", "dv"), zip(*shares, strict=True), strict=False):
        summed = heads[0].stage("shares", np.concatenate(by_head)).sum(axis=0)
        tensors[name][span.keys, heads[0].own_head] = summed[: span.k_len]


def _pool(tensors: Tensors, head: HeadModel, sequence: int) -> None:
    pool1d, pool2d, target = head.pool()
    tokens, blocks = head.span.queries, pool1d.shape[2]
    tensors["pool1d"][tokens, head.heads, :blocks] = pool1d.swapaxes(0, 1)
    rows = tensors["pool2d"][sequence * head.case.most_blocks :]
    rows[:blocks, head.heads, :blocks] = pool2d.swapaxes(0, 1)
    tensors["target"][tokens, head.own_head, :blocks] = target
