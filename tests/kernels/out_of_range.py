"""Kernels that are right until a value leaves the range of a mask, or of float16."""

import torch

import sparsecheck

PLAIN = {"layout": "batched", "length": "1..400", "sequences": 1, "group": "1,2", "queries": "same"}
DENSE = sparsecheck.Domain(
    op="dense", dtype="fp16", head_dim=64, causal=True, window="none", sinks="none", **PLAIN
)
INDEXER = sparsecheck.Domain(op="indexer", head_dim=128, length="1..100", group=4)


def _dense(mask, sum_in):
    @sparsecheck.adapter(DENSE, backward=False)
    def kernel(case):
        t = case.tensors("bhtd")
        k, v = (each.float().repeat_interleave(case.group, 1) for each in (t.k, t.v))
        logits = t.q.float() @ k.mT * case.scale
        logits = logits + torch.full_like(logits, mask).triu(1)
        weights = (logits - logits.amax(-1, keepdim=True)).exp()
        return ((weights @ v).to(sum_in).float() / weights.sum(-1, keepdim=True)).to(t.q.dtype)

    return kernel


def _indexer(products_in):
    @sparsecheck.adapter(INDEXER, backward=False)
    def kernel(case):
        t = case.tensors("thd")
        products = (t.q.float() @ t.k[:, 0].float().T).to(products_in).float().relu()
        logits = (products * t.weights[..., None]).sum(1) * t.k_scale
        keys = torch.arange(logits.shape[1], device=case.device)
        is_outside = (keys < t.starts[:, None]) | (keys >= t.ends[:, None])
        return logits.masked_fill(is_outside, -torch.inf)

    return kernel


dense, indexer = _dense(-torch.inf, torch.float32), _indexer(torch.float32)
subtracts_the_largest_half = _dense(-65504.0, torch.float32)
sums_v_in_half = _dense(-torch.inf, torch.float16)
indexes_in_half = _indexer(torch.float16)
