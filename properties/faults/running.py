"""Run the model over a whole case."""

from collections.abc import Callable

import numpy as np

from sparsecheck.properties.faults.model import BY_SLOT, Head, Walk
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.operators import GRADIENTS

Tensors = dict[str, Floats]


def run_model(
    case: Case,
    fault: Fault | None = None,
    *,
    walk: Walk = BY_SLOT,
    backward_only: bool = False,
    eager: bool = False,
) -> Tensors:
    """With gradients if the case has a grad_out. `backward_only` spares the forward."""
    names = [n for n in case.operator.tensors if case.grad_out is not None or n not in GRADIENTS]
    tensors: Tensors = {
        name: np.full(case.shape_of(name), -np.inf if name == "lse" else 0, np.float32)
        for name in names
    }
    lists = case.list_heads // case.kv_heads
    with np.errstate(all="ignore"):
        for sequence, span in enumerate(case.sequences()):
            for kv_head in range(case.kv_heads if span.q_len and span.k_len else 0):
                own = range(kv_head * lists, (kv_head + 1) * lists)
                heads = [Head(case, span, number, fault, walk, eager) for number in own]
                if not case.operator.attends:
                    _pool(tensors, heads[0], sequence)
                elif backward_only:
                    _attend(
                        tensors, heads, lambda h: Head(case, h.span, h.number, None, walk, eager)
                    )
                else:
                    _attend(tensors, heads, lambda head: head)
        return {n: t if n == "lse" else case.precision.round(t) for n, t in tensors.items()}


def _attend(tensors: Tensors, heads: list[Head], forward_of: Callable[[Head], Head]) -> None:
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


def _pool(tensors: Tensors, head: Head, sequence: int) -> None:
    pool1d, pool2d, target = head.pool()
    tokens, blocks = head.span.queries, pool1d.shape[2]
    tensors["pool1d"][tokens, head.heads, :blocks] = pool1d.swapaxes(0, 1)
    rows = tensors["pool2d"][sequence * head.case.most_blocks :]
    rows[:blocks, head.heads, :blocks] = pool2d.swapaxes(0, 1)
    tensors["target"][tokens, head.own_head, :blocks] = target
