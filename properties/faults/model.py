"""A dense numpy attention kernel in named stages, any one of which a fault can change."""

import numpy as np

from sparsecheck.oracle.logits import form_logits
from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.registry import Fault
from sparsecheck.properties.faults.score_model import ScoreModel
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.properties.faults.walks import Running, Walk, running
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.span import Span
from sparsecheck.spec.styles import Style


class HeadModel(ScoreModel):
    """The G query heads that share a selection in one sequence.

    q: [G, Tq, D]; k: [K, D]; v: [K, Dv]; unmasked, logits, p, ds: [G, Tq, K];
    largest, total, lse, delta: [G, Tq, 1]; out: [G, Tq, Dv];
    dk and dv, before the group is summed: [G, K, channels].
    """

    def __init__(
        self, case: Case, span: Span, number: int, fault: Fault | None, walk: Walk, eager: bool
    ) -> None:
        self.walk, self._eager = walk, eager
        super().__init__(case, span, number, fault)
        problem = self.problem
        heads = np.arange(problem.heads).reshape(problem.list_heads, -1)[number]
        self.members = heads % problem.group
        self._load(self.own_head)

    def _load(self, kv_head: int) -> None:
        problem, span = self.problem, self.span
        self.heads = self.stage("heads", kv_head * problem.group + self.members)
        rows = self.stage("key_start", span.keys.start) + self.stage("read_keys", self.keys)
        rows = np.minimum(rows, problem.keys - 1)
        loaded = self.stage("loaded", self.copies.any(axis=0) & (self.keys < span.k_len))[:, None]
        source = self.stage("kv_head", kv_head)
        self.rows, self.source = rows, source
        self.k, self.v = self.stage("kv", [np.where(loaded, self._read(name), 0) for name in "kv"])
        self.q = self.stage("q", problem.q[span.queries][:, self.heads].swapaxes(0, 1))
        self.scale = np.float32(self.stage("scale", problem.scale))
        plain = self.formed(self.case.rounding.style_for(span.q_len) or Style())
        self.unmasked = self.scored(self.stage("products", plain))
        self.visible = self.stage("visible", (self.copies > 0) & ~self.hidden)
        self.logits = self.stage(
            "logits", np.where(self.visible, self.unmasked, np.float32(-np.inf))
        )

    def _read(self, name: str) -> Floats:
        """[K, channels]. Only a fault in finding a key has the cache laid out."""
        values, cache = getattr(self.problem, name), self.case.layout.cache
        if cache and self.fault and any(map(self.fault.strikes, ("places", "padding"))):
            k_lens = self.problem.k_lens
            table = cache.block_table(k_lens) if cache.kind == "paged" else None
            pages, places = self.stage(
                "places", [x[self.rows] for x in cache.places(k_lens, table)]
            )
            places = places + self.padding - self.span.origin
            held = cache.holding(values, k_lens, self.case.layout.fill)
            values = held[pages % held.shape[0], places % held.shape[1], self.source]
        else:
            values = values[self.rows, self.source]
        read: Floats = self.stage(name, values).astype(np.float32)
        return read

    def formed(self, style: Style) -> Floats:
        """The logits [G, Tq, K] of a kernel of that style."""
        if self._eager or style == Style():
            return self._narrow(self._narrow(self.q @ self.k.T) * self.scale)
        q, k = self.q.reshape(-1, self.q.shape[-1]).astype(np.float64), self.k.astype(np.float64)
        scale = (
            self.problem.scale
            if self.scale == np.float32(self.problem.scale)
            else float(self.scale)
        )
        logits = form_logits(q, k, scale, style, self.problem.precision, None).values
        return logits.astype(np.float32).reshape(*self.q.shape[:2], -1)

    def _narrow(self, values: Floats) -> Floats:
        """Eager PyTorch rounds every intermediate to the dtype."""
        return self.problem.precision.round(values) if self._eager else values

    def forward(self) -> None:
        largest = self.logits.max(axis=2, keepdims=True, initial=-np.inf)
        self.largest = self.stage("largest", np.where(np.isinf(largest), 0, largest))
        terms = self.stage("terms", np.exp(self.logits - self.largest))
        self.weights = (self.copies * terms).astype(np.float32)
        summed = self.stage("summed", self.weights).sum(axis=2, keepdims=True)
        self.total = self.stage("total", summed)
        self.empty = ~self.visible.any(axis=2, keepdims=True)
        self.divisor = np.where(self.empty, 1, self.stage("divisor", self.total))
        numerator = self.stage("weights", self.weights)
        if self.fault and self.fault.strikes("normalised"):
            numerator = self.stage("normalised", numerator / self.divisor) * self.divisor
        if self._eager:
            out = self._narrow(numerator / self.divisor) @ self.v
        else:
            out = self.problem.precision.round(numerator) @ self.v / self.divisor
        self.out = self.stage("out", out)
        self.lse = self.stage("lse", self.largest + np.log(self.total))
        self.out, self.lse = self.stage("attended", (self.out, self.lse))

    def backward(
        self, out: Floats, lse: Floats, misread: Floats, misread_do: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The last two are how far the dO · out and the dO that it loads lie from its own."""
        assert self.problem.grad_out is not None
        self.saved = out, lse, misread, misread_do
        own = self.problem.grad_out[self.span.queries][:, self.heads].swapaxes(0, 1)
        self.grad_out = own + misread_do
        if self.problem.sinks is not None:
            lse = self.stage("lse_with_sink", lse)
        exponent = np.where(self.visible, self.logits - self.stage("stored_lse", lse), -np.inf)
        self.p = self._narrow(self.stage("p", (self.copies * np.exp(exponent)).astype(np.float32)))
        self.saved_out = out
        terms = own * out * self.covered("delta_channels", out.shape[2])
        delta = self.stage("delta", terms.sum(axis=2, keepdims=True) + misread)
        if self.problem.grad_lse is not None:
            of_lse = self.problem.grad_lse[self.span.queries][:, self.heads].T[..., None]
            delta = delta - self.stage("grad_lse", of_lse)
        self.dp, self.delta = self.stage("dp", self._narrow(self.grad_out @ self.v.T)), delta
        ds = self.stage("ds", self._narrow(self.p * (self.dp - delta)))
        self.dbias, self.ds = self.stage("dbias", ds), ds * self.slope
        dq = self.stage("dq", self.scale * (self.ds @ self.k))
        dk = self.stage("dk", self.scale * (self.ds.swapaxes(1, 2) @ self.q))
        dv = self.stage("dv", self.p.swapaxes(1, 2) @ self.grad_out)
        dq, dk, dv = self.stage("gradients", (dq, dk, dv))
        return dq, dk, dv

    def pool_keys(self) -> Floats:
        """pool1d [G, Tq, blocks]."""
        self.forward()
        self.p = self.stage("pooled_p", self.weights / self.divisor)
        keys = self.covered("pooled_keys", self.size, len(self.keys))
        maxima = np.maximum.reduceat(self.p * keys, self.keys[:: self.size], axis=2)
        return self._narrow(self.stage("pool1d", maxima))

    def pool_rows(self, pooled: Floats) -> tuple[Floats, Floats]:
        """pool2d [G, blocks, blocks] and the target [Tq, blocks], of the pool1d that it reads."""
        self.pooled, starts = pooled, self.keys[:: self.size]
        tokens = self.covered("pooled_tokens", self.size, self.span.q_len)[:, None]
        tiles = self.stage("tiles", np.maximum.reduceat(self.pooled * tokens, starts, axis=1))
        heads = self.covered("pooled_heads", len(self.heads))[:, None, None]
        group = self.stage("group", (self.pooled * heads).max(axis=0))
        summed = self.covered("summed_blocks", self.problem.most_blocks, len(starts))
        return (
            self.stage("pool2d", self._normalised(tiles, summed)),
            self.stage("target", self._normalised(group, summed)),
        )

    def _normalised(self, rows: Floats, summed: Flags) -> Floats:
        sums = self.stage("row_sums", (rows * summed).sum(axis=-1, keepdims=True))
        shares: Floats = rows / (sums + np.float32(1e-6))
        return shares

    def covered(self, loop: str, extent: int, count: int | None = None) -> Flags:
        """[count or extent]. The loop starts again after each `extent`."""
        axis = Axis(np.arange(count or extent) % extent, extent, self.problem)
        return covered(self.fault, loop, axis)

    def running_maxima(self) -> Running:
        return running(self.logits, self.walk.steps(self))
