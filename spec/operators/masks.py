"""Attention under a block mask."""

from sparsecheck.spec.operators.base import NO_LISTS, PACKED, Operator

_MASKED = Operator("", selects="mask", fixed=NO_LISTS, defaults=PACKED)
OPERATORS = {
    "mask1d": _MASKED._replace(
        summary="a mask of key blocks for each token and KV head",
        presets=("mask1d", "mask1d-simulate"),
    ),
    "mask2d": _MASKED._replace(
        summary="a mask of tiles for each query head", per_query_head=True, per_query_block=True
    ),
}
