"""What a recipe comes to: the kernel's arguments, the truth, its tolerances, and two verdicts.

tests/samples/pinned.jsonl holds these for some 300 recipes, so that a refactor shows that it has
changed none. After a change that is meant, run `python -m support.pinned` in tests/.
"""

import contextlib
import hashlib
import inspect
import json
from pathlib import Path

import numpy as np
import torch

import sparsecheck
from sparsecheck.files.case_file import parse_case
from sparsecheck.impls.presets import table
from sparsecheck.impls.presets.binding import adapt
from sparsecheck.oracle import evaluate
from sparsecheck.properties.judge.pass_rule import compare
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.features import FEATURES
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.verdict import Result
from support import ROOT

FILE = ROOT / "tests" / "samples" / "pinned.jsonl"
_SIZES = "sequences q_len k_len heads kv_heads group head_dim value_dim scale causal packed"
_TENSORS = "q k v grad_out cu_seqlens cu_seqlens_k block_mask cache_seqlens block_table"
_LACKED = {"pooling": "v", "indexer": "v", "topk": "q k v", "merge": "q k v"}
_MASKED = "q k v cu_seqlens_k cu_seqlens_q max_seqlen scale block_mask block_size causal="
_FLASH = "softmax_scale= causal= window_size= sinks="
# Each preset's operator, and all the parameters that it knows. Those with = have a default.
PRESETS = {
    "nsa": ("nsa", "q k v block_indices block_size scale block_counts= cu_seqlens= causal="),
    "mask1d": ("mask1d", _MASKED),
    "mask1d-simulate": ("mask1d", _MASKED),
    "mask2d": ("mask2d", _MASKED),
    "decode": (
        "decode",
        "q k_cache v_cache cache_seqlens block_size block_indices= block_mask= block_table= "
        "left_padded= num_splits= scale= sm_scale= max_cache_seqlen= max_selected_blocks=",
    ),
    "pooling": ("pooling", "q k cu_seqlens max_seqlen scale block_size"),
    "nsa-full": (
        "nsa-full",
        "q k v g_cmp g_slc block_counts block_size scale g_swa= window_size= cu_seqlens=",
    ),
    "flash_attn_func": ("dense", f"q k v {_FLASH}"),
    "flash_attn_varlen_func": (
        "dense",
        f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {_FLASH}",
    ),
    "sdpa": ("dense", "query key value is_causal= scale= enable_gqa="),
    "sparse-mla": ("sparse-mla", "q kv indices sm_scale d_v cu_seqlens= causal="),
    "mla-decode": (
        "mla-decode",
        "q kv_cache cache_seqlens sm_scale d_v block_table= num_splits= left_padded=",
    ),
    "vertical-slash": (
        "vertical-slash",
        "query key value v_idx s_idx block_size_M= block_size_N= sm_scale=",
    ),
    "indexer": ("indexer", "q k k_scale weights starts ends"),
    "topk": ("topk", "scores starts ends top_k"),
    "merge": ("merge", "partial_out partial_lse"),
    "flash_attn_with_kvcache": (
        "attention",
        f"q k_cache v_cache k= v= cache_seqlens= cache_leftpad= block_table= {_FLASH} softcap= "
        "alibi_slopes= num_splits= return_softmax_lse=",
    ),
}


def recipe_of(line):
    head = {"format": "sparsecheck-case", "version": 1, "kernel": {"name": "oracle"}}
    document = head | {"op": line["op"], "recipe": line["recipe"]}
    return parse_case(json.dumps(document).encode(), Path(FILE.name)).recipe


def arguments_of(recipe):
    """A digest of what an adapter gets in each layout, and a function under each preset."""
    case, seen = build_case(recipe), {}
    for layout in ("bthd", "bhtd", "thd"):

        def spy(view, layout=layout):
            t, names = view.tensors(layout), [*_TENSORS.split(), *recipe.operator.inputs]
            on = (key for key, _ in recipe.options if key not in recipe.operator.options)
            names += [name for key in on for name in FEATURES[key].tensors]
            names += ["block_indices", "block_counts"] * recipe.has_lists
            names = [name for name in names if name not in _LACKED.get(recipe.op, "").split()]
            sizes = [getattr(view, name) for name in (*_SIZES.split(), *recipe.operator.options)]
            raise _Called([*sizes, *(getattr(t, name) for name in names)])

        seen[layout] = _digest_of_call(sparsecheck.adapter(spy), case)
    for preset, (op, parameters) in PRESETS.items():
        if op == recipe.op:
            seen[preset] = _digest_of_call(adapt(table.PRESETS[preset], _spy(parameters)), case)
    return seen


def truth_of(recipe):
    """Three sums for each tensor and for its σ, since BLAS builds differ in the last bits."""
    case = build_case(recipe)
    truth = evaluate(case)
    figures = {
        "values": {name: _sums(x) for name, x in truth.values.items()},
        "sigmas": {name: _sums(x) for name, x in truth.sigmas.items()},
    }
    for key, factor in (("rounded", 1.0), ("off", 1.02)):
        tensors = {
            name: x if name in ("indices", "lse") else (x * factor).astype(np.float32)
            for name, x in truth.values.items()
        }
        comparisons = compare(case, Result(tensors), truth)
        figures[key] = sorted(name for name, found in comparisons.items() if found.is_wrong)
    return figures


class _Called(Exception):
    pass


def _spy(parameters):
    def kernel(*args, **kwargs):
        raise _Called(list(kernel.__signature__.bind(*args, **kwargs).arguments.items()))

    kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    kernel.__signature__ = inspect.Signature(
        inspect.Parameter(name.rstrip("="), kind, default=None if "=" in name else required)
        for name in parameters.split()
    )
    return kernel


def _digest_of_call(adapter, case):
    with contextlib.suppress(sparsecheck.InputError):
        try:
            adapter.run(case, "cpu")
        except _Called as call:
            return hashlib.sha256(repr(_spelt(call.args[0])).encode()).hexdigest()[:12]
    return "refused"


def _spelt(value):
    if isinstance(value, list | tuple):
        return [_spelt(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    numbers = value.detach().double().nan_to_num(nan=-12345.0).contiguous().numpy()
    strides = [step for step, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    digest = hashlib.sha256(numbers.tobytes()).hexdigest()
    return value.dtype, tuple(value.shape), strides, value.requires_grad, digest


def _sums(array):
    """The count of elements that are not finite, the norm, and a projection over that norm."""
    finite = np.where(np.isfinite(array), array, 0.0).ravel().astype(np.float64)
    norm = float(np.linalg.norm(finite))
    along = float(finite @ Noise(0, "pinned").normal(len(finite))) / norm if norm else 0.0
    return [int((~np.isfinite(array)).sum()), float(f"{norm:.9g}"), round(along, 7)]


def lines():
    return [json.loads(text) for text in FILE.read_text().splitlines()]


if __name__ == "__main__":
    rows = [
        {"op": line["op"], "recipe": line["recipe"], "arguments": arguments_of(recipe_of(line))}
        | truth_of(recipe_of(line))
        for line in lines()
    ]
    FILE.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
