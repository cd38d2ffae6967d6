"""Attention over the selected keys of a whole case, one KV head of one sequence at a time."""

from dataclasses import dataclass

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.coherence import multiplicity
from sparsecheck.oracle.rounding import TileErrors, accumulation_growth
from sparsecheck.oracle.truth import Truth
from sparsecheck.oracle.visibility import tiles
from sparsecheck.spec.arrays import Flags, Floats, Integers, first_index
from sparsecheck.spec.case import Case, Span
from sparsecheck.spec.errors import invalid
from sparsecheck.spec.operators import TENSORS

_SLOPE = "scale slope"
_UNRELATED = 4.0  # the multiplicity that chance can reach


@dataclass
class _Extremes:
    multiplicity: float = 1.0
    keys: int = 0
    logit_range: float = 0.0


def evaluate_attention(case: Case) -> Truth:
    """out and lse, and dq, dk and dv if the case has a grad_out."""
    names = TENSORS if case.grad_out is not None else TENSORS[:2]
    values: dict[str, Floats] = {name: np.zeros(case.shape_of(name)) for name in names}
    variances: dict[str, Floats] = {name: np.zeros(case.shape_of(name)) for name in names}
    values["lse"][:] = -np.inf
    values[_SLOPE], most = np.zeros(case.shape_of("out")), _Extremes()
    for span in case.sequences():
        for kv_head in range(case.kv_heads):
            _evaluate_head(case, span, kv_head, values, variances, most)
    sigmas = {name: np.sqrt(array, out=array) for name, array in variances.items()}
    slope = values.pop(_SLOPE)
    return Truth(values, sigmas, slope, most.multiplicity < _UNRELATED, most.keys, most.logit_range)


def _evaluate_head(
    case: Case,
    span: Span,
    kv_head: int,
    values: dict[str, Floats],
    variances: dict[str, Floats],
    most: _Extremes,
) -> None:
    """Fills in this head's part of each tensor, and raises `most` to its extremes."""
    rows = span.queries, slice(kv_head * case.group, (kv_head + 1) * case.group)
    keys = span.keys, kv_head
    readers = np.zeros(span.k_len)
    seeing = np.zeros(span.q_len, dtype=bool)
    for tile in tiles(case, span, kv_head):
        readers[tile.keys] += tile.members * np.count_nonzero(tile.copies, axis=0)
        seeing[tile.tokens] = True
    seen = readers > 0
    q = _live("q", case.q[rows], seeing)
    k, v = _live("k", case.k[keys], seen), _live("v", case.v[keys], seen)
    key_multiplicity = np.ones(span.k_len)
    key_multiplicity[seen] = multiplicity(k[seen], v[seen], centred=True)
    most.multiplicity = float(key_multiplicity.max(initial=most.multiplicity))
    if case.grad_out is not None:
        grad_out = _live("grad_out", case.grad_out[rows], seeing)
        row_multiplicity = multiplicity(_flat(q), _flat(grad_out), centred=False)
        row_multiplicity = row_multiplicity.reshape(span.q_len, case.group)
        most.multiplicity = float(row_multiplicity.max(initial=most.multiplicity))
        drifts = {"dk": np.zeros(k.shape), "dv": np.zeros(v.shape)}

    for tile in tiles(case, span, kv_head):
        its_keys = _as_slice(tile.keys)
        its_rows = tile.tokens, tile.heads
        copies = np.repeat(tile.copies, tile.members, axis=0)
        x = attention.Operands(_flat(q[its_rows]), k[its_keys], v[its_keys], copies, case.scale)
        y = attention.forward(x)
        errors = TileErrors(x, y, case.precision, key_multiplicity[tile.keys])
        by_row = {"out": (y.out, errors.out), "lse": (y.lse, errors.lse)}
        if case.grad_out is not None:
            z = attention.backward(x, y, _flat(grad_out[its_rows]))
            # An error cannot be shared by more rows than see the key.
            shared = np.minimum(row_multiplicity[its_rows].reshape(-1, 1), readers[tile.keys])
            dq_variance, dk_share, dv_share = errors.backward(z, shared)
            by_row["dq"] = z.dq, dq_variance
            for name, value, share in (("dk", z.dk, dk_share), ("dv", z.dv, dv_share)):
                values[name][keys][its_keys] += value
                variances[name][keys][its_keys] += share.variance
                drifts[name][its_keys] += share.drift
        slope = attention.scale_slope(x, y)
        values[_SLOPE][rows][its_rows] = slope.reshape(len(tile.tokens), tile.members, -1)
        keys_seen = np.count_nonzero(copies, axis=1)
        most.keys = int(keys_seen.max(initial=most.keys))
        most.logit_range = -float(y.gap.min(where=copies > 0, initial=-most.logit_range))
        growth = accumulation_growth(keys_seen, case.precision)
        for name, (value, variance) in by_row.items():
            shape = len(tile.tokens), tile.members, *value.shape[1:]
            values[name][rows][its_rows] = value.reshape(shape)
            variances[name][rows][its_rows] = (variance.T * growth).T.reshape(shape)

    if case.grad_out is not None:
        # Each query head's share may underflow on its own.
        underflow = case.group * (case.precision.underflow * max(1.0, abs(case.scale))) ** 2
        for name, drift in drifts.items():
            stored = (case.precision.roundoff * values[name][keys]) ** 2 + underflow
            variances[name][keys] += drift**2 + stored * seen[:, None]
            variances[name][keys] *= accumulation_growth(readers, case.precision)[:, None]


def _live(name: str, tokens: Floats, used: Flags) -> Floats:
    """A float64 copy with unused tokens zeroed: dead memory may hold anything, NaN included."""
    live = tokens.astype(np.float64)
    live[~used] = 0.0
    if not np.isfinite(live).all():
        where = first_index(~np.isfinite(live))
        field = f"{name} at token {where[0]} of its sequence"
        raise invalid(field, float(live[tuple(where)]), "finite values wherever attention reads")
    return live


def _as_slice(ascending: Integers) -> Integers | slice:
    """A run without gaps is indexed far faster as a slice."""
    first, last = int(ascending[0]), int(ascending[-1])
    return slice(first, last + 1) if last - first + 1 == len(ascending) else ascending


def _flat(by_token: Floats) -> Floats:
    """[tokens, group, channels] as [rows, channels]."""
    return by_token.reshape(-1, by_token.shape[-1])
