"""Refuse arguments that fit together and yet mean nothing, which the oracle would guess at."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.axes import SCALES, Shapes, is_in_fp8
from sparsecheck.spec.errors import InputError, invalid
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.problem import USUAL_BLOCK

Given = Mapping[str, Any]
# The first of each pair needs the second.
_NEEDS = (
    *(("k_new", "v_new"), ("v_new", "k_new"), ("k_new", "cache_seqlens")),
    *(("block_table", "cache_seqlens"), ("left_padded", "cache_seqlens")),
    *(("grad_lse", "grad_out"), ("block_counts", "block_indices")),
    *(("block_indices", "block_size"), ("block_mask", "block_size")),
    ("block_lengths", "block_size"),
)
_EXCLUDES = (
    *(("left_padded", "block_table"), ("block_indices", "block_mask")),
    *(("cu_seqlens_k", "cache_seqlens"), ("grad_out", "cache_seqlens"), ("k_new", "left_padded")),
    *((own, other) for own in ("k_new", "tree_mask") for other in ("key_stride", "query_offset")),
)


def check_names(op: str, given: Given) -> None:
    names = {name for name, value in given.items() if value is not False}
    names |= {"block_size"} if OPERATORS[op].by_token else set()
    for one, other in _NEEDS:
        if one in names and other not in names:
            raise InputError(f"{one} is given without {other}; expected both")
    for one, other in _EXCLUDES:
        if {one, other} <= names:
            raise InputError(f"{one} and {other} are both given; expected at most one")
    if is_in_fp8(op, given):
        if "grad_out" in names:
            raise InputError("grad_out is given and k is in fp8; expected no gradients")
    elif OPERATORS[op].attends and (of_fp8 := sorted(names & {*SCALES, "scale_group", "k_rope"})):
        raise InputError(f"{of_fp8[0]} is given and k is not in fp8; expected float8_e4m3fn")
    if "lookahead" in names and given.get("causal", True):
        raise InputError("lookahead is given and the case is causal; expected causal=False")
    if op == "nsa-full" and ("window" in names) != ("g_swa" in names):
        raise InputError("only one of window and g_swa is given; expected both or neither")


def check_sizes(op: str, given: Given, shapes: Shapes) -> None:
    sizes, q_lens, k_lens = shapes
    if "value_dim" in given and given["value_dim"] > sizes["D"]:
        raise invalid("value_dim", given["value_dim"], f"at most k's {sizes['D']} channels")
    if op == "nsa-full" and np.greater(q_lens, k_lens).any():
        raise invalid("the query lengths", q_lens, f"at most the keys', {k_lens}, in nsa-full")

    def require(axis: str, what: str, *allowed: int) -> None:
        if axis in sizes and sizes[axis] not in allowed:
            raise invalid(what, sizes[axis], " or ".join(map(str, dict.fromkeys(allowed))))

    longest, kv_heads = max(k_lens, default=0), sizes.get("Hkv", 1)
    if op == "dsa":
        require("Hkv", "k's head count", 1)
    require("H", "the selection's head count", kv_heads, sizes.get("Hq", 1))
    require("longest", "the number of keys in bias", longest)
    if OPERATORS[op].is_latent and is_in_fp8(op, given):
        require("D", "q's channel count", sizes["Dv"] + sizes.get("R", 0))
    for name, axis, of in (
        ("k", "Gk", "Dv" if OPERATORS[op].is_latent else "D"),
        ("v", "Gv", "Dv"),
    ):
        require(f"{name}_scale_heads", f"the length of {name}_scale", 1, kv_heads)
        groups = -(-sizes.get(of, 1) // given.get("scale_group", sizes.get(of, 1)))
        require(axis, f"the last axis of {name}_scale, given scale_group,", groups)
    places = sizes["capacity"] if given.get("left_padded") else longest
    for axis, what, least in (
        ("new", "the number of tree_mask's rows", max(q_lens, default=0)),
        ("keys", "the number of keys in key_mask", longest),
        (
            "sized",
            "the number of block_lengths",
            -(-places // given.get("block_size", USUAL_BLOCK)),
        ),
    ):
        if sizes.get(axis, least) < least:
            raise invalid(what, sizes[axis], f"at least {least}")


def check_lines(arrays: Given, keys: int) -> None:
    for name in arrays.keys() & {"columns", "diagonals"}:
        ids = np.sort(arrays[name])
        if (ids < 0).any() or (ids >= keys).any() or (np.diff(ids) == 0).any():
            raise InputError(f"{name} must be distinct numbers below {keys}, from 0")
        if name == "diagonals" and ids[..., 0].any():
            raise InputError("diagonals lacks 0 in some head; expected it in every list")
