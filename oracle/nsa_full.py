"""All of NSA. Each branch is an attention problem of its own, whose dO is the gated one."""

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
from sparsecheck.spec.arrays import Flags, Floats, Integers
from sparsecheck.spec.attention import Attention, GatedNsa
from sparsecheck.spec.masks import CAUSAL, Band, Blocks, Mask
from sparsecheck.spec.styles import Rounding

Estimate = tuple[Floats, Floats]  # values and their deviations


def evaluate_full_nsa(problem: GatedNsa, rounding: Rounding, threads: int) -> Truth:
    """On the best blocks, with no bound where a near-tie matters. `given` has a kernel's own."""
    stages = Stages(problem, rounding, threads)
    truth = stages.on_blocks(stages.ranking.best(problem.top_k))
    contested = stages.ranking.contested(problem.top_k)
    rows = contested.any(axis=2).repeat(problem.group, axis=1)
    keys = stages.keys_in(contested)
    unknown = dict.fromkeys(("o_slc", "out", "dq", "dg_slc"), rows) | {"dk": keys, "dv": keys}
    sigmas = dict(truth.sigmas)
    for name in unknown.keys() & sigmas.keys():
        sigmas[name] = np.where(unknown[name].T, np.inf, sigmas[name].T).T
    return replace(truth, sigmas=sigmas, on_indices=stages.on_blocks)


class Stages:
    """Those before the choice of blocks are worked out once."""

    def __init__(self, problem: GatedNsa, rounding: Rounding, threads: int) -> None:
        self._problem, self._rounding, self._threads = problem, rounding, threads
        self._size, self._spans = problem.block_size, list(problem.sequences())
        self._position = np.concatenate([span.positions for span in self._spans])
        starts = [np.arange(s.keys.start, s.keys.stop, self._size) for s in self._spans]
        self._block_starts = np.concatenate(starts)
        self._block_lengths = np.diff(self._block_starts, append=problem.keys)
        self._precision = replace(problem.precision, rounds_operands=True)

        self._means = {"k_cmp": self._pooled(problem.k), "v_cmp": self._pooled(problem.v)}
        # A kernel may round the means or keep them in float32.
        means, is_used = self._means["k_cmp"][0], np.isfinite(self._means["k_cmp"][1])
        self._k_doubt = np.where(is_used, 2 * abs(problem.precision.round(means) - means), 0.0)
        blocks = np.arange(max(1, problem.most_blocks))
        complete = np.where(blocks < (self._position[:, None] + 1) // self._size, blocks, -1)
        self._compressed = self._branch(
            "cmp",
            Blocks(complete[:, None].repeat(problem.kv_heads, axis=1), 1),
            k=means,
            v=self._means["v_cmp"][0],
            k_lens=problem.rows_of("k_cmp"),
        )
        self._by_choice: dict[bytes, Truth] = {}

    @cached_property
    def ranking(self) -> Ranking:
        return self._rank(self._compressed)

    def attention_of(self, branch: str, indices: Integers | None = None) -> Attention:
        """indices: [query tokens, Hkv, top_k], by default the best."""
        if branch == "cmp":
            return self._compressed
        if branch == "swa":
            return self._branch("swa", Band(self._problem.window, ahead=0))
        indices = self.ranking.best(self._problem.top_k) if indices is None else indices
        return self._branch("slc", CAUSAL, Blocks(indices, self._size, duplicates="once"))

    @cached_property
    def _branches(self) -> dict[str, Truth]:
        return {name: self._truth_of(name) for name in self._problem.gates if name != "slc"}

    def _truth_of(self, branch: str, indices: Integers | None = None) -> Truth:
        precision, k_doubt = self._precision, None
        if branch == "cmp":  # the pooled values have been rounded once before any product
            precision = replace(precision, roundoff=2**0.5 * precision.roundoff)
            k_doubt = self._k_doubt
        problem, rounding = self.attention_of(branch, indices), self._rounding.of_branch(branch)
        return evaluate_attention(
            problem, rounding, self._threads, precision=precision, k_doubt=k_doubt
        )

    def on_blocks(self, indices: Integers) -> Truth:
        """indices: [query tokens, Hkv, top_k]. Their order does not matter."""
        key = np.sort(indices.clip(-1)).tobytes()
        if key not in self._by_choice:
            branches = self._branches | {"slc": self._truth_of("slc", indices)}
            self._by_choice[key] = self._joined(branches, indices)
        return self._by_choice[key]

    def keys_in(self, blocks: Flags) -> Flags:
        """[query tokens, Hkv, blocks] as [key tokens, Hkv]."""
        by_key = (
            np.transpose(blocks[span.queries].any(axis=0))[np.arange(span.k_len) // self._size]
            for span in self._spans
        )
        return np.concatenate(list(by_key))

    def _branch(self, name: str, *masks: Mask, **changes: Any) -> Attention:
        grad_out = self._problem.grad_out
        if grad_out is not None:
            grad_out = grad_out.astype(np.float64) * self._problem.gates[name][..., None]
        return self._problem.branch(*masks, grad_out=grad_out, **changes)

    def _pooled(self, tensor: Floats) -> Estimate:
        """[blocks, Hkv, channels]. No query attends a ragged block, so it may hold anything."""
        lengths = self._block_lengths[:, None, None]
        mean, size = (
            np.add.reduceat(values, self._block_starts, dtype=np.float64) / lengths
            for values in (tensor, abs(tensor))
        )
        sigma = np.hypot(self._stored(mean), FLOAT32_ERROR * size)
        return mean, np.where(lengths < self._size, np.inf, sigma)

    def _rank(self, compressed: Attention) -> Ranking:
        problem, rounding = self._problem, self._rounding.of_branch("cmp")
        blocks = np.arange(max(1, problem.most_blocks))
        scores, sigmas = np.zeros((2, len(problem.q), problem.kv_heads, len(blocks)))
        for span in compressed.sequences():
            for kv_head in range(problem.kv_heads):
                q = problem.q[span.queries, kv_head * problem.group : (kv_head + 1) * problem.group]
                for tile in tiles(compressed, span, kv_head):
                    its_q = q[tile.tokens].reshape(-1, problem.head_dim).astype(np.float64)
                    k = compressed.k[span.keys, kv_head][tile.keys]
                    x = attention.Operands(
                        *(its_q, k, k[:, :0], tile.copies, problem.scale),
                        precision=self._precision,
                        style=rounding.style_for(span.q_len),
                        k_doubt=self._k_doubt[span.keys, kv_head][tile.keys],
                    )
                    y = attention.forward(x)
                    place = span.queries.start + tile.tokens[:, None], kv_head, tile.keys
                    deviations = weight_deviations(x, y)
                    for total, by_row in ((scores, y.p), (sigmas, deviations)):
                        total[place] = by_row.reshape(-1, problem.group, len(k)).sum(axis=1)
        own = self._position[:, None, None] // self._size
        is_forced = (blocks == 0) | (blocks >= own - 1)
        scores = np.where(blocks > own, np.nan, np.where(is_forced, np.inf, scores))
        return Ranking(scores, SIGMAS * sigmas * ~is_forced, pad_score=0.0)

    def _joined(self, branches: dict[str, Truth], indices: Integers) -> Truth:
        problem, found = self._problem, dict(self._means)
        found["indices"] = indices.astype(np.float64), np.full(indices.shape, np.inf)
        gated: list[Estimate] = []
        for name, truth in branches.items():
            out, sigma = found[f"o_{name}"] = truth.values["out"], truth.sigmas["out"]
            gate = problem.gates[name][..., None]
            gated.append((gate * out, np.hypot(gate * sigma, self._stored(gate * out))))
            if problem.grad_out is not None:
                found[f"dg_{name}"] = self._gate_gradient(problem.grad_out, out, sigma)
        found["out"] = self._summed(gated)
        for name in ("dq", "dk", "dv") if problem.grad_out is not None else ():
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
