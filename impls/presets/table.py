"""The presets, as data. `vocabulary` gives the value that each parameter's name stands for."""

from collections.abc import Mapping
from typing import NamedTuple

from sparsecheck.recipes.extra_families import SINKS
from sparsecheck.recipes.operator_domains import LOOKAHEADS, WINDOWS


class Keyword(NamedTuple):
    """One that a function may name. A case that needs it is an error for one that does not."""

    names: tuple[str, ...]  # each has the same meaning
    adds: Mapping[str, str | None] = {}  # to the domain's keys; None is the operator's default
    is_always_passed: bool = False  # otherwise only if it is needed, or has no default
    is_never_none: bool = False  # so if it has no default, what it adds is all there is


class Preset(NamedTuple):
    op: str
    layout: str
    by_position: tuple[str, ...] = ()  # but by name, where the function has that name
    by_name: tuple[str, ...] = ()
    optional: tuple[Keyword, ...] = ()
    domain: Mapping[str, str] = {}  # of a function that names no optional keyword
    conventions: Mapping[str, str] = {}
    meanings: Mapping[str, str] = {}  # of the names that do not have their usual one here
    when_off: Mapping[str, float] = {}  # what these names take in place of None
    passes: tuple[str, ...] = ()  # features that it does, beside those of its optional keywords
    repeats_kv: bool = False  # each query head gets its own K, V and mask
    has_lse_by_head: bool = False  # it returns the LSE as [..., Hq, tokens]
    # Packages' presets with the same arguments laid out otherwise, and the names that mark each.
    lookalikes: Mapping[str, tuple[str, ...]] = {}


_QKV = "q", "k", "v"
_CAUSAL = Keyword(("causal",))
_VARLEN = Keyword(("cu_seqlens",), {"layout": "packed"}, is_never_none=True)
_CACHE = (
    Keyword(("left_padded",), {"cache": "left"}, is_always_passed=True),
    Keyword(("block_table",), {"cache": "paged"}, is_always_passed=True, is_never_none=True),
    Keyword(("num_splits",), {"splits": None}, is_always_passed=True),
)
_ONE_SPLIT = {"cache": "right", "splits": "1"}
_ANY_LENGTHS = {"queries": "same,fewer,one,more", "causal": "true,false", "value_dim": "same"}

_MASK1D = Preset(
    "mask1d",
    "thd",
    (*_QKV, "cu_seqlens_k", "cu_seqlens_q", "max_seqlen", "scale", "block_mask", "block_size"),
    optional=(_CAUSAL,),
)
_FLASH = Preset(
    "dense",
    "bthd",
    _QKV,
    ("softmax_scale", "causal"),
    optional=(
        Keyword(("window_size",), {"window": WINDOWS, "lookahead": LOOKAHEADS}),
        Keyword(("sinks", "s_aux", "learnable_sink"), {"sinks": ",".join(SINKS)}),
        Keyword(("softcap",), {"softcap": "2,15,30,50"}),
        Keyword(("alibi_slopes",), {"alibi": "heads,sequences"}),
        Keyword(("attention_chunk",), {"chunk": "16,40,64,100"}),
    ),
    domain=_ANY_LENGTHS | {"layout": "batched"},
    when_off={"softcap": 0.0, "attention_chunk": 0},
    conventions={"empty_lse": "any"},  # the releases of FlashAttention differ in it
    has_lse_by_head=True,
)

PRESETS = {
    "nsa": Preset(
        "nsa",
        "bthd",
        by_name=(*_QKV, "block_indices", "block_size", "scale"),
        optional=(
            Keyword(("block_counts",), {"counts": "tensor"}, is_never_none=True),
            _VARLEN,
            _CAUSAL,
        ),
        domain={"counts": "none", "layout": "batched"},
    ),
    "mask1d": _MASK1D,
    "mask1d-simulate": _MASK1D._replace(repeats_kv=True),
    "mask2d": _MASK1D._replace(op="mask2d", domain={"queries": "same,fewer"}),
    "decode": Preset(
        "decode",
        "thd",
        ("q", "k_cache", "v_cache"),
        ("cache_seqlens", "block_size"),
        optional=(
            Keyword(("block_indices",), {"blocks_as": "indices"}, is_always_passed=True),
            Keyword(("block_mask",), {"blocks_as": "mask"}, is_always_passed=True),
            *_CACHE,
            Keyword(("scale", "sm_scale"), {"scale": None}, is_always_passed=True),
            Keyword(("max_cache_seqlen",), is_always_passed=True),
            Keyword(("max_selected_blocks",), is_always_passed=True),
        ),
        domain=_ONE_SPLIT | {"blocks_as": "", "scale": "default"},
        lookalikes={"seer.decode_mask_leftpad": ("first_block_unmasked",)},
    ),
    "pooling": Preset(
        "pooling", "thd", ("q", "k", "cu_seqlens", "max_seqlen", "scale", "block_size")
    ),
    "nsa-full": Preset(
        "nsa-full",
        "bthd",
        by_name=(*_QKV, "g_cmp", "g_slc", "block_counts", "block_size", "scale"),
        optional=(
            Keyword(("g_swa",)),
            Keyword(("window_size",), {"window": WINDOWS}, is_never_none=True),
            _VARLEN,
        ),
        domain={"layout": "batched", "window": "none"},
        meanings={"block_counts": "top_k", "window_size": "window"},
    ),
    "flash_attn_func": _FLASH,
    "flash_attn_varlen_func": _FLASH._replace(
        layout="thd",
        by_position=(*_QKV, "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"),
        domain={**_FLASH.domain, "layout": "packed"},
    ),
    "flash_attn_with_kvcache": _FLASH._replace(
        op="attention",
        by_position=("q", "k_cache", "v_cache"),
        by_name=("cache_seqlens", *_FLASH.by_name),
        optional=(
            *_FLASH.optional,
            Keyword(("k",), {"append": "true"}),
            Keyword(("v",)),
            Keyword(("block_table",), {"cache": "paged"}, is_never_none=True),
            Keyword(
                ("page_table",), {"cache": "paged", "page_size": "1,16,64"}, is_never_none=True
            ),
            Keyword(("cache_leftpad",), {"cache": "left"}),
            Keyword(("num_splits",), {"splits": "2,3,4,7,20"}, is_always_passed=True),
            Keyword(("return_softmax_lse",), is_always_passed=True),
        ),
        domain={
            **_FLASH.domain,
            "queries": "fewer,one,few,same",
            "cache": "right",
            "page_size": "256",
        },
        meanings={"k": "k_new", "v": "v_new", "cache_seqlens": "cache_ends"},
    ),
    "sdpa": Preset(
        "dense",
        "bhtd",
        ("query", "key", "value"),
        ("is_causal", "scale"),
        optional=(Keyword(("enable_gqa",), {"group": None}), Keyword(("attn_mask",))),
        passes=("bias", "key_mask", "tree"),
        domain=_ANY_LENGTHS | {"group": "1"},
        conventions={"alignment": "top-left"},
    ),
    "sparse-mla": Preset(
        "sparse-mla",
        "bthd",
        ("q", "kv", "indices"),
        ("sm_scale", "d_v"),
        optional=(_VARLEN, _CAUSAL),
        domain={"layout": "batched"},
        meanings={"cu_seqlens": "cu_seqlens_q"},
        lookalikes={"flashmla.sparse_prefill": ("attn_sink", "topk_length")},
    ),
    "mla-decode": Preset(
        "mla-decode",
        "thd",
        ("q", "kv_cache", "cache_seqlens"),
        ("sm_scale", "d_v"),
        optional=_CACHE,
        domain=_ONE_SPLIT,
    ),
    "vertical-slash": Preset(
        "vertical-slash",
        "bhtd",
        ("query", "key", "value", "v_idx", "s_idx"),
        optional=(
            Keyword(("block_size_M", "block_size_N"), is_always_passed=True),
            Keyword(("sm_scale",), {"scale": "positive"}, is_always_passed=True),
        ),
        domain={"group": "1", "value_dim": "same", "scale": "default"},
    ),
    "indexer": Preset("indexer", "thd", ("q", "k", "k_scale", "weights", "starts", "ends")),
    "dsa": Preset(
        "dsa",
        "thd",
        ("q", "kv", "index_q", "index_k", "index_weights", "cu_seqlens_q", "cu_seqlens_k"),
        ("value_dim", "top_k", "scale"),
    ),
    "merge": Preset("merge", "thd", ("partial_out", "partial_lse")),
    "topk": Preset("topk", "thd", ("scores", "starts", "ends", "top_k")),
}
