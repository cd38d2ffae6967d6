"""Read a problem and its layout from the arguments of a call. `lay_out` is the inverse."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.arrays import copy_flags, copy_floats, copy_integers, dtype_name
from sparsecheck.spec.assemble import assemble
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
from sparsecheck.spec.layout import Layout
from sparsecheck.spec.masks import Blocks, lists_of_mask
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import PRECISIONS, WIDE_TYPES, canonical_dtype
from sparsecheck.spec.problem import USUAL_BLOCK, Problem
from sparsecheck.spec.span import Span, spans

LARGEST = 2**17  # of any size that a domain or a case file can name
_MAY_BE_ABSENT = "grad_out", "block_counts", "block_table", "g_swa", "sinks"
_SIZES = "block_size", "value_dim", "top_k", "window", "lookahead", "num_splits"

Given = Mapping[str, Any]


def read_arguments(op: str, arguments: Given) -> tuple[Problem, Layout]:
    """An argument that is None counts as absent."""
    given = _present(op, arguments)
    sizes, q_lens, k_lens = shapes = read_shapes(op, given)
    cache = _cache(given, shapes) if OPERATORS[op].is_cached else None
    arrays = _arrays(op, given, shapes, cache)
    _check_meaning(op, given, shapes, arrays)
    origins = cache.origins(k_lens) if cache else ()
    settings = {
        "q_lens": q_lens,
        "k_lens": k_lens,
        "origins": origins,
        "dtype": _dtype(op, given, arrays),
        "scale": require_scale(given.get("scale", sizes.get("D", 1) ** -0.5)),
        "causal": given.get("causal", True),
    }
    require_flag("causal", settings["causal"])
    selection = _selection(op, given | arrays, list(spans(q_lens, k_lens, origins)))
    layout = Layout(
        tokens="batched" if "B" in sizes else "packed",
        cache=cache,
        as_mask="block_mask" in given,
        fill=JUNK if cache else 0.0,  # only live keys are copied
    )
    return assemble(op, given | arrays | settings, selection), layout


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
        splits=given.get("num_splits", 1),
        page_size=shapes.sizes.get("page_size", USUAL_BLOCK),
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
        elif "1" in axes:
            array = array.reshape([shapes.sizes[axis] for axis in axes])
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


def _selection(op: str, given: Given, sequences: list[Span]) -> Blocks | None:
    operator, size = OPERATORS[op], given.get("block_size", 1)  # without one, an id names a key
    if "block_indices" in given:
        return Blocks(given["block_indices"], size, given.get("block_counts"))
    if "block_mask" not in given:
        return None
    mask = given["block_mask"][:, :, None] if operator.is_cached else given["block_mask"]
    return lists_of_mask(mask, sequences, size, size if operator.per_query_block else 1)
