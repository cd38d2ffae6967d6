"""Read a problem and its layout from the arguments of a call. `lay_out` is the inverse."""

from typing import Any

import numpy as np

from sparsecheck.spec.arrays import copy_flags, copy_floats, copy_integers, dtype_name
from sparsecheck.spec.assemble import assemble
from sparsecheck.spec.axes import (
    FLAGS,
    INTEGERS,
    PARAMETERS,
    SCALES,
    Shapes,
    axes_of,
    is_in_fp8,
    is_tensor,
    read_shapes,
)
from sparsecheck.spec.cache import JUNK, Cache
from sparsecheck.spec.errors import (
    InputError,
    invalid,
    require_choice,
    require_flag,
    require_integer,
    require_positive,
    require_scale,
)
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.layout import Layout
from sparsecheck.spec.masks import Blocks, lists_of_mask
from sparsecheck.spec.meaning import Given, check_lines, check_names, check_sizes
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.precision import PRECISIONS, WIDE_TYPES, canonical_dtype
from sparsecheck.spec.problem import USUAL_BLOCK, Problem
from sparsecheck.spec.quantized import FP8
from sparsecheck.spec.span import Span, last_keys, spans

LARGEST = 2**17  # of any size that a domain or a case file can name
_MAY_BE_ABSENT = "grad_out", "block_counts", "block_table", "g_swa"
_SIZES = "block_size", "value_dim", "top_k", "window", "num_splits", "query_block"


def read_arguments(op: str, arguments: Given) -> tuple[Problem, Layout]:
    """An argument that is None counts as absent."""
    given = _present(op, arguments)
    sizes, q_lens, k_lens = shapes = read_shapes(op, given)
    check_sizes(op, given, shapes)
    cache = _cache(given, shapes) if "cache_seqlens" in given else None
    arrays = _arrays(op, given, shapes, cache)
    check_lines(arrays, sizes.get("Tk", 0))
    origins = cache.origins(k_lens) if cache else ()
    settings = {
        "q_lens": q_lens,
        "k_lens": k_lens,
        "origins": origins,
        "dtype": _dtype(op, given, arrays),
        "scale": require_scale(given.get("scale", sizes.get("D", 1) ** -0.5)),
        "causal": given.get("causal", True),
    }
    selection = _selection(op, given | arrays, list(spans(q_lens, k_lens, origins)))
    layout = Layout(
        tokens="batched" if "B" in sizes else "packed",
        cache=cache,
        splits=given.get("num_splits", 1),
        as_mask="block_mask" in given,
        fill=JUNK if cache else 0.0,  # only live keys are copied
    )
    return assemble(op, given | arrays | settings, selection), layout


def _present(op: str, arguments: Given) -> dict[str, Any]:
    parameters, operator = PARAMETERS[op], OPERATORS[op]
    for name in arguments:
        require_choice(f"an argument of {op}", name, parameters.names)
    given = {name: value for name, value in arguments.items() if value is not None}
    for key in operator.features:
        readers = FEATURES[key].settings.items()
        given |= {name: read(name, given[name]) for name, read in readers if name in given}
    optional = {name for key in operator.features for name in FEATURES[key].tensors}
    optional |= {"block_indices", "block_mask"} if op in ("decode", "attention") else set()
    optional |= {"cache_seqlens"} if operator.is_general else set()
    for name in (*parameters.tensors, *parameters.required):
        if name not in given and name not in (*_MAY_BE_ABSENT, *optional):
            raise InputError(f"{name} is missing; {op} needs it")
    if op == "decode" and ("block_indices" in given) == ("block_mask" in given):
        raise InputError("decode needs exactly one of block_indices and block_mask")
    for name in given.keys() & _SIZES:
        given[name] = require_integer(name, given[name], 1)
    for name in given.keys() & operator.keys:
        if isinstance(given[name], int) and given[name] > LARGEST:
            raise invalid(name, given[name], f"at most {LARGEST}")
    for name in given.keys() & SCALES if operator.attends else ():
        if not is_tensor(given[name]):
            given[name] = np.array([require_positive(name, given[name])], dtype=np.float32)
    if is_in_fp8(op, given):
        given["kv_dtype"] = FP8
    require_flag("left_padded", given.get("left_padded", False))
    require_flag("causal", given.get("causal", True))
    check_names(op, given)
    return given


def _cache(given: Given, shapes: Shapes) -> Cache:
    cache = Cache(
        kind="left" if given.get("left_padded") else "right",
        capacity=shapes.sizes["capacity"],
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
    for name, axes in axes_of(op, given).items():
        tensor = given[name]
        if cache and axes[0] == "pages":  # gathered where it lies, since a pool may be huge
            table = copy_integers("block_table", given["block_table"]) if cache.table else None
            tensor, axes = tensor[cache.places(shapes.k_lens, table)], ["B", "Tk", *axes[2:]]
        copy = copy_integers if name in INTEGERS else copy_floats
        array = copy_flags(tensor) if name in FLAGS else copy(name, tensor)
        if axes[:2] in (["B", "Tq"], ["B", "Tk"], ["N", "1"], ["N", "Tq?"]):
            tokens = sum(shapes.k_lens if axes[1] == "Tk" else shapes.q_lens)
            array = array.reshape(tokens, *(shapes.sizes[axis] for axis in axes[2:]))
        elif "1" in axes:
            array = array.reshape([shapes.sizes[axis] for axis in axes])
        arrays[name] = np.atleast_1d(array)
    for name in "kv" if "k_new" in arrays else ():
        arrays[name][last_keys(shapes.q_lens, shapes.k_lens)] = arrays[f"{name}_new"]
    return arrays


def _dtype(op: str, given: Given, arrays: Given) -> str:
    """`dtype` is for arrays that hold a narrower type's values, as numpy has no bfloat16."""
    allowed = ("float8_e4m3fn",) if op == "indexer" else WIDE_TYPES
    if "kv_dtype" in given:
        _require_held(arrays, FP8, "k", "v")
    if "dtype" not in given:
        first = next(iter(PARAMETERS[op].tensors))
        return canonical_dtype(dtype_name(first, given[first]), f"{first}.dtype", allowed)
    dtype = canonical_dtype(given["dtype"], allowed=allowed)
    _require_held(arrays, dtype, "q", "k", "v", "k_rope", "scores", "partial_out")
    return dtype


def _require_held(arrays: Given, dtype: str, *names: str) -> None:
    for name in filter(arrays.__contains__, names):
        if not np.array_equal(PRECISIONS[dtype].round(arrays[name]), arrays[name], equal_nan=True):
            raise InputError(f"{name} has values that {dtype} cannot hold; expected rounded ones")


def _selection(op: str, given: Given, sequences: list[Span]) -> Blocks | None:
    operator, size = OPERATORS[op], given.get("block_size", 1)  # without one, an id names a key
    if "block_indices" in given:
        return Blocks(given["block_indices"], size, given.get("block_counts"))
    if "block_mask" not in given:
        return None
    mask = given["block_mask"][:, :, None] if operator.is_cached else given["block_mask"]
    step = size if operator.per_query_block else given.get("query_block", 1)
    require_choice("query_block", step, (1, size))
    return lists_of_mask(mask, sequences, size, step)
