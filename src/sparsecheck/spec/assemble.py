"""Make an operator's problem of its named arguments. `inputs` and `settings` give them back."""

from collections.abc import Mapping
from typing import Any

from sparsecheck.spec.attention import Attention, GatedNsa, Pooling
from sparsecheck.spec.masks import Band, Blocks, Lines, Mask
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.problem import USUAL_BLOCK, Indexer, Problem, TopK
from sparsecheck.spec.tensors import BRANCHES


def assemble(op: str, given: Mapping[str, Any], selection: Blocks | None) -> Problem:
    """`given` has lengths and origins too, and its tensors' sequences lie end to end."""
    operator, size = OPERATORS[op], given.get("block_size", USUAL_BLOCK)

    def fields(*names: str) -> dict[str, Any]:
        return {name: given[name] for name in names if name in given}

    common = fields("q_lens", "k_lens", "origins", "dtype") | {"tile": size}
    if operator.problem is TopK:
        return TopK(**common, **fields("starts", "ends", "scores", "top_k"))
    if operator.problem is Indexer:
        return Indexer(**common, **fields("starts", "ends", "q", "k", "weights", "k_scale"))

    common |= fields("q", "k", "grad_out", "scale")
    if operator.problem is Pooling:
        return Pooling(**common, v=given["k"][..., :0])
    if operator.problem is GatedNsa:
        gates = {name: given[f"g_{name}"] for name in BRANCHES if f"g_{name}" in given}
        return GatedNsa(**common, **fields("v", "top_k"), gates=gates, window=given.get("window"))

    ahead = 0 if given["causal"] else given.get("lookahead")
    masks: list[Mask] = [Band(given.get("window"), ahead), *filter(None, [selection])]
    if "columns" in given:
        masks.append(Lines(given["columns"], given["diagonals"], size))
    v = given["k"][..., : given["value_dim"]] if operator.is_latent else given["v"]
    return Attention(
        **common, **fields("sinks"), v=v, v_in_k=operator.is_latent, masks=tuple(masks)
    )
