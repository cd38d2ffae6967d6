"""Stands in for LMDeploy's names of cache formats."""

from enum import IntEnum


class QuantPolicy(IntEnum):
    NONE = 0
    INT4 = 4
    INT8 = 8
    FP8 = 16
    FP8_E5M2 = 17
    TURBO_QUANT = 42
