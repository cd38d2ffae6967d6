"""DeepSeek V3.2's chain. Its own faults lie in quantising, and in what one stage hands the next."""

from dataclasses import fields
from typing import Any

import numpy as np

from sparsecheck.properties import relations
from sparsecheck.properties.facts import Facts
from sparsecheck.properties.faults.heads import run_attention
from sparsecheck.properties.faults.loop_variants import covered
from sparsecheck.properties.faults.registry import fault
from sparsecheck.properties.faults.run import Run
from sparsecheck.properties.faults.slips import Axis
from sparsecheck.properties.operators.hints import SearchHints
from sparsecheck.properties.operators.indexer import run_indexer
from sparsecheck.properties.operators.topk import run_topk
from sparsecheck.properties.relations import Tensors
from sparsecheck.properties.triggers import COMMON, Triggers, some_of
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.attention import IndexedMla
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.masks import CAUSAL, Blocks
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Indexer, Ranged, TopK
from sparsecheck.spec.quantized import FP8, LEAST_QUANTIZED

QUANTISING, HANDING_ON, _NEEDS = "quantising", "between stages", ("chain",)


def _model(case: Case, run: Run) -> Tensors:
    problem, t = case.problem_as(IndexedMla), {}
    for name, vectors in (("q", problem.index_q), ("k", problem.index_k)):
        channels = Axis(np.arange(vectors.shape[2]), vectors.shape[2], problem)
        sizes = run.stage("sizes", np.abs(vectors), vectors)
        sizes = sizes * covered(run.fault, "measured_channels", channels)
        largest = run.stage("largest", sizes.max(axis=2), problem)
        scales = np.maximum(largest, run.stage("least", LEAST_QUANTIZED, problem)) / np.float32(448)
        scales = run.stage("scales", scales, problem)
        if problem.rounds_scales:
            scales = 2 ** run.stage("exponents", np.ceil(np.log2(scales)), np.log2(scales))
        t[f"{name}_scales"] = scales
        quotients = run.stage("quotients", vectors / scales[..., None], problem)
        t[f"{name}_fp8"] = PRECISIONS[FP8].round(quotients)

    indexer = _indexer(problem, t, run)
    t |= run.part("indexer", run_indexer, Case("indexer", indexer))
    scores = run.stage("ranked", t["logits"][:, 0], problem)
    shared: dict[str, Any] = {each.name: getattr(indexer, each.name) for each in fields(Ranged)}
    shared["dtype"] = "float32"
    choice = TopK(**shared, scores=scores, top_k=problem.top_k)
    best = run.part("top-k", run_topk, Case("topk", choice))["indices"].astype(np.int64)
    first_keys = indexer.starts[:, None, None]
    chosen = run.stage("chosen", np.where(best < 0, -1, best - first_keys), first_keys)

    chosen = chosen if run.chosen is None else run.chosen
    used = Blocks(run.stage("used", chosen, problem), size=1)
    twice = Conventions(duplicates="twice")
    mla = Case(
        "sparse-mla", problem.branch(CAUSAL, used), conventions=twice, rounding=case.rounding
    )
    return t | {"indices": chosen.astype(np.float32)} | run.part("MLA", run_attention, mla)


def _indexer(problem: IndexedMla, quantised: Tensors, run: Run) -> Indexer:
    spans = list(problem.sequences())
    starts = np.repeat([span.keys.start for span in spans], problem.q_lens)
    return Indexer(
        q_lens=problem.q_lens,
        k_lens=problem.k_lens,
        dtype=FP8,
        starts=starts,
        ends=starts + np.concatenate([span.positions + 1 for span in spans]).clip(0),
        q=quantised["q_fp8"],
        k=quantised["k_fp8"],
        weights=problem.weights * run.stage("q_scales", quantised["q_scales"], problem),
        k_scale=quantised["k_scales"][:, 0],
    )


@fault(QUANTISING, "sizes", "a scale follows the largest value, not the largest size", needs=_NEEDS)
def largest_without_abs(sizes: Any, vectors: Floats) -> Any:
    return vectors


@fault(QUANTISING, "least", "a vector of zeros gets a scale of 0", needs=_NEEDS)
def scale_has_no_floor(least: Any, problem: IndexedMla) -> Any:
    return 0.0


@fault(QUANTISING, "quotients", "values are rounded to bfloat16 on their way to fp8", needs=_NEEDS)
def rounded_twice(quotients: Any, problem: IndexedMla) -> Any:
    return PRECISIONS["bfloat16"].round(quotients)


@fault(HANDING_ON, "q_scales", "the queries' scales do not join the weights", needs=_NEEDS)
def q_scales_left_out(scales: Any, problem: IndexedMla) -> Any:
    return np.ones_like(scales)


@fault(
    HANDING_ON,
    "ranked",
    "the top-k ranks logits that are rounded to bfloat16",
    follows_order=True,
    needs=_NEEDS,
)
def ranks_rounded_logits(logits: Any, problem: IndexedMla) -> Any:
    return PRECISIONS["bfloat16"].round(logits)


@fault(HANDING_ON, "chosen", "the indices count from the first key of all sequences", needs=_NEEDS)
def indices_count_all_keys(indices: Any, first_keys: Integers) -> Any:
    return np.where(indices < 0, -1, indices + first_keys)


@fault(HANDING_ON, "used", "sparse MLA reads the top-k's padding as key 0", needs=_NEEDS)
def padding_becomes_key_zero(indices: Any, problem: IndexedMla) -> Any:
    return indices.clip(0)


def _chain(facts: Facts) -> IndexedMla:
    return facts.case.problem_as(IndexedMla)


_TRIGGERS: Triggers = {
    "a vector of zeros": lambda f: not _chain(f).index_k.any(axis=2).all(),
    "more keys than k": lambda f: f.problem.longest > _chain(f).top_k,
}
HINTS = {
    "dsa": SearchHints(
        (relations.strides,),
        some_of(COMMON, "strided", "unequal sequences", "length 1") | _TRIGGERS,
        model=_model,
        keys_each=0.5,
        usual={"top_k": 16},
        openers=(
            {"value_dim": 64, "rope_dim": 32, "index_dim": 64, "top_k": 16},
            {"value_dim": 512, "rope_dim": 64, "index_dim": 128, "top_k": 64},
        ),
        mutant_sizes={"value_dim": "24", "rope_dim": "8", "index_dim": "32"},
    )
}
