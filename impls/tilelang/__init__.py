"""Selected-block attention in TileLang. CPU tensors run on TileLang's CPU target."""

from sparsecheck.impls.tilelang.function import tilelang_nsa

__all__ = ["tilelang_nsa"]
