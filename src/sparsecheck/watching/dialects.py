"""How each preset's calls are spelled. A package's preset is code, so its spelling is here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sparsecheck.impls.packages import package_presets
from sparsecheck.impls.packages.preset import PackagePreset
from sparsecheck.impls.presets.table import PRESETS, Preset
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.errors import InputError, require_choice

Arguments = dict[str, Any]


class Dialect(NamedTuple):
    like: str  # the preset that replays a call
    preset: Preset
    conventions: Conventions
    package: PackagePreset | None = None
    completed: Callable[[Arguments], Arguments] = dict  # it mends what `Case.of` would be given
    returns_only_out: bool = False


class _Spelling(NamedTuple):
    layout: str
    meanings: Mapping[str, str] = {}
    has_lse_by_head: bool = False
    completed: Callable[[Arguments], Arguments] = dict
    returns_only_out: bool = False


def _with_lists_by_token(given: Arguments) -> Arguments:
    return given | {"block_indices": given["block_indices"].transpose(0, 1)}


def _in_tiles_of(size: int) -> _Spelling:
    def completed(given: Arguments) -> Arguments:
        lengths = given["block_lengths"].expand(len(given["q"]), -1)
        return given | {"block_size": size, "causal": False, "block_lengths": lengths}

    prefix, suffix = ("", "") if size == 64 else ("logical_", f"_{size}")
    meanings = {"block_map": "block_mask", "variable_block_sizes": "block_lengths"}
    named = {f"{prefix}{name}{suffix}": meaning for name, meaning in meanings.items()}
    return _Spelling("bhtd", named, completed=completed, returns_only_out=True)


_FLASH = _Spelling("thd", {"seqused_k": "cache_seqlens"}, has_lse_by_head=True)
_FLA = _Spelling("bthd", {"window_size": "window", "sink_bias": "sinks"})
_SEER = _Spelling("thd", {"dense_block_mask": "block_mask"})
_VARLEN = {"cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k", "max_q": "q_len"}
_SPELLINGS = {
    "fa2.varlen fa2.paged fa3.varlen fa3.paged fa3.sinks fa3.mla_prefill": _FLASH,
    "fa4.varlen fa4.mla_prefill fa4.cached": _FLASH,
    "fa4.batched": _FLASH._replace(layout="bthd"),
    "fla.nsa fla.attn": _FLA,
    "fla.nsa_full": _FLA._replace(meanings={"block_counts": "top_k"}),
    "fsa.topk_sparse_attention fsa.nsa_ref": _Spelling(
        "thd", {"topk_idx": "block_indices"}, completed=_with_lists_by_token
    ),
    "seer.mask1d seer.mask1d_simulate seer.mask2d": _SEER,
    "seer.decode_indices seer.decode_indices_triton seer.decode_mask": _SEER,
    "torch.varlen_attn": _FLASH._replace(meanings=_VARLEN | {"max_k": "k_len"}),
    "vsa.block_sparse_attn": _in_tiles_of(64),
    "vsa.block_sparse_attn_128": _in_tiles_of(128),
    "vsa.block_sparse_attn_256": _in_tiles_of(256),
}
SPELLINGS = {name: spelling for names, spelling in _SPELLINGS.items() for name in names.split()}
# Passed by a preset, beside the parameters that it lists.
_ALSO_PASSED = {"fa3.sinks": ("s_aux",)}


def dialect_of(like: Any) -> Dialect:
    like = str(like).strip().lower()
    if like in PRESETS:
        assumed = Conventions(repeats="budget").override(PRESETS[like].conventions)
        return Dialect(like, PRESETS[like], assumed)
    require_choice("like", like, [*PRESETS, *package_presets()])
    package = package_presets()[like]
    conventions = package.capabilities.conventions
    if like.startswith("torch.sdpa_"):  # the model, and not the preset, chooses the back end
        return Dialect("sdpa", PRESETS["sdpa"], conventions)
    if like not in SPELLINGS:
        raise InputError(
            f"{like} builds its arguments in a way that cannot be read back from a call; expected "
            f"one of {', '.join([*PRESETS, *SPELLINGS])}, or a wrapper with such a signature"
        )
    spelling = SPELLINGS[like]
    preset = Preset(
        package.capabilities.forward.op,
        spelling.layout,
        by_name=(*package.parameters, *_ALSO_PASSED.get(like, ())),
        meanings=spelling.meanings,
        has_lse_by_head=spelling.has_lse_by_head,
    )
    return Dialect(
        like, preset, conventions, package, spelling.completed, spelling.returns_only_out
    )
