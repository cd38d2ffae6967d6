"""Array types, and numpy copies of tensors from any framework."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.errors import invalid

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]


def dtype_name(field: str, tensor: Any) -> str:
    """A tensor's dtype without the framework's prefix, such as "bfloat16"."""
    if not (hasattr(tensor, "dtype") and hasattr(tensor, "shape")):
        raise invalid(field, tensor, "a tensor")
    return str(tensor.dtype).rpartition(".")[2]


def float_dtype_name(field: str, tensor: Any) -> str:
    name = dtype_name(field, tensor)
    if "float" not in name:
        raise invalid(f"{field}.dtype", name, "a floating-point type")
    return name


def copy_floats(field: str, tensor: Any) -> Floats:
    """An exact copy: float64 stays float64, and every narrower type becomes float32."""
    name = float_dtype_name(field, tensor)
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        if name not in ("float32", "float64"):  # widening is a copy already
            return np.ascontiguousarray(tensor.float().numpy())
        tensor = tensor.numpy()
    return np.array(tensor, dtype=np.float64 if name == "float64" else np.float32, order="C")


def copy_integers(field: str, tensor: Any) -> Integers:
    if isinstance(tensor, list | tuple):
        tensor = np.array(tensor)
    name = dtype_name(field, tensor)
    if "int" not in name:
        raise invalid(f"{field}.dtype", name, "an integer type")
    if hasattr(tensor, "detach"):
        tensor = tensor.cpu().numpy()
    return np.array(tensor, dtype=np.int64, order="C")


def copy_flags(tensor: Any) -> Flags:
    flags = tensor != 0
    return np.asarray(flags.cpu() if hasattr(flags, "detach") else flags)


def row_dots(left: Floats, right: Floats) -> Floats:
    """The sum of products along the last axis. Unlike `einsum`, it uses BLAS and heeds errstate."""
    dots: Floats = (left[..., None, :] @ right[..., None])[..., 0, 0]
    return dots


def first_index(flags: Flags) -> list[int]:
    return [int(i) for i in np.unravel_index(flags.argmax(), flags.shape)]
