"""Show, without the harness, that each report's own trigger fails its fault and passes the twin.

python ci/shipped/triggers.py
"""

import math
import sys
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import dense
import parts
import serving
import sparse
import torch
from parts import Call
from torch import Tensor

LIMIT = 0.01  # of the largest true value, or of 1


class Trigger(NamedTuple):
    run: Callable[[str], Any]  # given a fault, or "" for the twin
    truth: dict[str, Tensor]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def packed(
    q_lens: list[int],
    k_lens: list[int],
    heads: int = 2,
    kv_heads: int = 1,
    dim: int = 64,
    **rest: Any,
) -> Call:
    value_dim = rest.pop("value_dim", dim)
    q, k = normal(sum(q_lens), heads, dim), normal(sum(k_lens), kv_heads, dim)
    v = normal(len(k), kv_heads, value_dim)
    return Call(q, k, v, q_lens, k_lens, **{"scale": dim**-0.5} | rest)


def paged(call: Call, size: int = 16, dead: float = 0, first_page: int = 0) -> Call:
    """The pages before `first_page` are never touched, and so take no memory."""
    pages = -(-max(call.k_lens) // size)
    table = first_page + torch.arange(len(call.k_lens) * pages).view(-1, pages)
    caches = [x.new_empty(first_page + table.numel(), size, *x.shape[1:]) for x in (call.k, call.v)]
    for cache, x in zip(caches, (call.k, call.v), strict=True):
        cache[first_page:] = dead
        for row, keys in zip(table, x.split(call.k_lens), strict=True):
            cache[row[0] :].flatten(0, 1)[: len(keys)] = keys
    return replace(call, k=caches[0], v=caches[1], block_table=table.int())


def truth(call: Call) -> dict[str, Tensor]:
    """Textbook attention in float64, of a call without pages. It shares nothing with the models."""
    leaves = [x.double().requires_grad_() for x in (call.q, call.k, call.v)]
    q, (k, v) = leaves[0], (x.repeat_interleave(call.group, 1) for x in leaves[1:])
    (n, i), (m, j) = (
        torch.tensor([(s, t) for s, length in enumerate(lengths) for t in range(length)])
        .view(-1, 2)
        .T.long()
        for lengths in (call.q_lens, call.k_lens)
    )
    past = (torch.tensor(call.k_lens) - torch.tensor(call.q_lens))[n] * (not call.top_left)
    p = ((i + past + 1) // (call.key_stride or 1) - 1)[:, None]
    shown = (n[:, None] == m) & ((j <= p) | (not call.causal)) & (j > p - (call.window or math.inf))
    if call.indices is not None:
        shown &= (call.indices.transpose(1, 2) == j).any(1)
    s = torch.einsum("ihd,jhd->ihj", q, k) * call.scale
    s = call.softcap * (s / call.softcap).tanh() if call.softcap else s
    s = s if call.bias is None else s + call.bias
    sinks = torch.full((q.shape[1],), -1e30) if call.sinks is None else call.sinks
    s = torch.cat([s.where(shown[:, None], -math.inf), sinks.expand(len(q), -1)[..., None]], -1)
    results = {"out": torch.einsum("ihj,jhd->ihd", s.softmax(-1)[..., :-1], v)}
    results["lse"] = s.logsumexp(-1)
    if call.grad_out is not None:
        gradients = torch.autograd.grad(results["out"], leaves, call.grad_out.double())
        results |= zip(("dq", "dk", "dv"), gradients, strict=True)
    return results


def of(model: Callable[[Call, str], Any], call: Call, stored: Call | None = None) -> Trigger:
    """`stored` is the same call as the kernel gets it."""
    return Trigger(lambda fault: model(stored or call, fault), truth(call))


def in_pages(model: Callable[[Call, str], Any], call: Call, **paging: Any) -> Trigger:
    return of(model, call, paged(call, **paging))


def latent(q_lens: list[int], k_lens: list[int], **rest: Any) -> Call:
    call = packed(q_lens, k_lens, 16, dim=576, **rest)
    return replace(call, v=call.k[..., :512])


def with_gradient(call: Call) -> Call:
    return replace(call, grad_out=normal(*call.new_out().shape))


def with_logits(call: Call, size: float) -> Call:
    """Every logit is about `size`."""
    call.q[..., 0], call.k[..., 0] = size / call.scale / 8, 8
    return call


def transposed(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def serving_triggers() -> Iterator[tuple[str, Trigger]]:
    unified, decode, prefill = serving.unified, serving.decode, serving.batch_prefill
    yield "vllm-4405", in_pages(unified, packed([40], [600], window=512))
    call = packed([1], [150], window=128)
    stored = paged(call)
    stored.v[0] = math.nan
    yield "vllm-30887", of(unified, call, stored)
    yield "vllm-56579", in_pages(unified, with_logits(packed([1], [40], softcap=50), 5000))

    yield "vllm-53856", in_pages(decode, packed([1], [37]), dead=math.nan)
    yield "vllm-47671", in_pages(decode, latent([1], [500]), size=480, first_page=7770)
    yield "flashinfer-350", in_pages(decode, with_logits(packed([1], [3], softcap=30), -100))
    yield "flashinfer-363", in_pages(decode, packed([1] * 3, [0, 90, 70], splits=2))
    yield "executorch-22133", in_pages(decode, with_logits(packed([1], [300], splits=4), 120))
    yield "tilelang-575", of(decode, packed([1], [512], splits=8, scale=0.5))
    yield "aiter-3641", in_pages(decode, latent([1], [5], splits=16))
    yield "flashinfer-787", in_pages(decode, latent([1], [40]))
    yield "flashinfer-942", in_pages(decode, latent([1, 1], [17, 40]), dead=math.nan)

    xqa = serving.speculative
    yield "tensorrt-llm-15739", in_pages(xqa, packed([4], [20], 8, sinks=normal(8) + 2))
    yield "flashinfer-3022", in_pages(xqa, packed([1], [100], dim=256), size=32)
    yield "flashinfer-4525", in_pages(xqa, packed([1], [40], 10, 2, sinks=normal(10)))

    yield "flashinfer-1072", in_pages(prefill, packed([30], [30], scale=0.3))
    yield "flashinfer-1148", in_pages(prefill, packed([37], [83], 28, 4, dim=128))
    yield "flashinfer-1533", in_pages(prefill, packed([200], [20]))
    call = packed([30], [30])
    yield "flashinfer-1865", in_pages(prefill, replace(call, q=normal(30, 4, 64)[:, :2]))

    split = serving.split_prefill
    yield "flash-attention-2550", in_pages(split, packed([4, 4], [300, 200], splits=2))
    call = packed([1] * 3, [300, 200, 90], 4, splits=2)
    yield "vllm-flash-attention-87", in_pages(split, call)


def dense_triggers() -> Iterator[tuple[str, Trigger]]:
    forward, biased, trained = dense.forward, dense.biased, dense.trained
    yield "flash-attention-a3a257c", of(forward, packed([50, 10], [50, 0]))
    yield "flash-attention-2470", of(forward, packed([64], [0], is_packed=False))
    call = packed([40], [40], dim=256)
    yield "flash-attention-2666", of(forward, replace(call, q=transposed(call.q)))
    yield "tilelang-864", of(forward, packed([64], [256]))
    yield "tilelang-1222", of(forward, packed([70], [70], causal=False))
    yield "pytorch-136905", of(forward, packed([40], [40], value_dim=128))

    hidden = torch.full((640, 640), -math.inf).half()
    mask = (hidden.triu(1) + hidden.tril(-10))[:, None]
    yield "pytorch-130014", of(biased, packed([640], [640], 1, causal=False, bias=mask))
    yield "pytorch-187225", _last_tile_of_a_long_mask()
    yield "xformers-952", of(biased, packed([65], [65], 8, causal=False, bias=normal(65, 8, 65)))
    call = packed([49], [49], causal=False, bias=normal(49, 2, 49))
    yield "segment-anything-fast-71", of(biased, call)

    call = packed([76, 34, 146], [1, 1, 1], 1, dim=32, top_left=True)
    call = replace(call, q=3 * call.q, k=3 * call.k, v=3 * call.v, grad_out=call.q * 0 + 1)
    yield "flash-attention-443", of(trained, call)
    call = with_logits(with_gradient(packed([20], [20], causal=False)), -20)
    yield "flash-attention-a4f148b", of(trained, call)
    call = with_gradient(packed([40], [40]))
    yield "flash-attention-9ee0ff1", of(trained, replace(call, grad_out=transposed(call.grad_out)))
    yield "fla-941", of(trained, with_gradient(packed([70], [70], dim=128)))
    call = packed([256], [4], 16, value_dim=256, key_stride=64, top_left=True)
    yield "fla-690", of(trained, with_gradient(call))


def _last_tile_of_a_long_mask(length: int = 73728) -> Trigger:
    """The mask's rows overlap in memory, so that it fits."""
    bias = (4 * normal(2 * length)).as_strided((length, 1, length), (1, 1, 1))
    call = packed([length], [length], 1, dim=16, causal=False, bias=bias)
    tile = replace(call, q=call.q[-64:], q_lens=[64], bias=bias[-64:])
    (sequence,) = call.sequences()
    return Trigger(lambda fault: dense.biased_tile(call, sequence, length - 64, fault), truth(tile))


def sparse_triggers() -> Iterator[tuple[str, Trigger]]:
    ids = torch.cat([torch.full((16,), -1), torch.arange(48)]).view(1, 1, 64)
    yield "vllm-48366", of(sparse.sparse_mla, latent([1], [60], indices=ids))
    call = latent([1], [60], indices=ids.flip(-1))
    k = torch.cat([torch.full_like(call.k[:1], math.inf), call.k])[1:]
    yield "miles-2079", of(sparse.sparse_mla, call, replace(call, k=k, v=k[..., :512]))

    zeros, empty = torch.zeros(4, 2, 2, 64).half(), torch.full((4, 2, 2), -math.inf)
    yield "vllm-28181", Trigger(lambda f: sparse.merge(zeros, empty, f), {"out": zeros[:, :, 0]})
    outs, lses = normal(4, 2, 2, 192)[..., :128], torch.randn(4, 2, 2)
    out = (outs * lses.softmax(-1)[..., None]).sum(2)
    yield "vllm-18807", Trigger(lambda fault: sparse.merge(outs, lses, fault), {"out": out})

    scores = torch.tensor([0.45, 1.01, -0.32, -2.12, 1.08, 1.96, 0.28, 0.05])
    yield "flashinfer-2308", _best(scores, 5, 4)
    yield "flashinfer-2605", _best(1 + torch.arange(65536) * 2.0**-23, 65536, 1024)


def _best(scores: Tensor, length: int, count: int) -> Trigger:
    bounds = torch.tensor([0]), torch.tensor([length])
    return Trigger(
        lambda fault: sparse.top_k(scores[None], *bounds, count, fault)[0].sort().values,
        {"out": scores[:length].topk(count).indices.sort().values},
    )


def symptom(trigger: Trigger, fault: str) -> str:
    """Empty if all is right."""
    parts.strays.clear()
    try:
        got = trigger.run(fault)
    except RuntimeError as error:
        return str(error)
    if not isinstance(got, dict):
        got = dict(zip(("out", "lse"), got if isinstance(got, tuple) else [got], strict=False))
    for name in sorted(got.keys() & trigger.truth.keys(), reverse=True):
        right = trigger.truth[name].detach().double()
        error = (got[name] - right).abs().max()
        if not error <= LIMIT * right.abs().max().clamp(min=1):
            return f"{name} is off by {error:.2g}"
    return " and ".join(f"a stray {access}" for access in sorted(parts.strays))


def main() -> int:
    torch.manual_seed(0)
    faults = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())
    shown = set()
    for triggers in (serving_triggers, dense_triggers, sparse_triggers):
        for fault, trigger in triggers():
            torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
            wrong, twin = symptom(trigger, fault), symptom(trigger, "")
            torch.use_deterministic_algorithms(False)
            print(f"{fault:26} {wrong or 'NOT SHOWN'}" + (f"; TWIN: {twin}" if twin else ""))
            if wrong and not twin:
                shown.add(fault)
    print(f"{len(shown)} of {len(faults)} faults are shown by their triggers")
    return int(shown != set(faults))


if __name__ == "__main__":
    sys.exit(main())
