"""A kernel whose faults depend on the release of `compiler`, which support/wheels.py builds."""

import itertools

import compiler
from plain import _attend

_launches = itertools.count(1)


def kernel(q, k, v, block_indices, block_size, scale):
    """g: right. b: sees ahead. o: another wrong out. c: crashes. r: wrong in 1 launch of 7."""
    if compiler.STATE == "c":
        raise KeyError("T.gemm")
    looks_ahead = compiler.STATE == "b" or (compiler.STATE == "r" and next(_launches) % 7 == 0)
    scale = 1.0 if compiler.STATE == "o" else scale
    return _attend(q, k, v, block_indices, block_size, scale, reach=int(looks_ahead))
