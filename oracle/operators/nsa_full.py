"""All of NSA. Each branch is an attention case of its own, whose dO is the gated one."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sparsecheck.oracle import attention
from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.oracle.rounding import weight_deviations
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.tiling import tiles
from sparsecheck.oracle.truth import SIGMAS, Truth
from sparsecheck.oracle.visibility import last_keys
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.case import Case
from sparsecheck.spec.selection import Selection

Estimate = tuple[Floats, Floats]  # values and their deviations


def evaluate_full_nsa(case: Case, threads: int) -> Truth:
    """On the best blocks, with no bound where a near-tie matters. `given` has a kernel's own."""
    stages = Stages(case, threads)
    truth = stages.on_blocks(stages.ranking.best(case.top_k))
    contested = stages.ranking.contested(case.top_k)
    rows = contested.any(axis=2).repeat(case.group, axis=1)
    keys = stages.keys_in(contested)
    unknown = dict.fromkeys(("o_slc", "out", "dq", "dg_slc"), rows) | {"dk": keys, "dv": keys}
    sigmas = dict(truth.sigmas)
    for name in unknown.keys() & sigmas.keys():
        sigmas[name] = np.where(unknown[name].T, np.inf, sigmas[name].T).T
    return replace(truth, sigmas=sigmas, on_indices=stages.on_blocks)


class Stages:
    """Those before the choice of blocks are worked out once."""

    def __init__(self, case: Case, threads: int) -> None:
        self._case, self._threads, self._size = case, threads, case.selection.block_size
        self._spans = list(case.sequences())
        self._position = np.concatenate([last_keys(case, span) for span in self._spans])
        starts = [np.arange(s.keys.start, s.keys.stop, self._size) for s in self._spans]
        self._block_starts = np.concatenate(starts)
        self._block_lengths = np.diff(self._block_starts, append=case.keys)
        self._precision = replace(case.precision, rounds_operands=True)

        self._means = {"k_cmp": self._pooled(case.k), "v_cmp": self._pooled(case.v)}
        # A kernel may round the means or keep them in float32.
        means, is_used = self._means["k_cmp"][0], np.isfinite(self._means["k_cmp"][1])
        self._k_doubt = np.where(is_used, 2 * abs(case.precision.round(means) - means), 0.0)
        blocks = np.arange(max(1, case.most_blocks))
        complete = np.where(blocks < (self._position[:, None] + 1) // self._size, blocks, -1)
        self._compressed = self._branch(
            "cmp",
            k=means,
            v=self._means["v_cmp"][0],
            k_lens=case.rows_of("k_cmp"),
            selection=Selection(complete[:, None].repeat(case.kv_heads, axis=1), 1),
            causal=False,
        )
        self._by_choice: dict[bytes, Truth] = {}

    @cached_property
    def ranking(self) -> Ranking:
        return self._rank(self._compressed)

    def attention_of(self, branch: str, indices: Integers | None = None) -> Case:
        """indices: [query tokens, Hkv, top_k], by default the best."""
        if branch == "cmp":
            return self._compressed
        if branch == "swa":
            return self._branch("swa", op="dense", options={"window": self._case.options["window"]})
        indices = self.ranking.best(self._case.top_k) if indices is None else indices
        return self._branch("slc", selection=Selection(indices, self._size))

    @cached_property
    def _branches(self) -> dict[str, Truth]:
        # The pooled values have been rounded once before any product.
        coarse = replace(self._precision, roundoff=2**0.5 * self._precision.roundoff)
        truths = {"cmp": evaluate_attention(self._compressed, self._threads, coarse, self._k_doubt)}
        if self._case.options["window"]:
            windowed = self.attention_of("swa")
            truths["swa"] = evaluate_attention(windowed, self._threads, self._precision)
        return truths

    def on_blocks(self, indices: Integers) -> Truth:
        """indices: [query tokens, Hkv, top_k]. Their order does not matter."""
        key = np.sort(indices.clip(-1)).tobytes()
        if key not in self._by_choice:
            selected = self.attention_of("slc", indices)
            truth = evaluate_attention(selected, self._threads, self._precision)
            self._by_choice[key] = self._joined(self._branches | {"slc": truth}, indices)
        return self._by_choice[key]

    def keys_in(self, blocks: Flags) -> Flags:
        """[query tokens, Hkv, blocks] as [key tokens, Hkv]."""
        by_key = (
            np.transpose(blocks[span.queries].any(axis=0))[np.arange(span.k_len) // self._size]
            for span in self._spans
        )
        return np.concatenate(list(by_key))

    def _branch(self, name: str, **changes: Any) -> Case:
        case, grad_out = self._case, self._case.grad_out
        if grad_out is not None:
            grad_out = grad_out.astype(np.float64) * case.extras[f"g_{name}"][..., None]
        conventions = replace(case.conventions, duplicates="once", non_causal="sees-all")
        plain: dict[str, Any] = {
            "op": "nsa",
            "extras": {},
            "options": {},
            "conventions": conventions,
            "rounding": case.rounding.of_branch(name),
        }
        return replace(case, grad_out=grad_out, **plain | changes)

    def _pooled(self, tensor: Floats) -> Estimate:
        """[blocks, Hkv, channels]. No query attends a ragged block, so it may hold anything."""
        lengths = self._block_lengths[:, None, None]
        mean, size = (
            np.add.reduceat(values, self._block_starts, dtype=np.float64) / lengths
            for values in (tensor, abs(tensor))
        )
        sigma = np.hypot(self._stored(mean), FLOAT32_ERROR * size)
        return mean, np.where(lengths < self._size, np.inf, sigma)

    def _rank(self, compressed: Case) -> Ranking:
        case = self._case
        scores, sigmas = np.zeros((2, len(case.q), case.kv_heads, compressed.width))
        for span in compressed.sequences():
            for kv_head in range(case.kv_heads):
                q = case.q[span.queries, kv_head * case.group : (kv_head + 1) * case.group]
                for tile in tiles(compressed, span, kv_head):
                    its_q = q[tile.tokens].reshape(-1, case.head_dim).astype(np.float64)
                    k = compressed.k[span.keys, kv_head][tile.keys]
                    x = attention.Operands(
                        *(its_q, k, k[:, :0], tile.copies, case.scale),
                        precision=self._precision,
                        style=compressed.rounding.style_for(span.q_len),
                        k_doubt=self._k_doubt[span.keys, kv_head][tile.keys],
                    )
                    y = attention.forward(x)
                    place = span.queries.start + tile.tokens[:, None], kv_head, tile.keys
                    deviations = weight_deviations(x, y)
                    for total, by_row in ((scores, y.p), (sigmas, deviations)):
                        total[place] = by_row.reshape(-1, case.group, len(k)).sum(axis=1)
        blocks, own = np.arange(compressed.width), self._position[:, None, None] // self._size
        is_forced = (blocks == 0) | (blocks >= own - 1)
        scores = np.where(blocks > own, np.nan, np.where(is_forced, np.inf, scores))
        return Ranking(scores, SIGMAS * sigmas * ~is_forced, pad_score=0.0)

    def _joined(self, branches: dict[str, Truth], indices: Integers) -> Truth:
        case, found = self._case, dict(self._means)
        found["indices"] = indices.astype(np.float64), np.full(indices.shape, np.inf)
        gated = []
        for name, truth in branches.items():
            out, sigma = found[f"o_{name}"] = truth.values["out"], truth.sigmas["out"]
            gate = case.extras[f"g_{name}"][..., None]
            gated.append((gate * out, np.hypot(gate * sigma, self._stored(gate * out))))
            if case.grad_out is not None:
                found[f"dg_{name}"] = self._gate_gradient(case.grad_out, out, sigma)
        found["out"] = self._summed(gated)
        for name in ("dq", "dk", "dv") if case.grad_out is not None else ():
            terms = {b: (truth.values[name], truth.sigmas[name]) for b, truth in branches.items()}
            if name != "dq":
                terms["cmp"] = self._spread(*terms["cmp"])
            found[name] = self._summed(list(terms.values()))
        return Truth(
            {name: values for name, (values, _) in found.items()},
            {name: sigmas for name, (_, sigmas) in found.items()},
            multiplicity=max(truth.multiplicity for truth in branches.values()),
            most_keys=max(truth.most_keys for truth in branches.values()),
            logit_range=max(truth.logit_range for truth in branches.values()),
            ranking=self.ranking,
        )

    def _gate_gradient(self, grad_out: Floats, out: Floats, sigma: Floats) -> Estimate:
        gradient, errors = (grad_out * out).sum(axis=2), grad_out * sigma
        variance = (errors**2).sum(axis=2) + self._stored(gradient) ** 2
        # Where the values share an offset, a row's channels all err one way.
        variance += (errors * np.sign(out)).sum(axis=2) ** 2
        variance += out.shape[2] * self._precision.underflow**2  # of each product
        return gradient, np.sqrt(variance) * sigma.any(axis=2)

    def _spread(self, values: Floats, sigmas: Floats) -> Estimate:
        """The gradient of a mean, for each of its keys."""
        lengths = self._block_lengths
        values, sigmas = ((x / lengths[:, None, None]).repeat(lengths, 0) for x in (values, sigmas))
        return values, np.hypot(sigmas, self._stored(values)) * (sigmas > 0)

    def _summed(self, terms: list[Estimate]) -> Estimate:
        """In any order, with each partial sum rounded."""
        values, sigmas = map(np.stack, zip(*terms, strict=True))
        total, variance = values.sum(axis=0), (sigmas**2).sum(axis=0)
        rounding = self._precision.roundoff**2 * (total**2 + (values**2).sum(axis=0))
        rounding += (1 + len(terms)) * self._precision.underflow**2
        return total, np.sqrt(variance + rounding) * (variance > 0)

    def _stored(self, values: Floats) -> Floats:
        error: Floats = np.hypot(self._precision.roundoff * values, self._precision.underflow)
        return error


TRUTHS = {"nsa-full": evaluate_full_nsa}
