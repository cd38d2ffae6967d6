"""Arithmetic on numpy arrays and on a device's tensors alike, through the array API.

Both are annotated as numpy's. What the API lacks, or numpy does slowly, is spelled here twice.
"""

import functools
from itertools import pairwise
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from sparsecheck.spec.arrays import Floats, Integers

Array = NDArray[Any]
_LEAST_RUN = 8  # rows, from which a slice is added faster than its elements are


def namespace(array: Array) -> Any:
    """numpy serves as it is: its wrapper is slow to import, and slower to call."""
    return np if isinstance(array, np.ndarray) else array_namespace(array)


def beside(other: Array, array: Any) -> Array:
    """`array`, moved to where `other` lies."""
    if isinstance(other, np.ndarray):
        return on_host(array)
    return namespace(other).asarray(array, device=other.device)


def on_host(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    host = array.detach().cpu()
    taken: Array = (
        host.float() if host.is_floating_point() and host.itemsize < 4 else host
    ).numpy()
    return taken


def cast(array: Array, dtype: str) -> Array:
    xp = namespace(array)
    converted: Array = xp.asarray(array, dtype=getattr(xp, dtype))
    return converted


def zeros_beside(other: Array, *shape: int, dtype: str = "float64") -> Array:
    xp = namespace(other)
    place = {} if xp is np else {"device": other.device}
    zeros: Array = xp.zeros(shape, dtype=getattr(xp, dtype), **place)
    return zeros


def transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)


def row_dots(left: Floats, right: Floats) -> Floats:
    """The sum of products along the last axis. In numpy it uses BLAS, and heeds errstate."""
    if not isinstance(left, np.ndarray):
        return row_sums(left * right)
    dots: Floats = (left[..., None, :] @ right[..., None])[..., 0, 0]
    return dots


def row_sums(rows: Floats) -> Floats:
    """In numpy a product with ones is several times faster than `sum`."""
    is_numpy = isinstance(rows, np.ndarray)
    sums: Floats = rows @ _ones(rows.shape[-1], rows.dtype) if is_numpy else rows.sum(-1)
    return sums


def add_at(total: Array, places: Integers, terms: Array) -> None:
    """total[places] += terms, where a place may come twice. All but the first axis are whole."""
    if not isinstance(total, np.ndarray):
        total.index_add_(0, places, terms)
    elif total.ndim == 1:
        np.add.at(total, places, terms)
    elif _LEAST_RUN * len(gaps := np.flatnonzero(places[1:] != places[:-1] + 1)) < len(places):
        for start, stop in pairwise([0, *(gaps + 1).tolist(), len(places)]):
            total[places[start] : places[stop - 1] + 1] += terms[start:stop]
    else:
        elements = places[:, None] * total.shape[1] + np.arange(total.shape[1])
        np.add.at(total.reshape(-1), elements.ravel(), terms.astype(total.dtype).ravel())


@functools.lru_cache(maxsize=64)
def _ones(length: int, dtype: Any) -> Floats:
    return np.ones(length, dtype)
