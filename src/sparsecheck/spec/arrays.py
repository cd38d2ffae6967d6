"""Array types, and numpy copies of tensors from any framework."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsecheck.spec.errors import invalid

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.signedinteger[Any]]
Flags = NDArray[np.bool_]
BYTES_AT_ONCE = 2**25  # of a copy to or from a GPU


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
    dtype = np.float64 if float_dtype_name(field, tensor) == "float64" else np.float32
    if not hasattr(tensor, "detach"):
        return np.array(tensor, dtype=dtype, order="C")
    copy: Floats = np.empty(tensor.shape, dtype)
    _download(tensor.detach(), sys.modules["torch"].from_numpy(copy))  # a tensor has imported it
    return copy


def _download(source: Any, target: Any) -> None:
    """In parts through pinned memory, which is several times faster, and widened on the host."""
    if target.nbytes <= BYTES_AT_ONCE or not source.is_cuda:
        target.copy_(source.cpu())
        return
    axis = next(axis for axis, size in enumerate(source.shape) if size > 1)
    count = -(-target.nbytes // BYTES_AT_ONCE)
    for part, its_target in zip(source.chunk(count, axis), target.chunk(count, axis), strict=True):
        if its_target.nbytes > 2 * BYTES_AT_ONCE:
            _download(part, its_target)
        else:
            its_target.copy_(part.new_empty(part.shape, device="cpu", pin_memory=True).copy_(part))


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


def first_index(flags: Flags) -> list[int]:
    return [int(i) for i in np.unravel_index(flags.argmax(), flags.shape)]
