"""What is kept of a value that a kernel or its launcher computes."""

import zlib
from collections.abc import Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np


class Kind(Enum):
    INTEGER = auto()
    FLOAT = auto()
    FLAG = auto()
    POINTER = auto()
    TENSOR = auto()  # torch's
    DTYPE = auto()
    NONE = auto()
    OTHER = auto()


class Value(NamedTuple):
    kind: Kind
    shape: tuple[int, ...] = ()
    content: Hashable = None  # the number, if all elements are the same, or else a digest
    has_zero: bool = False
    has_minus_infinity: bool = False

    @property
    def is_mixed(self) -> bool:
        return isinstance(self.content, bytes)


_OTHER = Value(Kind.OTHER)
_OF_NUMPY = {"i": Kind.INTEGER, "u": Kind.INTEGER, "f": Kind.FLOAT, "b": Kind.FLAG}
_OF_PYTHON = {int: Kind.INTEGER, float: Kind.FLOAT, bool: Kind.FLAG, type(None): Kind.NONE}


def value_of(anything: Any) -> Value:
    """Types are told by name, since only the worker imports torch and Triton."""
    match type(anything).__name__:
        case "tensor" if isinstance(
            getattr(anything.handle, "data", None), np.ndarray | np.generic
        ):
            return _of_block(anything)
        case "constexpr":
            return value_of(anything.value)
        case "Tensor":
            return Value(Kind.TENSOR, (0,) * anything.ndim, id(anything))
        case "dtype":
            return Value(Kind.DTYPE, content=str(anything))
    if kind := _OF_PYTHON.get(type(anything)):
        return Value(kind, (), anything, anything == 0, anything == -np.inf)
    return _OTHER


def _of_block(block: Any) -> Value:
    data, dtype = np.asarray(block.handle.data), block.dtype
    kind = Kind.FLOAT if dtype.is_floating() else _OF_NUMPY.get(data.dtype.kind, Kind.OTHER)
    shape = data.shape if block.type.is_block() else ()
    first = data.flat[0].item()
    content = first if (data == first).all() else zlib.crc32(data.tobytes()).to_bytes(4)
    if dtype.is_ptr():
        return Value(Kind.POINTER, shape, content)
    is_float = kind is Kind.FLOAT
    return Value(
        kind, shape, content, is_float and not data.all(), is_float and data.min() == -np.inf
    )
