"""A dense numpy attention kernel in named stages, any one of which a fault can change."""

from typing import Any, NamedTuple

import numpy as np

from sparsecheck.oracle.logits import form_logits
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.span import Span
from sparsecheck.spec.styles import Style


class Walk(NamedTuple):
    """How an online softmax visits the keys."""

    ascending: bool = False  # by block id; otherwise by slot
    tile: int | None = None  # keys at a time, if fewer than a block


BY_SLOT = Walk()


class HeadModel:
    """The G query heads that share a selection in one sequence. Keys run to whole blocks, K in all.

    ids: [Tq, S]; counts, last_key: [Tq]; copies: [Tq, K]; q: [G, Tq, D]; k: [K, D]; v: [K, Dv];
    unmasked, logits, p, ds: [G, Tq, K]; largest, total, lse, delta: [G, Tq, 1];
    out: [G, Tq, Dv]; dk and dv, before the group is summed: [G, K, channels].
    """

    def __init__(
        self, case: Case, span: Span, number: int, fault: Fault | None, walk: Walk, eager: bool
    ) -> None:
        self.case, self.span, self.fault, self.walk, self._eager = case, span, fault, walk, eager
        self.size = case.selection.block_size
        self.keys = np.arange(-(-span.k_len // self.size) * self.size)
        self.slots = np.arange(case.width)
        self.number, self.own_head = number, number * case.kv_heads // case.list_heads
        self.members = np.arange(case.heads).reshape(case.list_heads, -1)[number] % case.group
        self._select()
        self._load(self.own_head)

    def stage(self, name: str, value: Any) -> Any:
        return self.fault.change(value, self) if self.fault and self.fault.stage == name else value

    def _select(self) -> None:
        case, span = self.case, self.span
        offset = span.k_len - span.q_len if case.conventions.alignment == "bottom-right" else 0
        self.position = self.stage("position", np.arange(span.q_len) + offset)
        last_key = self.position if case.causal else np.full(span.q_len, len(self.keys))
        self.last_key = self.stage("last_key", last_key)
        tokens = np.arange(span.queries.start, span.queries.stop)
        if case.has_lists:
            self.ids = self._read_lists(self.stage("tokens", tokens))
        else:
            rows, head = self.stage("mask_rows", tokens), self.stage("mask_head", self.number)
            self.ids = case.selection.indices[rows, head]
        self.origin = self.stage("origin", span.origin)
        block_of_key = (self.origin + self.keys) // self.size
        self.named = _times_named(self.ids, block_of_key[-1] + 1)
        blocks = self.named if case.conventions.duplicates == "twice" else self.named > 0
        self.selected = self.stage("blocks", blocks)[:, block_of_key]
        self.exists = self.stage("exists", self.keys < span.k_len)
        visible = self.exists & (self.keys <= self.last_key[:, None]) & self.pattern()
        self.copies = self.stage("copies", self.selected * visible)

    def pattern(self) -> Any:
        """[Tq, K]: what an operator allows beside its selection and causality."""
        return True

    def _read_lists(self, tokens: Integers) -> Integers:
        case, selection = self.case, self.case.selection
        head = self.stage("list_head", self.number)
        counts = case.width if selection.counts is None else selection.counts
        counts = np.broadcast_to(np.minimum(counts, case.width), selection.indices.shape[:2])
        self.counts = self.stage("counts", counts[self.stage("count_rows", tokens), head])
        ids = self.stage("ids", selection.indices[self.stage("list_rows", tokens), head])
        return np.where(self.slots < self.counts[:, None], ids, -1)

    def _load(self, kv_head: int) -> None:
        case, span = self.case, self.span
        self.heads = self.stage("heads", kv_head * case.group + self.members)
        rows = np.minimum(self.stage("key_start", span.keys.start) + self.keys, len(case.k) - 1)
        loaded = self.stage("loaded", self.copies.any(axis=0) & (self.keys < span.k_len))[:, None]
        source = self.stage("kv_head", kv_head)
        self.k, self.v = (np.where(loaded, x[rows, source], 0) for x in (case.k, case.v))
        self.q = self.stage("q", case.q[span.queries][:, self.heads].swapaxes(0, 1))
        self.scale = np.float32(self.stage("scale", case.scale))
        self.unmasked = self.formed(case.rounding.style_for(span.q_len) or Style())
        masked = np.where(self.copies > 0, self.unmasked, np.float32(-np.inf))
        self.logits = self.stage("logits", masked)

    def formed(self, style: Style) -> Floats:
        """The logits [G, Tq, K] of a kernel of that style."""
        if self._eager or style == Style():
            return self._narrow(self._narrow(self.q @ self.k.T) * self.scale)
        q, k = self.q.reshape(-1, self.q.shape[-1]).astype(np.float64), self.k.astype(np.float64)
        scale = self.case.scale if self.scale == np.float32(self.case.scale) else float(self.scale)
        logits = form_logits(q, k, scale, style, self.case.precision, None).values
        return logits.astype(np.float32).reshape(*self.q.shape[:2], -1)

    def _narrow(self, values: Floats) -> Floats:
        """Eager PyTorch rounds every intermediate to the dtype."""
        return self.case.precision.round(values) if self._eager else values

    def forward(self) -> None:
        largest = self.logits.max(axis=2, keepdims=True, initial=-np.inf)
        self.largest = self.stage("largest", np.where(np.isinf(largest), 0, largest))
        self.weights = (self.copies * np.exp(self.logits - self.largest)).astype(np.float32)
        self.total = self.stage("total", self.weights.sum(axis=2, keepdims=True))
        self.empty = ~self.copies.any(axis=1)[:, None]
        self.divisor = np.where(self.empty, 1, self.total)
        numerator = self.stage("weights", self.weights)
        if self._eager:
            out = self._narrow(numerator / self.divisor) @ self.v
        else:
            out = self.case.precision.round(numerator) @ self.v / self.divisor
        self.out = self.stage("out", out)
        self.lse = self.stage("lse", self.largest + np.log(self.total))

    def backward(self, out: Floats, lse: Floats) -> tuple[Floats, Floats, Floats]:
        assert self.case.grad_out is not None
        self.grad_out = self.case.grad_out[self.span.queries][:, self.heads].swapaxes(0, 1)
        exponent = np.where(self.copies > 0, self.logits - self.stage("stored_lse", lse), -np.inf)
        self.p = self._narrow(self.stage("p", (self.copies * np.exp(exponent)).astype(np.float32)))
        self.saved_out = out
        delta = self.stage("delta", (self.grad_out * out).sum(axis=2, keepdims=True))
        ds = self._narrow(self.p * (self._narrow(self.grad_out @ self.v.T) - delta))
        dq = self.stage("dq", self.scale * (ds @ self.k))
        dk = self.stage("dk", self.scale * (ds.swapaxes(1, 2) @ self.q))
        dv = self.p.swapaxes(1, 2) @ self.grad_out
        return dq, dk, dv

    def pool(self) -> tuple[Floats, Floats, Floats]:
        """pool1d [G, Tq, blocks], pool2d [G, blocks, blocks] and the target [Tq, blocks]."""
        self.forward()
        self.p, starts = self.weights / self.total, self.keys[:: self.size]
        pooled = self.stage("pool1d", np.maximum.reduceat(self.p, starts, axis=2))
        self.pooled = self._narrow(pooled)
        tiles = self.stage("tiles", np.maximum.reduceat(self.pooled, starts, axis=1))
        group = self.stage("group", self.pooled.max(axis=0))
        return (
            self.pooled,
            self.stage("pool2d", _normalised(tiles)),
            self.stage("target", _normalised(group)),
        )

    def running_maxima(self) -> tuple[Floats, Floats]:
        """For each key [G, Tq, K]: the maximum of its tile, and of all tiles visited so far."""
        within = self.keys % self.size % (self.walk.tile or self.size)
        starts, tile_of_key = np.flatnonzero(within == 0), np.cumsum(within == 0) - 1
        own = np.maximum.reduceat(self.logits, starts, axis=2)
        slot = (self.ids[..., None] == (self.origin + starts) // self.size).argmax(axis=1)
        order = (slot * (not self.walk.ascending)).argsort(axis=1, kind="stable")[None]
        so_far = np.maximum.accumulate(np.take_along_axis(own, order, axis=2), axis=2)
        so_far = np.take_along_axis(so_far, order.argsort(axis=2), axis=2)
        return own[..., tile_of_key], so_far[..., tile_of_key]


def _times_named(ids: Integers, blocks: int) -> Integers:
    """[Tq, S] as [Tq, blocks]."""
    rows, slots = np.nonzero((ids >= 0) & (ids < blocks))
    counts = np.bincount(rows * blocks + ids[rows, slots], minlength=len(ids) * blocks)
    return counts.reshape(len(ids), blocks)


def _normalised(rows: Floats) -> Floats:
    shares: Floats = rows / (rows.sum(axis=-1, keepdims=True) + np.float32(1e-6))
    return shares
