"""Faults in widening fp8 keys and values. Each stage is [K, channels]."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault

FP8 = "fp8"


def factors_of(name: str, at: HeadModel) -> Any:
    """[key tokens, Hkv, channels]"""
    fp8, shape = at.problem.quantized, getattr(at.problem, name).shape
    name, stored = ("k", at.problem.value_dim) if at.problem.v_in_k else (name, shape[2])
    factors = np.ones(shape)
    factors[..., :stored] = fp8.factors(name, stored) if fp8 else 1.0
    return factors


def rescaled(name: str, values: Any, factors: Any, at: HeadModel) -> Any:
    """With those factors in place of its own."""
    return values / factors_of(name, at)[at.rows, at.source] * factors


@fault(FP8, "v", "V's scale is ignored", needs=("fp8",))
def v_scale_ignored(v: Any, at: HeadModel) -> Any:
    return rescaled("v", v, 1.0, at)


@fault(FP8, "v", "V is multiplied by K's scale", needs=("fp8",))
def v_takes_k_scale(v: Any, at: HeadModel) -> Any:
    return rescaled("v", v, factors_of("k", at)[at.rows, at.source, :1], at)


@fault(FP8, "k", "every head uses the K scale of head 0", needs=("fp8",))
def k_scale_of_first_head(k: Any, at: HeadModel) -> Any:
    return rescaled("k", k, factors_of("k", at)[at.rows, 0], at)


@fault(FP8, "k", "all channels use the K scale of the first group", needs=("fp8",))
def k_scale_of_first_group(k: Any, at: HeadModel) -> Any:
    return rescaled("k", k, factors_of("k", at)[at.rows, at.source, :1], at)


@fault(FP8, "v", "16 keys share the V scale of the first of them", needs=("fp8",))
def v_scale_of_tile(v: Any, at: HeadModel) -> Any:
    return rescaled("v", v, factors_of("v", at)[at.rows[at.keys // 16 * 16], at.source], at)


@fault(FP8, "k", "K is read as e4m3fnuz, which halves it", needs=("fp8",))
def fp8_bias_is_eight(k: Any, at: HeadModel) -> Any:
    return k / 2 if at.problem.quantized else k
