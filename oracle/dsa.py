"""DeepSeek V3.2's chain. Each stage starts from what the kernel's stage before it gave."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparsecheck.oracle.indexer import evaluate_indexer
from sparsecheck.oracle.logits import FLOAT32_ERROR
from sparsecheck.oracle.ranking import Ranking
from sparsecheck.oracle.selected import evaluate_attention
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import IndexedMla
from sparsecheck.spec.masks import CAUSAL, Blocks
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Indexer
from sparsecheck.spec.quantized import FP8, LEAST_QUANTIZED
from sparsecheck.spec.styles import Rounding

Tensors = Mapping[str, Floats]
_SIDES = 1 - FLOAT32_ERROR, 1 + FLOAT32_ERROR


def evaluate_dsa(problem: IndexedMla, rounding: Rounding, threads: int, given: Tensors) -> Truth:
    """A stage that is not among the kernel's `given` results is taken from the truth."""
    values, sigmas = dict[str, Floats](), dict[str, Floats]()

    def handed_on(name: str) -> Floats:
        """What is not finite fails its own stage, and the next one goes on from the truth."""
        own = given.get(name, values[name])
        return np.where(np.isnan(own) | (own == np.inf), values[name], own).astype(np.float64)

    for name, vectors in (("q", problem.index_q), ("k", problem.index_k)):
        scales, stored = f"{name}_scales", f"{name}_fp8"
        largest = np.abs(vectors).max(axis=2).astype(np.float64)
        values[scales] = _scales(problem, largest, given.get(scales))
        sigmas[scales] = FLOAT32_ERROR / 4 * values[scales]
        divisors = np.where(handed_on(scales) > 0, handed_on(scales), _scales(problem, largest))
        values[stored] = _in_fp8(vectors / divisors[..., None], given.get(stored))
        sigmas[stored] = np.zeros(vectors.shape)

    spans = list(problem.sequences())
    starts = np.repeat([span.keys.start for span in spans], problem.q_lens)
    seen = np.concatenate([span.positions + 1 for span in spans]).clip(0)
    seen = np.minimum(seen, np.repeat(problem.k_lens, problem.q_lens))
    scoring = evaluate_indexer(
        Indexer(
            q_lens=problem.q_lens,
            k_lens=problem.k_lens,
            dtype=FP8,
            q=handed_on("q_fp8"),
            k=handed_on("k_fp8"),
            weights=problem.weights * handed_on("q_scales"),
            k_scale=handed_on("k_scales")[:, 0],
            starts=starts,
            ends=starts + seen,
        )
    )
    values, sigmas = values | scoring.values, sigmas | scoring.sigmas

    keys = np.arange(problem.longest)
    columns = np.minimum(starts[:, None] + keys, problem.keys - 1)[:, None]
    scores = np.take_along_axis(handed_on("logits"), columns, axis=2)
    ranking = Ranking(np.where(keys < seen[:, None, None], scores, np.nan), np.zeros(scores.shape))
    values["indices"] = ranking.best(problem.top_k).astype(np.float64)
    sigmas["indices"] = np.full(values["indices"].shape, np.inf)

    chosen = Blocks(handed_on("indices").astype(np.int64), size=1, duplicates="twice")
    truth = evaluate_attention(problem.branch(CAUSAL, chosen), rounding, threads)
    return replace(
        truth,
        values=values | truth.values,
        sigmas=sigmas | truth.sigmas,
        ranking=ranking,
        on_stages=lambda tensors: evaluate_dsa(problem, rounding, threads, tensors),
    )


def _scales(problem: IndexedMla, largest: Floats, got: Floats | None = None) -> Floats:
    """A lower floor costs no precision, and any scale gives a vector of zeros back."""
    own, floored = (np.maximum(largest, n) / PRECISIONS[FP8].largest for n in (0, LEAST_QUANTIZED))
    least, most, scales = own * _SIDES[0], floored, floored
    if problem.rounds_scales:
        scales, most = (2 ** np.ceil(np.log2(floored * side)) for side in _SIDES)
    if got is None:
        return np.asarray(scales)
    is_free = np.frexp(got)[0] == 0.5 if problem.rounds_scales else own < floored
    is_allowed = np.where(own == 0, np.isfinite(got), is_free & (got <= most)) & (got >= least)
    return np.where(is_allowed, got, scales).astype(np.float64)


def _in_fp8(quotients: Floats, got: Floats | None) -> Floats:
    """On a boundary, to within float32's error, both neighbours are right."""
    low, high = (PRECISIONS[FP8].round(quotients * side) for side in _SIDES)
    return np.where(False if got is None else got == high, high, low).astype(np.float64)
