"""One KV head of one sequence: the truth of its tiles, put together."""

import functools
from typing import NamedTuple

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.coherence import multiplicity
from sparsecheck.oracle.rounding import KeyShare, Sharing, accumulation_growth, tile_errors
from sparsecheck.oracle.scores import TileScores
from sparsecheck.oracle.tiling import Tile, tiles_of
from sparsecheck.oracle.visibility import key_ranges
from sparsecheck.spec.arrays import Flags, Floats, Integers, first_index
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.precision import Precision
from sparsecheck.spec.sample import Sample
from sparsecheck.spec.span import Span
from sparsecheck.spec.styles import Rounding
from sparsecheck.spec.threads import in_order


class Question(NamedTuple):
    """What is asked of every head."""

    problem: Attention
    rounding: Rounding
    sample: Sample | None
    precision: Precision
    k_doubt: Floats | None  # [key tokens, Hkv, D], how far the kernel's own keys may lie from k
    v_scale: float | None  # as in `Operands`


class Part(NamedTuple):
    """A head's part of one tensor: [Tq, group, ...] or [Tk, channels]."""

    values: Floats
    sigmas: Floats


class _Leftover(NamedTuple):
    """What a tile shares with others, and so cannot store by itself."""

    tile: Tile
    logit_range: float
    shares: dict[str, tuple[Floats, KeyShare]]  # of dk and dv


class HeadTruth:
    """In a sampled case, its queries are the sampled ones alone."""

    def __init__(self, question: Question, span: Span, kv_head: int) -> None:
        problem, rounding, sample, self._precision, k_doubt, _ = question
        self._problem, self._style = problem, rounding.style_for(span.q_len)
        self._span, self._first_head = span, kv_head * problem.group
        self._v_scale = question.v_scale
        self._k_doubt = None if k_doubt is None else k_doubt[span.keys, kv_head]
        queries: Flags | slice = slice(None)
        self._judged_keys: Flags | slice = slice(None)
        if sample:
            queries = sample.queries[span.queries, kv_head]
            keys = sample.keys[span.keys, kv_head]
            self._judged_keys = slice(None) if keys.all() else keys
        self._queries = np.arange(span.q_len)[queries]
        self._key_ranges = [ranges.of(queries) for ranges in key_ranges(problem, span, kv_head)]
        self._readers = np.sum([ranges.readers(span.k_len) for ranges in self._key_ranges], axis=0)
        most_seen = np.max([ranges.keys_seen() for ranges in self._key_ranges], axis=0)
        seeing, seen = most_seen > 0, self._readers > 0

        rows = span.queries, slice(kv_head * problem.group, (kv_head + 1) * problem.group)
        self._sinks = None if problem.sinks is None else problem.sinks[rows[1]]
        self._q = _live("q", problem.q[rows], seeing, queries)
        self._k = _live("k", problem.k[span.keys, kv_head], seen).astype(np.float64)
        self._v = _live("v", problem.v[span.keys, kv_head], seen).astype(np.float64)
        self._key_multiplicity = np.ones(span.k_len)
        self._key_multiplicity[seen] = multiplicity(self._k[seen], self._v[seen], centred=True)
        self._grad_out = None
        self._grad_lse = None if problem.grad_lse is None else problem.grad_lse[rows]
        self._row_multiplicity: Floats = np.ones(0)
        if problem.grad_out is not None:
            self._grad_out = _live("grad_out", problem.grad_out[rows], seeing, queries)
            by_row = multiplicity(_flat(self._q), _flat(self._grad_out), centred=False)
            self._row_multiplicity = by_row.reshape(-1, problem.group)

        multiplicities = self._key_multiplicity, self._row_multiplicity
        self.multiplicity = max(float(each.max(initial=1.0)) for each in multiplicities)
        self.most_keys, self.logit_range = int(most_seen.max(initial=0)), 0.0

    def fill(self, parts: dict[str, Part], slope: Floats, threads: int) -> None:
        """Write into arrays that start as those of empty rows and unseen keys."""
        tiles = (tile for ranges in self._key_ranges for tile in tiles_of(ranges))
        operands = {"dk": self._k, "dv": self._v} if "dk" in parts else {}
        sums = {
            name: (*np.zeros((3, *operand.shape)), np.zeros((len(operand), 1)))
            for name, operand in operands.items()
        }
        fill_rows = functools.partial(self._fill_rows, parts, slope)
        for tile, logit_range, shares in in_order(fill_rows, tiles, threads):
            self.logit_range = max(self.logit_range, logit_range)
            for here, there in tile.runs() if shares else ():
                for name, (values, share) in shares.items():
                    for total, term in zip(sums[name], (values, *share), strict=True):
                        total[here] += term[there]
        for name, totals in sums.items():
            self._fill_keys(parts[name], *(total[self._judged_keys] for total in totals))

    @np.errstate(under="ignore")
    def _fill_rows(self, parts: dict[str, Part], slope: Floats, tile: Tile) -> _Leftover:
        rows, keys, precision = (tile.tokens, tile.heads), _as_slice(tile), self._precision
        q = _flat(self._q[rows]).astype(np.float64)
        sinks = None if self._sinks is None else np.tile(self._sinks[tile.heads], len(tile.tokens))
        x = attention.Operands(
            *(q, self._k[keys], self._v[keys], tile.copies, float(self._problem.scale)),
            precision=precision,
            style=self._style,
            sinks=sinks,
            k_doubt=None if self._k_doubt is None else self._k_doubt[keys],
            scores=self._scores_of(tile) if self._problem.scores else None,
            v_scale=self._v_scale,
        )
        y, backward = attention.forward(x), None
        keys_seen = np.count_nonzero(tile.copies, axis=1).repeat(tile.members)[:, None]
        if self._grad_out is not None:
            grad_lse = None if self._grad_lse is None else self._grad_lse[rows].ravel()
            z = attention.backward(x, y, _flat(self._grad_out[rows]).astype(np.float64), grad_lse)
            backward = z, Sharing(self._row_multiplicity[rows].reshape(-1, 1), self._readers[keys])
        among_keys = Sharing(self._key_multiplicity[keys], keys_seen)
        errors = tile_errors(x, y, among_keys, backward)

        def store(name: str, values: Floats, variance: Floats, underflow: float) -> None:
            growth = accumulation_growth(keys_seen, precision)
            shape = len(tile.tokens), tile.members, *values.shape[1:]
            parts[name].values[rows] = values.reshape(shape)
            parts[name].sigmas[rows] = _sigmas(variance, underflow, growth).reshape(shape)

        store("out", y.out, errors.out, precision.underflow)
        store("lse", y.lse, errors.lse[:, None], 0.0)
        slope[rows] = errors.scale_slope.reshape(len(tile.tokens), tile.members, -1)
        shares = {}
        if gradients := errors.backward:
            store("dq", z.dq, gradients.dq, self._gradient_underflow)
            if y.sink_p is not None and gradients.dsinks is not None:
                terms = -y.sink_p * z.delta
                store("dsinks", terms, gradients.dsinks[:, None], precision.underflow)
            if "dbias" in parts and gradients.dbias is not None:
                self._fill_pairs(parts["dbias"], tile, z.ds, gradients.dbias)
            dk, dv = attention.key_gradients(x, y, z)
            shares = {"dk": (dk, gradients.dk), "dv": (dv, gradients.dv)}
        return _Leftover(tile, -float(y.gap.min()), shares)

    def _scores_of(self, tile: Tile) -> TileScores:
        heads = self._first_head + np.arange(tile.heads.start, tile.heads.stop)
        rows = self._queries[tile.tokens].repeat(tile.members), np.tile(heads, len(tile.tokens))
        return TileScores(self._problem, self._span, *rows, tile.keys)

    def _fill_pairs(self, part: Part, tile: Tile, values: Floats, variance: Floats) -> None:
        at = np.ix_(tile.tokens, np.arange(tile.heads.start, tile.heads.stop), tile.keys)
        shape = len(tile.tokens), tile.members, len(tile.keys)
        part.values[at] = values.reshape(shape)
        is_seen = (tile.copies > 0)[:, None]
        part.sigmas[at] = _sigmas(variance.reshape(shape), self._precision.underflow, is_seen)

    def _fill_keys(
        self, part: Part, values: Floats, variance: Floats, drift: Floats, underflows: Floats
    ) -> None:
        readers = self._readers[self._judged_keys, None]
        variance += np.square(drift, out=drift)
        variance += self._precision.underflow**2 * underflows
        variance += np.square(np.multiply(values, self._precision.roundoff, out=drift), out=drift)
        growth = accumulation_growth(readers, self._precision) * (readers > 0)
        # Each query head's share may underflow on its own.
        underflow = self._problem.group**0.5 * self._gradient_underflow
        part.values[:] = values
        _sigmas(variance, underflow, growth, out=part.sigmas)

    @property
    def _gradient_underflow(self) -> float:
        return self._precision.underflow * max(1.0, abs(self._problem.scale))


def _sigmas(
    variance: Floats, underflow: float, growth: Floats | Flags, out: Floats | None = None
) -> Floats:
    """In float64, which holds the square of any underflow."""
    total: Floats = np.add(variance, underflow**2, out=out, dtype=np.float64)
    total *= growth
    return np.sqrt(total, out=total)


def _live(name: str, every: Floats, used: Flags, wanted: Flags | slice = slice(None)) -> Floats:
    """The wanted tokens, with unused ones zeroed: dead memory may hold anything, NaN included."""
    tokens = every[wanted]
    if not used.all():
        tokens = tokens.copy()
        tokens[~used] = 0.0
    if not np.isfinite(tokens).all():
        where = first_index(~np.isfinite(tokens))
        field = f"{name} at token {np.arange(len(every))[wanted][where[0]]} of its sequence"
        raise invalid(field, float(tokens[tuple(where)]), "finite values wherever attention reads")
    return np.ascontiguousarray(tokens)


def _as_slice(tile: Tile) -> Integers | slice:
    """A run without gaps is indexed far faster as a slice."""
    first, last = int(tile.keys[0]), int(tile.keys[-1])
    return slice(first, last + 1) if last - first + 1 == len(tile.keys) else tile.keys


def _flat(by_token: Floats) -> Floats:
    """[tokens, group, channels] as [rows, channels]."""
    return by_token.reshape(-1, by_token.shape[-1])
