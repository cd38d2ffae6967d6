"""Every operator in TileLang. CPU tensors run on TileLang's CPU target."""

from sparsecheck.impls.tilelang.attention import tilelang_attention
from sparsecheck.impls.tilelang.decode import tilelang_decode
from sparsecheck.impls.tilelang.dense import tilelang_dense
from sparsecheck.impls.tilelang.dsa import tilelang_dsa
from sparsecheck.impls.tilelang.function import tilelang_nsa
from sparsecheck.impls.tilelang.indexer import tilelang_indexer
from sparsecheck.impls.tilelang.masks import tilelang_mask1d, tilelang_mask2d, tilelang_simulate
from sparsecheck.impls.tilelang.merge import tilelang_merge
from sparsecheck.impls.tilelang.mla import tilelang_mla_decode, tilelang_sparse_mla
from sparsecheck.impls.tilelang.nsa_full import tilelang_nsa_full
from sparsecheck.impls.tilelang.pooling import tilelang_pooling
from sparsecheck.impls.tilelang.topk import tilelang_topk
from sparsecheck.impls.tilelang.vertical_slash import tilelang_vertical_slash

__all__ = [
    "tilelang_attention",
    "tilelang_decode",
    "tilelang_dense",
    "tilelang_dsa",
    "tilelang_indexer",
    "tilelang_mask1d",
    "tilelang_mask2d",
    "tilelang_merge",
    "tilelang_mla_decode",
    "tilelang_nsa",
    "tilelang_nsa_full",
    "tilelang_pooling",
    "tilelang_simulate",
    "tilelang_sparse_mla",
    "tilelang_topk",
    "tilelang_vertical_slash",
]
