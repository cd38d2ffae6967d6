"""Write out the roundings of a TileLang program's narrow types, so that float32 can hold them."""

import math
from typing import Any

import torch

NARROW = {
    "bfloat16": torch.bfloat16,
    "float8_e4m3": torch.float8_e4m3fn,
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
}
_ARITHMETIC = "Cast", "Add", "Sub", "Mul", "Div"
_WRITES = 2  # in the access mask of a tile operation's region
_MANTISSA, _BIAS = 23, 127  # of float32


def tensor_ir() -> Any:
    from tilelang import tvm

    return getattr(tvm, "tirx", None) or tvm.tir  # its older name


def with_explicit_rounding(program: Any) -> Any:
    """A tile operation, such as a product or a reduction, rounds only its result."""
    tir = tensor_ir()

    def visit(node: Any) -> Any:
        kind = type(node).__name__
        if kind == "Evaluate":
            loops = [_rounding_loops(tile) for tile in _narrow_tiles_written(node.value)]
            return tir.SeqStmt([node, *loops]) if loops else None
        if not (dtype := NARROW.get(str(getattr(node, "dtype", "")))):
            return None
        if kind == "FloatImm":
            return tir.FloatImm(node.dtype, torch.tensor(node.value).to(dtype).item())
        is_a_function = kind == "Call" and node.args  # one without any only names a type
        return _rounded(node) if kind in _ARITHMETIC or is_a_function else None

    return program.with_body(tir.stmt_functor.ir_transform(program.body, None, visit))


def _narrow_tiles_written(operation: Any) -> list[Any]:
    """A global tensor is rounded when the launch ends."""
    regions = (
        each.args
        for each in getattr(operation, "args", ())
        if getattr(getattr(each, "op", None), "name", "").endswith(".region")
    )
    tiles = (corner.buffer for corner, access, *_ in regions if access.value & _WRITES)
    return [tile for tile in tiles if str(tile.dtype) in NARROW and tile.scope() != "global"]


def _rounding_loops(tile: Any) -> Any:
    tir = tensor_ir()
    indices = [tir.Var(f"rounding_{axis}", "int32") for axis in range(len(tile.shape))]
    statement = tir.BufferStore(tile, _rounded(tir.BufferLoad(tile, indices)), indices)
    for index, size in reversed([*zip(indices, tile.shape, strict=True)]):
        statement = tir.For(index, 0, size, tir.ForKind.SERIAL, statement)
    return statement


def _rounded(value: Any) -> Any:
    """To the nearest multiple of its last place, ties to even. As on a GPU, fp8 saturates."""
    tir, limits = tensor_ir(), torch.finfo(NARROW[str(value.dtype)])
    exact = tir.Var("exact", "float32")
    exponent = (tir.reinterpret("int32", exact) >> _MANTISSA) & 0xFF  # biased, so 1 is the least
    least = max(1, _BIAS + int(math.log2(limits.smallest_normal * limits.eps)))
    last_place = tir.max(exponent + int(math.log2(limits.eps)), least)
    unit = tir.reinterpret("float32", last_place << _MANTISSA)
    result = tir.nearbyint(exact / unit) * unit
    if limits.bits == 8:  # min and max would lose a NaN
        result = tir.Select(exact > limits.max, limits.max, result)
        result = tir.Select(exact < limits.min, limits.min, result)
    return tir.Cast(value.dtype, tir.Let(exact, tir.Cast("float32", value), result))
