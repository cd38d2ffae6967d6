"""Faults that show only where two features meet. With either alone, the kernel is right."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.fp8 import factors_of, rescaled
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import fault
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case
from sparsecheck.spec.features import Alibi, Bias, SoftCap
from sparsecheck.spec.masks import Chunks

TWO = "two features"
_CACHE = "keys in a cache"


def _cap_after(kind: type, scores: Any) -> Any:
    is_due = any(isinstance(score, kind) for score in scores)
    return sorted(scores, key=lambda score: is_due and isinstance(score, SoftCap))


def _page_size(at: HeadModel) -> int:
    cache = at.case.layout.cache
    return cache.page_size if cache and cache.kind == "paged" else 1


def page_factors(name: str, at: HeadModel) -> Any:
    """[K, channels]: those of the first token of each key's page."""
    return factors_of(name, at)[at.rows[at.keys // _page_size(at) * _page_size(at)], at.source]


@fault(TWO, "sinks_of_case", "a sink is counted in every split", needs=("sinks", "splits"))
def sink_in_every_split(sinks: Any, case: Case) -> Any:
    return sinks + np.log(case.layout.splits)


@fault(TWO, "sinks", "a sink is capped like a logit", needs=("sinks", "softcap"))
def sink_capped(sinks: Any, problem: Attention) -> Any:
    cap = problem.score(SoftCap)
    return cap.cap * np.tanh(sinks / cap.cap) if cap else sinks


@fault(
    TWO,
    "sinks_of_case",
    "a sink is counted once for each slot of a list",
    needs=("sinks", "blocks"),
)
def sink_in_every_slot(sinks: Any, case: Case) -> Any:
    return sinks + np.log(case.selection.width if case.selection else 1)


@fault(
    TWO, "sink_grad_lse", "the sinks' gradient lacks that of the LSE", needs=("sinks", "grad_lse")
)
def sink_lacks_lse_gradient(grad: Any, problem: Attention) -> Any:
    return 0 * grad


@fault(TWO, "scores", "the cap is applied after ALiBi", needs=("softcap", "alibi"))
def cap_after_alibi(scores: Any, at: HeadModel) -> Any:
    return _cap_after(Alibi, scores)


@fault(TWO, "scores", "the cap is applied after the bias", needs=("softcap", "bias"))
def cap_after_bias(scores: Any, at: HeadModel) -> Any:
    return _cap_after(Bias, scores)


@fault(TWO, "capped", "the cap is applied before K's scale", needs=("softcap", "fp8"))
def cap_before_k_scale(capped: Any, at: HeadModel) -> Any:
    factors = factors_of("k", at)[at.rows, at.source, 0]
    return factors * at.cap * np.tanh(at.plain / (factors * at.cap))


@fault(TWO, "first_key", "the window starts with a whole page", needs=("window", _CACHE))
def window_by_pages(first: Any, at: HeadModel) -> Any:
    return np.floor(first / _page_size(at)) * _page_size(at)


@fault(TWO, "behind", "ALiBi's distance counts the left padding", needs=("alibi", _CACHE))
def alibi_counts_padding(behind: Any, at: HeadModel) -> Any:
    return behind - at.span.origin


@fault(
    TWO,
    "key_mask_columns",
    "the key mask is indexed by a key's place in its page",
    needs=("key_mask", _CACHE),
)
def key_mask_by_place(keys: Any, at: HeadModel) -> Any:
    return keys % _page_size(at) if _page_size(at) > 1 else keys


@fault(TWO, "k", "a token's K scale is that of its page's first token", needs=("fp8", _CACHE))
def scales_are_not_paged(k: Any, at: HeadModel) -> Any:
    return rescaled("k", k, page_factors("k", at), at)


@fault(TWO, "in_chunk", "chunks are ignored if there is a window", needs=("window", "chunk"))
def window_overrides_chunk(shown: Any, at: HeadModel) -> Any:
    return shown | bool(at.problem.band.behind)


@fault(TWO, "window", "over strided keys, the window counts tokens", needs=("window", "offset"))
def window_counts_tokens(window: Any, at: HeadModel) -> Any:
    return np.ceil(window / at.span.stride)


@fault(TWO, "tree", "with splits, the tree mask is ignored", needs=("tree", "splits"))
def split_path_lacks_tree(tree: Any, at: HeadModel) -> Any:
    return tree | (at.case.layout.splits > 1)


@fault(
    TWO,
    "bias_columns",
    "under a selection, the bias's columns count inside a block",
    needs=("bias", "blocks"),
)
def bias_by_slot(keys: Any, at: HeadModel) -> Any:
    return keys % at.size if at.case.selection else keys


@fault(
    TWO,
    "behind",
    "ALiBi takes a key's place in its chunk for its position",
    needs=("alibi", "chunk"),
)
def alibi_counts_in_chunk(behind: Any, at: HeadModel) -> Any:
    chunks = at.problem.mask(Chunks)
    return behind + at.keys // chunks.size * chunks.size if chunks else behind
