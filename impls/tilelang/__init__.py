"""Every operator in TileLang. CPU tensors run on TileLang's CPU target."""

from sparsecheck.impls.tilelang.decode import tilelang_decode
from sparsecheck.impls.tilelang.function import tilelang_nsa
from sparsecheck.impls.tilelang.masks import tilelang_mask1d, tilelang_mask2d, tilelang_simulate
from sparsecheck.impls.tilelang.pooling import tilelang_pooling

__all__ = [
    "tilelang_decode",
    "tilelang_mask1d",
    "tilelang_mask2d",
    "tilelang_nsa",
    "tilelang_pooling",
    "tilelang_simulate",
]
