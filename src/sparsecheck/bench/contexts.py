"""Whole contexts, judged on the GPU."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.bench.figures import Figure, at_most, wrong
from sparsecheck.bench.judging import USUAL
from sparsecheck.bench.shapes import BLOCK, GROUP, KV_HEADS
from sparsecheck.bench.surroundings import alone, require_gpu
from sparsecheck.oracle import evaluate
from sparsecheck.oracle.devices import MEMORY_CAP, Device
from sparsecheck.recipes.build import build_case
from sparsecheck.run.assertion import verdict_on
from sparsecheck.spec.case import Case
from sparsecheck.spec.verdict import Verdict

_TOKENS, _MORE_TOKENS = 65_536, 262_144
_WRONG_BY = 1.05


def long_contexts() -> list[Figure]:
    require_gpu()
    return alone(_long_contexts, _TOKENS, _MORE_TOKENS, "cuda")


def _long_contexts(tokens: int, more_tokens: int, device: str) -> list[Figure]:
    figures = [_agreement(device)]  # it also loads the kernels that the oracle launches
    context = _Context(tokens, device)
    figures += [*context.figures(goal=10), context.with_one_wrong_row()]
    return figures + _Context(more_tokens, device).figures(goal=None)


def _agreement(device: str) -> Figure:
    """Values relative to their tensor's largest, and each tolerance relative to itself."""
    case, apart = build_case(replace(USUAL, q_lens=(1024,), k_lens=(1024,))), []
    ours, theirs = evaluate(case, device=Device()), evaluate(case, device=Device(device, 2**30))
    for name, values in ours.values.items():
        apart.append(abs(theirs.values[name] - values).max() / abs(values).max())
        sigmas = ours.sigmas[name]
        apart.append((abs(theirs.sigmas[name] - sigmas) / np.where(sigmas, sigmas, 1)).max())
    return at_most("numpy against the GPU, both in float64", float(np.max(apart)), 1e-12, "")


class _Context:
    """NSA's arguments, and what our Triton kernel makes of them."""

    def __init__(self, tokens: int, device: str) -> None:
        import torch

        from sparsecheck import triton_nsa
        from sparsecheck.bench.prefills import nsa_inputs

        q, k, v, self._grad_out, self._indices = nsa_inputs(tokens, device=device)
        self._leaves, self._tokens = [leaf.requires_grad_() for leaf in (q, k, v)], tokens
        out, _ = triton_nsa(q, k, v, self._indices, block_size=BLOCK)
        dq, dk, dv = torch.autograd.grad(out, self._leaves, self._grad_out)
        self._results = {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}

    def figures(self, goal: float | None) -> list[Figure]:
        import torch

        measure = f"NSA with gradients, T={self._tokens:,}, {GROUP * KV_HEADS}/{KV_HEADS} heads"
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.monotonic()
        verdict = self._verdict(self._results)
        seconds, peak = time.monotonic() - started, torch.cuda.max_memory_allocated() - held
        if verdict.detail or verdict.sampled:
            return [wrong(measure, verdict.detail or f"only a sample: {verdict.sampled}")]
        ends = torch.arange(1, self._tokens + 1, device=self._indices.device)[:, None, None]
        pairs = GROUP * int(
            ((ends - BLOCK * self._indices).clip(0, BLOCK))[self._indices >= 0].sum()
        )
        return [
            at_most(measure, seconds, goal, "s") if goal else Figure(measure, f"{seconds:.1f} s"),
            Figure(
                f"  for each of {pairs / 1e9:.1f} billion pairs", f"{1e9 * seconds / pairs:.2f} ns"
            ),
            at_most("  GPU memory", peak / 2**30, MEMORY_CAP / 2**30, "GiB"),
        ]

    def with_one_wrong_row(self) -> Figure:
        token, head = np.random.default_rng().integers((self._tokens, GROUP * KV_HEADS)).tolist()
        measure, out = f"  out 5% off at token {token:,}, head {head}", self._results["out"].clone()
        out[0, token, head] *= _WRONG_BY
        found = self._verdict({"out": out}).comparisons["out"]
        if not found.failed or (found.token, found.head) != (token, head):
            return wrong(measure, "not caught")
        return Figure(measure, f"caught, at {found.share:.1f} tolerances")

    def _verdict(self, results: dict[str, Any]) -> Verdict:
        q, k, v = self._leaves
        case = Case.from_nsa(q, k, v, self._indices, block_size=BLOCK, grad_out=self._grad_out)
        return verdict_on(case, results)
