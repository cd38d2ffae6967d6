"""Attention under a block mask."""

from sparsecheck.spec.operators.base import NO_LISTS, PACKED, Operator

_MASK1D = Operator(
    "a mask of key blocks for each token and KV head",
    selects="mask",
    fixed=NO_LISTS,
    defaults=PACKED,
)
OPERATORS = {
    "mask1d": _MASK1D,
    "mask2d": _MASK1D._replace(
        summary="a mask of tiles for each query head", per_query_head=True, per_query_block=True
    ),
}
