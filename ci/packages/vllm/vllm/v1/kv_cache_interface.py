"""Stands in for vLLM's description of caches."""

from enum import IntEnum

KVQuantMode = IntEnum(
    "KVQuantMode",
    "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD",
    start=0,
)
