"""Make an operator's problem of its named arguments. `inputs` and `settings` give them back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsecheck.spec.attention import Attention, GatedNsa, IndexedMla, Pooling
from sparsecheck.spec.features import FEATURES, Score
from sparsecheck.spec.masks import Band, Blocks, Lines, Mask
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.problem import USUAL_BLOCK, Indexer, Merge, Problem, TopK
from sparsecheck.spec.quantized import Quantized
from sparsecheck.spec.tensors import BRANCHES


def assemble(op: str, given: Mapping[str, Any], selection: Blocks | None) -> Problem:
    """`given` has lengths and origins too, and its tensors' sequences lie end to end."""
    operator, size = OPERATORS[op], given.get("block_size", USUAL_BLOCK)

    def fields(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    common = fields("q_lens", "k_lens", "origins", "dtype") | {"tile": size}
    if operator.problem is Merge:
        return Merge(**common, **fields("partial_out", "partial_lse"))
    if operator.problem is TopK:
        return TopK(**common, **fields("starts", "ends", "scores", "top_k"))
    if operator.problem is Indexer:
        return Indexer(**common, **fields("starts", "ends", "q", "k", "weights", "k_scale"))

    common |= fields("q", "k", "grad_out", "scale")
    if operator.problem is Pooling:
        return Pooling(**common, v=given["k"][..., :0])
    if operator.problem is IndexedMla:
        own = fields("index_q", "index_k", "top_k") | {"weights": given["index_weights"]}
        return IndexedMla(**common | _keys_and_values(given, is_latent=True), **own)
    if operator.problem is GatedNsa:
        gates = {name: given[f"g_{name}"] for name in BRANCHES if f"g_{name}" in given}
        return GatedNsa(**common, **fields("v", "top_k"), gates=gates, window=given.get("window"))

    ahead = 0 if given["causal"] else given.get("lookahead")
    masks: list[Mask] = [Band(given.get("window"), ahead), *filter(None, [selection])]
    if "columns" in given:
        masks.append(Lines(given["columns"], given["diagonals"], size))
    values = [
        feature.kind(given[feature.arguments[0]])
        for feature in FEATURES.values()
        if feature.kind and feature.arguments[0] in given
    ]
    return Attention(
        **common | _keys_and_values(given, operator.is_latent),
        **fields("sinks", "grad_lse", "key_stride", "query_offset"),
        masks=(*masks, *(value for value in values if isinstance(value, Mask))),
        scores=tuple(value for value in values if isinstance(value, Score)),
        appends="k_new" in given,
    )


def _keys_and_values(given: Mapping[str, Any], is_latent: bool) -> dict[str, Any]:
    meant, fp8 = {name: given[name] for name in ("k" if is_latent else "kv")}, None
    if "kv_dtype" in given:
        scales = {name: given[f"{name}_scale"] for name in meant if f"{name}_scale" in given}
        fp8 = Quantized(scales, given.get("scale_group"))
        meant = {name: fp8.meant(name, stored) for name, stored in meant.items()}
    if is_latent:
        meant["v"] = meant["k"][..., : given["value_dim"]]
    if "k_rope" in given:
        meant["k"] = np.dstack([meant["k"], given["k_rope"]])
    return meant | {"quantized": fp8, "v_in_k": is_latent}
