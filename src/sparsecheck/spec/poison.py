"""The NaN that fills uninitialised tensors. No arithmetic produces its bits."""

import numpy as np

from sparsecheck.spec.arrays import Flags, Floats

POISON_BITS = 0xFFFA  # repeated, it is NaN in every format from 16 bits up
_AS_FLOAT32 = 0xFFFA0000, 0xFFFF4000, 0xFFFAFFFA  # from bfloat16, float16 and float32


def is_poison(values: Floats) -> Flags:
    return np.isin(values.astype(np.float32).view(np.uint32), _AS_FLOAT32)
