"""Read a case from the arguments of a call. `lay_out` is the inverse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import Floats, copy_flags, copy_floats, copy_integers, dtype_name
from sparsecheck.spec.axes import INTEGERS, PARAMETERS, Shapes, is_tensor, read_shapes
from sparsecheck.spec.cache import JUNK, Cache
from sparsecheck.spec.errors import (
    InputError,
    invalid,
    require_choice,
    require_flag,
    require_integer,
    require_scale,
)
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import PRECISIONS, WIDE_TYPES, canonical_dtype
from sparsecheck.spec.selection import Selection, every_block, lists_of_mask
from sparsecheck.spec.span import Span, spans

LARGEST = 2**17  # of any size that a domain or a case file can name
_USUAL_BLOCK = 64  # where a kernel is given no blocks
_MAY_BE_ABSENT = "grad_out", "block_counts", "block_table", "g_swa", "sinks"
_SIZES = "block_size", "value_dim", "top_k", "window", "lookahead", "num_splits"

Given = Mapping[str, Any]


def read_arguments(op: str, arguments: Given) -> dict[str, Any]:
    """The fields of a `Case`. An argument that is None counts as absent."""
    operator, given = OPERATORS[op], _present(op, arguments)
    shapes = read_shapes(op, given)
    cache = _cache(given, shapes) if operator.is_cached else None
    arrays = _arrays(op, given, shapes, cache)
    _check_meaning(op, given, shapes, arrays)
    q, k, v = _operands(op, arrays, shapes)
    sequences = list(spans(shapes.q_lens, shapes.k_lens, cache))
    return {
        "q": q,
        "k": k,
        "v": v,
        "grad_out": arrays.get("grad_out"),
        "selection": _selection(op, given, arrays, sequences, (q.shape[1], k.shape[1])),
        "q_lens": shapes.q_lens,
        "k_lens": shapes.k_lens,
        "dtype": _dtype(op, given, arrays),
        "scale": require_scale(given.get("scale", q.shape[2] ** -0.5)),
        "causal": given.get("causal", not operator.is_square),
        "extras": {name: arrays[name] for name in operator.inputs if name in arrays},
        "options": {name: _option(name, given, shapes) for name in operator.options},
        "cache": cache,
        "layout": "batched" if "B" in shapes.sizes else "packed",
        "past_end": JUNK if cache else 0.0,  # only live keys are copied
    }


def _present(op: str, arguments: Given) -> dict[str, Any]:
    parameters = PARAMETERS[op]
    for name in arguments:
        require_choice(f"an argument of {op}", name, parameters.names)
    given = {name: value for name, value in arguments.items() if value is not None}
    either = {"block_indices", "block_mask"} if op == "decode" else set()
    for name in (*parameters.tensors, *parameters.required):
        if name not in given and name not in (*_MAY_BE_ABSENT, *either):
            raise InputError(f"{name} is missing; {op} needs it")
    if either and len(either & given.keys()) != 1:
        raise InputError("decode needs exactly one of block_indices and block_mask")
    for name in given.keys() & _SIZES:
        given[name] = require_integer(name, given[name], 1)
        if name in OPERATORS[op].options and given[name] > LARGEST:
            raise invalid(name, given[name], f"at most {LARGEST}")
    return given


def _cache(given: Given, shapes: Shapes) -> Cache:
    require_flag("left_padded", is_left := given.get("left_padded", False))
    if is_left and "block_table" in given:
        raise InputError("left_padded and block_table are both given; expected at most one")
    cache = Cache(
        kind="left" if is_left else "right",
        capacity=shapes.sizes["capacity"],
        blocks_as="mask" if "block_mask" in given else "indices",
        splits=given.get("num_splits", 1),
        page_size=shapes.sizes.get("page_size", _USUAL_BLOCK),
        page_seed=None,
    )
    if "block_table" not in given:
        return cache
    table = copy_integers("block_table", given["block_table"])
    return cache.paged_by(table, shapes.sizes["pages"], shapes.k_lens)


def _arrays(op: str, given: Given, shapes: Shapes, cache: Cache | None) -> dict[str, Any]:
    """Copies, in which the sequences lie end to end."""
    arrays: dict[str, Any] = {}
    for name, text in PARAMETERS[op].tensors.items():
        if not is_tensor(given.get(name)):
            continue
        tensor, axes = given[name], text.split()
        if cache and axes[0] == "pages":  # gathered where it lies, since a pool may be huge
            table = copy_integers("block_table", given["block_table"]) if cache.table else None
            tensor, axes = tensor[cache.places(shapes.k_lens, table)], ["B", "Tk", *axes[2:]]
        copy = copy_integers if name in INTEGERS else copy_floats
        array = copy_flags(tensor) if name == "block_mask" else copy(name, tensor)
        if axes[:2] in (["B", "Tq"], ["B", "Tk"], ["N", "1"]):
            tokens = sum(shapes.k_lens if axes[1] == "Tk" else shapes.q_lens)
            array = array.reshape(tokens, *(shapes.sizes[axis] for axis in axes[2:]))
        arrays[name] = array
    return arrays


def _check_meaning(op: str, given: Given, shapes: Shapes, arrays: Given) -> None:
    """Refuse what the operator does not define, which the oracle would otherwise guess at."""
    _, q_lens, k_lens = shapes
    if "value_dim" in given and given["value_dim"] > shapes.sizes["D"]:
        raise invalid("value_dim", given["value_dim"], f"at most k's {shapes.sizes['D']} channels")
    if "lookahead" in given and given.get("causal", True):
        raise InputError("lookahead is given and the case is causal; expected causal=False")
    if op == "nsa-full" and ("window" in given) != ("g_swa" in given):
        raise InputError("only one of window and g_swa is given; expected both or neither")
    if op == "nsa-full" and np.greater(q_lens, k_lens).any():
        raise invalid("the query lengths", q_lens, f"at most the keys', {k_lens}, in nsa-full")
    for name in arrays.keys() & {"columns", "diagonals"}:
        ids = np.sort(arrays[name])
        if (ids < 0).any() or (ids >= shapes.sizes["Tk"]).any() or (np.diff(ids) == 0).any():
            raise InputError(f"{name} must be distinct numbers below {shapes.sizes['Tk']}, from 0")
        if name == "diagonals" and ids[..., 0].any():
            raise InputError("diagonals lacks 0 in some head; expected it in every list")


def _operands(op: str, arrays: Given, shapes: Shapes) -> tuple[Floats, Floats, Floats]:
    """q, k and v as [tokens, heads, channels]. Those that the operator lacks are zeros."""
    queries, keys = (np.zeros((sum(each), 1, 1), np.float32) for each in shapes[1:])
    if op == "topk":
        return queries, keys, keys
    q, k = arrays["q"], arrays["k"]
    if op == "indexer":
        return q, k.reshape(len(k), 1, q.shape[2]), keys
    return q, k, arrays.get("v", k[..., : shapes.sizes.get("Dv")])


def _dtype(op: str, given: Given, arrays: Given) -> str:
    """`dtype` is for arrays that hold a narrower type's values, as numpy has no bfloat16."""
    allowed = ("float8_e4m3fn",) if op == "indexer" else WIDE_TYPES
    if "dtype" not in given:
        first = next(iter(PARAMETERS[op].tensors))
        return canonical_dtype(dtype_name(first, given[first]), f"{first}.dtype", allowed)
    dtype = canonical_dtype(given["dtype"], allowed=allowed)
    for name in arrays.keys() & {"q", "k", "v", "scores"}:
        if not np.array_equal(PRECISIONS[dtype].round(arrays[name]), arrays[name], equal_nan=True):
            raise InputError(f"{name} has values that {dtype} cannot hold; expected rounded ones")
    return dtype


def _selection(
    op: str, given: Given, arrays: Given, sequences: list[Span], heads: tuple[int, int]
) -> Selection:
    operator = OPERATORS[op]
    size = 1 if operator.by_token else given.get("block_size", _USUAL_BLOCK)
    if "block_indices" in arrays:
        counts = arrays.get("block_counts", given.get("block_counts"))
        return Selection(arrays["block_indices"], size, counts)
    if "block_mask" not in arrays:
        return every_block(sequences, heads[not operator.per_query_head], size)
    mask = arrays["block_mask"][:, :, None] if operator.is_cached else arrays["block_mask"]
    return lists_of_mask(mask, sequences, size, size if operator.per_query_block else 1)


def _option(name: str, given: Given, shapes: Shapes) -> int | str | None:
    if name in ("gates", "sinks", "scores"):  # families of generated values; any will do
        is_absent = name == "sinks" and name not in given
        return None if is_absent else "raw" if name == "gates" else "normal"
    if name == "rope_dim":
        return shapes.sizes["D"] - shapes.sizes["Dv"] or None
    return shapes.sizes.get(name, given.get(name))
