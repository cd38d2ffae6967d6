"""One KV head of one sequence: the truth of its tiles, and their sums for its keys."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.coherence import multiplicity
from sparsecheck.oracle.devices import Device
from sparsecheck.oracle.head_plan import HeadPlan, place_of
from sparsecheck.oracle.key_sums import KeySums, Shares, Tensors
from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.rounding import Sharing, accumulation_growth, sigmas_of, tile_errors
from sparsecheck.oracle.scores import TileScores
from sparsecheck.oracle.tiling import Batch, Tile
from sparsecheck.oracle.truth import Piece, Truth
from sparsecheck.spec.arrays import Flags, Floats, Integers, first_index
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.portable import add_at, cast, namespace, zeros_beside
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.styles import Rounding

_ROWS_AT_ONCE = 2**12  # of those that see no key


class Question(NamedTuple):
    """What is asked of every head."""

    problem: Attention
    rounding: Rounding
    sample: Sample | None
    precision: Precision
    k_doubt: Floats | None  # [key tokens, Hkv, D], how far the kernel's own keys may lie from k
    v_scale: float | None  # as in `Operands`
    device: Device
    columns: dict[str, tuple[int, ...]]  # of each result that has a row for each query


class HeadTruth:
    """In a sampled case, its queries are the sampled ones alone."""

    def __init__(self, question: Question, plan: HeadPlan) -> None:
        span, kv_head = plan.span, plan.kv_head
        problem, rounding, sample, self._precision, k_doubt, _, self._device, _ = question
        self._question, self._problem, self._span, self._kv_head = question, problem, span, kv_head
        self._style, put = rounding.style_for(span.q_len), self._device.put
        self._place = place_of(problem, sample, "out", span, kv_head)
        self._k_doubt = None if k_doubt is None else put(k_doubt[span.keys, kv_head])
        self._queries, self._empty = plan.queries, plan.empty
        queries = plan.queries if sample else slice(None)
        seeing, seen = plan.most_seen > 0, plan.readers > 0

        rows = span.queries, slice(kv_head * problem.group, (kv_head + 1) * problem.group)
        self._sinks = None if problem.sinks is None else problem.sinks[rows[1]].astype(np.float64)
        self._q = self._live("q", problem.q[rows], seeing, queries)
        self._k = cast(self._live("k", problem.k[span.keys, kv_head], seen), "float64")
        self._v = cast(self._live("v", problem.v[span.keys, kv_head], seen), "float64")
        self._readers, there = put(plan.readers.astype(np.float64)), put(seen)
        self._key_multiplicity = zeros_beside(self._k, span.k_len) + 1
        self._key_multiplicity[there] = multiplicity(self._k[there], self._v[there], centred=True)
        multiplicities = [self._key_multiplicity]
        self._grad_lse = None if problem.grad_lse is None else problem.grad_lse[rows]
        self._grad_out = self._sums = None
        if problem.grad_out is not None:
            self._grad_out = self._live("grad_out", problem.grad_out[rows], seeing, queries)
            by_row = multiplicity(_flat(self._q), _flat(self._grad_out), centred=False)
            self._row_multiplicity = by_row.reshape(-1, problem.group, 1)
            self._sums = KeySums(self._k, self._v)
            multiplicities.append(by_row)
        self._multiplicity = max((float(x.max()) for x in multiplicities if len(x)), default=1.0)
        self._most_keys = int(plan.most_seen.max(initial=0))

    @np.errstate(under="ignore")
    def rows_of(self, heads: slice, batch: Batch) -> tuple[Piece, Shares | None]:
        """Any thread may ask. The shares are for `add`."""
        tile, precision, put = batch.built(heads, self._device), self._precision, self._device.put
        xp, tokens, count = namespace(tile.keys), put(tile.tokens), len(tile.tokens)

        def by_row(by_token: Floats) -> Floats:
            return cast(by_token[tokens, heads], "float64").reshape(count, -1, by_token.shape[-1])

        sinks = None
        if self._sinks is not None:
            sinks = put(np.tile(self._sinks[heads], tile.tokens.shape))
        x = attention.Operands(
            *(by_row(self._q), self._k[tile.keys], self._v[tile.keys], tile.copies),
            scale=float(self._problem.scale),
            precision=precision,
            style=self._style,
            sinks=sinks,
            k_doubt=None if self._k_doubt is None else cast(self._k_doubt[tile.keys], "float64"),
            scores=self._scores_of(tile) if self._problem.scores else None,
            v_scale=self._question.v_scale,
        )
        y, backward = attention.forward(x), None
        keys_seen = xp.repeat(tile.copies.clip(0.0, 1.0).sum(-1), tile.members, axis=-1)[..., None]
        if self._grad_out is not None:
            grad_lse = None
            if self._grad_lse is not None:
                grad_lse = put(self._grad_lse[tile.tokens, heads].reshape(count, -1))
            z = attention.backward(x, y, by_row(self._grad_out), grad_lse)
            backward = z, Sharing(by_row(self._row_multiplicity), self._readers[tile.keys][:, None])
        among_keys = Sharing(self._key_multiplicity[tile.keys][:, None], keys_seen)
        errors = tile_errors(x, y, among_keys, backward, is_rough=self._device.is_rough)

        values, sigmas, shares = {}, {}, None
        growth = accumulation_growth(keys_seen, precision)

        def keep(name: str, its_values: Floats, variance: Floats, underflow: float) -> None:
            shape = tile.tokens.size * tile.members, *self._question.columns[name]
            values[name] = its_values.reshape(shape)
            sigmas[name] = sigmas_of(variance, underflow, growth).reshape(shape)

        keep("out", y.out, errors.out, precision.underflow)
        keep("lse", y.lse, errors.lse[..., None], 0.0)
        if gradients := errors.backward:
            keep("dq", z.dq, gradients.dq, self._gradient_underflow)
            if y.sink_p is not None and gradients.dsinks is not None:
                terms = -y.sink_p * z.delta
                keep("dsinks", terms, gradients.dsinks[..., None], precision.underflow)
            if "dbias" in self._question.columns and gradients.dbias is not None:
                is_seen = xp.repeat(tile.copies > 0, tile.members, axis=1)
                deviations = sigmas_of(gradients.dbias, precision.underflow, is_seen)
                values["dbias"], sigmas["dbias"] = (
                    self._by_key(tile, x) for x in (z.ds, deviations)
                )
            dk, dv = attention.key_gradients(x, y, z)
            shares = Shares(tile.keys, (dk, *gradients.dk), (dv, *gradients.dv))
        slope = cast(errors.scale_slope, "float64").reshape(values["out"].shape)
        traits = self._multiplicity, self._most_keys, -float(y.gap.min())
        return Piece(self._rows(tile.tokens, heads), Truth(values, sigmas, slope, *traits)), shares

    def add(self, shares: Shares | None) -> None:
        if self._sums and shares:
            self._sums.add(shares)

    def rest(self) -> Iterator[Piece]:
        """The rows that see no key and, once all shares are added, the keys' gradients."""
        for heads, empty in self._empty:
            step = 1 + _ROWS_AT_ONCE // (heads.stop - heads.start)
            for start in range(0, len(empty), step):
                yield self._without_keys(empty[start : start + step], heads)
        if self._sums:
            yield from self._of_keys(self._sums)

    def _of_keys(self, sums: KeySums) -> Iterator[Piece]:
        problem, sample = self._problem, self._question.sample
        # Each query head's share may underflow on its own.
        underflow = problem.group**0.5 * self._gradient_underflow
        totals = sums.totals(self._readers, underflow, self._precision, problem.v_in_k)
        tokens, head = place_of(problem, sample, "dk", self._span, self._kv_head)
        keys, width = np.arange(self._span.k_len), problem.kv_heads
        if sample:
            keys, width = keys[sample.keys[self._span.keys, self._kv_head]], 1
        rows = np.arange(tokens.start, tokens.stop) * width + head.start
        step = 1 + self._device.elements_at_once // problem.head_dim
        for part in (slice(start, start + step) for start in range(0, len(keys), step)):
            at = self._device.put(keys[part])
            values, sigmas = ({name: x[at] for name, x in each.items()} for each in totals)
            yield Piece(rows[part], Truth(values, sigmas, multiplicity=self._multiplicity))

    def _without_keys(self, tokens: Integers, heads: slice) -> Piece:
        rows = self._rows(tokens, heads)
        shapes = {name: (len(rows), *shape) for name, shape in self._question.columns.items()}
        values: Tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
        sigmas: Tensors = {name: np.zeros(shape) for name, shape in shapes.items()}
        values["lse"][:] = -np.inf
        if self._sinks is not None:  # the LSE is the sink itself
            values["lse"][:] = np.tile(self._sinks[heads], len(tokens))
            sigmas["lse"][:] = FLOAT32_ERROR * (1 + abs(values["lse"]))
        if self._sinks is not None and self._grad_lse is not None:
            values["dsinks"][:] = self._grad_lse[tokens, heads].ravel()
            sigmas["dsinks"][:] = sigmas["lse"] * abs(values["dsinks"])
        return Piece(rows, Truth(values, sigmas, values["out"], self._multiplicity))

    def _rows(self, tokens: Integers, heads: slice) -> Integers:
        first_token, first_head = (part.start for part in self._place)
        width = self._problem.group if self._question.sample else self._problem.heads
        starts = (first_token + tokens.reshape(-1, 1)) * width + first_head
        rows: Integers = (starts + np.arange(heads.start, heads.stop)).ravel()
        return rows

    def _scores_of(self, tile: Tile) -> TileScores:
        heads = self._kv_head * self._problem.group + np.arange(tile.heads.start, tile.heads.stop)
        rows = self._queries[tile.tokens].repeat(tile.members, 1), np.tile(heads, tile.tokens.shape)
        return TileScores(self._problem, self._span, *rows, tile.keys)

    def _by_key(self, tile: Tile, by_place: Floats) -> Floats:
        """[tiles, n, m] as [rows, the longest sequence's keys]."""
        (count, rows, _), keys = by_place.shape, self._problem.longest
        starts = self._device.put(keys * np.arange(count * rows).reshape(count, rows, 1))
        spread = zeros_beside(by_place, count * rows * keys)
        add_at(spread, (starts + tile.keys[:, None]).reshape(-1), by_place.reshape(-1))
        return spread.reshape(-1, keys)

    def _live(
        self, name: str, every: Floats, used: Flags, wanted: Integers | slice = slice(None)
    ) -> Floats:
        """The wanted tokens, with unused ones zeroed: dead memory may hold anything, NaN too."""
        tokens = every[wanted]
        if not used.all():
            tokens = tokens.copy()
            tokens[~used] = 0.0
        there = self._device.put(tokens)
        if tokens.size and not np.isfinite([float(there.min()), float(there.max())]).all():
            where = first_index(~np.isfinite(tokens))
            field = f"{name} at token {np.arange(len(every))[wanted][where[0]]} of its sequence"
            expected = "finite values wherever attention reads"
            raise invalid(field, float(tokens[tuple(where)]), expected)
        return there

    @property
    def _gradient_underflow(self) -> float:
        return self._precision.underflow * max(1.0, abs(self._problem.scale))


def _flat(by_token: Floats) -> Floats:
    """[tokens, group, channels] as [rows, channels]."""
    return by_token.reshape(-1, by_token.shape[-1])
