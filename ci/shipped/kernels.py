"""Each model as an adapter, with the domain of the real kernels that it stands for.

`kernels.py:unified` is a right twin, and `kernels.py:vllm-4405` is that model with a fault.
Lengths, heads, values and storage keep sparsecheck's defaults wherever the real kernel allows.
"""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dense
import serving
import sparse
import torch
from parts import Call

import sparsecheck
from sparsecheck import CaseView, Domain

FAULTS = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())


class Model(NamedTuple):
    function: Callable[..., Any]
    domain: Domain
    backward: bool = False
    alignment: str = "bottom-right"


def _attention(**keys: Any) -> Domain:
    return Domain(op="attention", **{"value_dim": "same", "head_dim": "64,128,256"} | keys)


_EITHER, _WINDOWS, _CAPS = "true,false", "none,16..4096", "none,30,50"
# A server never clears its pages, so anything may lie in what is not live.
_PAGED = {"cache": "paged", "layout": "packed", "page_size": "16,32,64", "dead_memory": "all"}
_PREFILL = _PAGED | {"queries": "all", "causal": _EITHER, "window": _WINDOWS}
_FLASH = {"layout": "all", "queries": "same,fewer,one,more", "causal": _EITHER}

MODELS = {
    "unified": Model(
        serving.unified,
        _attention(
            **_PAGED,
            head_dim="32..256:8",
            queries="same,fewer,one,few,mixed",
            window=_WINDOWS,
            softcap=_CAPS,
            sinks="all",
        ),
    ),
    "paged_decode": Model(
        serving.decode, _attention(**_PAGED, queries="one", softcap=_CAPS, splits="1..32")
    ),
    "even_decode": Model(
        serving.decode,
        _attention(
            dtype="fp16",
            head_dim="64,128",
            queries="one",
            length="128,256,512,1024,2048,4096",
            splits="2,4,8",
        ),
    ),
    "mla_decode": Model(
        serving.decode,
        Domain(op="mla-decode", cache="paged", value_dim=512, rope_dim=64, dead_memory="all"),
    ),
    "speculative": Model(
        serving.speculative,
        _attention(
            **_PAGED | {"page_size": "16,32,64,128"},
            queries="one,few",
            window=_WINDOWS,
            sinks="all",
        ),
    ),
    "batch_prefill": Model(serving.batch_prefill, _attention(**_PREFILL, softcap=_CAPS)),
    "split_prefill": Model(
        serving.split_prefill, _attention(**_PREFILL, head_dim="32..256:8", splits="1..32")
    ),
    "flash_forward": Model(dense.forward, _attention(**_FLASH, head_dim="16..256:8")),
    "plain_forward": Model(
        dense.forward,
        _attention(queries="same,fewer", causal=_EITHER, value_dim="same,64,128,256"),
    ),
    "biased": Model(
        dense.biased,
        _attention(
            head_dim="16..256:8",
            queries="same,fewer,one,more",
            causal=False,
            bias="normal,masking,sliding",
        ),
    ),
    "flash_backward": Model(  # FlashAttention 2.0
        dense.trained, _attention(**_FLASH, head_dim="16..256:8"), True, "top-left"
    ),
    "fla_attention": Model(
        dense.trained, _attention(layout="all", head_dim="16..256:8", value_dim="16..256:8"), True
    ),
    "fla_compression": Model(
        dense.trained,
        _attention(
            layout="all",
            head_dim="16..128:8",
            value_dim="16..256:8",
            group="16,32",
            queries="more",
            key_stride="16,32,64",
            query_offset=0,
        ),
        True,
    ),
    "sparse_mla": Model(
        sparse.sparse_mla,
        Domain(
            op="sparse-mla",
            value_dim=512,
            rope_dim=64,
            width="64..2048:64",
            empty_rows=_EITHER,
            dead_memory="all",
        ),
    ),
    "merge": Model(sparse.merge, Domain(op="merge", parts=2)),
    "top_k": Model(sparse.top_k, Domain(op="topk", dtype="float32,fp16,bf16")),
}


def _arguments(case: CaseView, model: Model) -> tuple[Any, ...]:
    t = case.tensors("thd")
    if case.op == "merge":
        return t.partial_out, t.partial_lse
    if case.op == "topk":
        return t.scores, t.starts, t.ends, case.top_k
    k_lens = t.cache_seqlens if case.cache else t.cu_seqlens_k.diff()
    call = Call(
        *(x.detach() for x in (t.q, t.k, t.v)),
        q_lens=[1] * len(t.q) if t.cu_seqlens is None else t.cu_seqlens.diff().tolist(),
        k_lens=k_lens.tolist(),
        top_left=model.alignment == "top-left" or case.query_offset == 0,
        is_packed=case.packed,
        indices=t.block_indices,
        **{n: getattr(case, n) for n in ("scale", "causal", "key_stride", "window", "softcap")},
        **{n: getattr(t, n) for n in ("block_table", "sinks", "bias", "grad_out")},
        splits=case.splits,
    )
    return (call,)


def __getattr__(name: str) -> Any:
    fault = name if name in FAULTS else ""
    if not (model := MODELS.get(FAULTS[name]["model"] if fault else name)):
        raise AttributeError(name)
    conventions = sparsecheck.Conventions(alignment=model.alignment, repeats="budget")

    @sparsecheck.adapter(model.domain, backward=model.backward, conventions=conventions)
    def kernel(case: CaseView) -> Any:
        arguments = _arguments(case, model)
        with torch.no_grad():
            return model.function(*arguments, fault)

    return kernel
