"""All of NSA: compression, selection, the window and the gates."""

from dataclasses import replace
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
from sparsecheck.properties.relations import Tensors, Variation
from sparsecheck.properties.triggers import ATTENDING, COMMON, PACKED, TRAINING, Triggers, some_of
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.attention import Attention, GatedNsa
from sparsecheck.spec.case import Case
from sparsecheck.spec.masks import CAUSAL, Band, Blocks, Mask

STAGES, _NEEDS = "stages of NSA", ("stages",)


def branch_case(case: Case, branch: str, attention: Attention) -> Case:
    """One of its branches, as a case of its own."""
    conventions = replace(case.conventions, duplicates="once", non_causal="sees-all")
    return Case("nsa", attention, conventions=conventions, rounding=case.rounding.of_branch(branch))


class _Model:
    """position: [query tokens]; starts, lengths: [blocks], of each in the pack."""

    def __init__(self, case: Case, run: Run) -> None:
        self._case, self._run = case, run
        self.problem = problem = case.problem_as(GatedNsa)
        self.size, spans = problem.block_size, list(problem.sequences())
        self.position = np.concatenate([span.positions for span in spans])
        self.starts = np.concatenate(
            [np.arange(s.keys.start, s.keys.stop, self.size) for s in spans]
        )
        self.lengths = np.diff(self.starts, append=problem.keys)
        self.blocks = np.arange(max(1, problem.most_blocks))

    def _stage(self, name: str, value: Any) -> Any:
        return self._run.stage(name, value, self)

    def tensors(self) -> Tensors:
        problem = self.problem
        k, v = (
            problem.precision.round(self._stage("means", self._means(x)))
            for x in (problem.k, problem.v)
        )
        self.complete = (
            self.blocks < self._stage("complete", (self.position + 1) // self.size)[:, None]
        )
        ids = np.where(self.complete, self.blocks, -1)[:, None].repeat(problem.kv_heads, axis=1)
        indices = self._choose(k) if self._run.chosen is None else self._run.chosen
        means = {name: self._stage("attended_means", x) for name, x in (("k", k), ("v", v))}
        branches = {
            "cmp": self._branch("cmp", Blocks(ids, 1), k_lens=problem.rows_of("k_cmp"), **means),
            "slc": self._branch("slc", CAUSAL, Blocks(indices, self.size)),
        }
        if problem.window:
            branches["swa"] = self._branch("swa", Band(self._stage("swa", problem.window), ahead=0))

        tensors = {"k_cmp": k, "v_cmp": v, "indices": indices.astype(np.float64)}
        tensors |= {f"o_{name}": branch["out"] for name, branch in branches.items()}
        gates = self._stage("gates", problem.gates)
        tensors["out"] = np.sum([gates[n][..., None] * tensors[f"o_{n}"] for n in branches], axis=0)
        return tensors if problem.grad_out is None else tensors | self._gradients(branches)

    def _means(self, tensor: Floats) -> Floats:
        within = np.arange(len(tensor)) - self.starts.repeat(self.lengths)
        keys = covered(self._run.fault, "averaged_keys", Axis(within, self.size, self.problem))
        sums = np.add.reduceat(tensor * keys[:, None, None], self.starts)
        means: Floats = sums / self.lengths[:, None, None]
        return means

    def _choose(self, k_cmp: Floats) -> Integers:
        problem, own = self.problem, self.position[:, None, None] // self.size
        self.logits = logits = self._ranking_logits(k_cmp)
        lse = self._stage("ranking_lse", np.logaddexp.reduce(logits, axis=3, keepdims=True))
        logits = self._ranking_logits(self._stage("ranked_keys", k_cmp))
        p = self._stage("ranking_p", np.exp(self._stage("ranking_logits", logits) - lse))
        self.p = p = np.nan_to_num(p)  # [query tokens, Hkv, group, blocks]
        is_local = self.blocks >= self._stage("first_local", own - 1)
        is_forced = self._stage("forced", (self.blocks == 0) | is_local)
        heads = Axis(np.arange(problem.group), problem.group, problem)
        importance = (p * covered(self._run.fault, "ranking_heads", heads)[:, None]).sum(axis=2)
        ranks = np.where(
            is_forced, self._stage("forced_rank", np.inf), self._stage("importance", importance)
        )
        ranks = np.pad(
            np.where(self.blocks > self._stage("last_candidate", own), -1, ranks),
            [(0, 0), (0, 0), (0, problem.top_k)],
            constant_values=-1,
        )
        order = (-ranks).argsort(kind="stable")[..., : problem.top_k]
        is_filled = np.arange(problem.top_k) < self._stage("top_k", problem.top_k)
        return np.where(is_filled & (np.take_along_axis(ranks, order, axis=2) >= 0), order, -1)

    def _ranking_logits(self, k_cmp: Floats) -> Floats:
        """[query tokens, Hkv, group, blocks]"""
        problem = self.problem
        firsts = np.repeat(np.cumsum([0, *problem.rows_of("k_cmp")[:-1]]), problem.q_lens)
        k = k_cmp[np.minimum(firsts[:, None] + self.blocks, len(k_cmp) - 1)].transpose(0, 2, 3, 1)
        q = problem.q.reshape(problem.queries, problem.kv_heads, problem.group, problem.head_dim)
        logits = self._stage("ranking_scale", problem.scale * q @ k)
        return np.where(self.complete[:, None, None], logits, -np.inf)

    def _branch(self, name: str, *masks: Mask, **changes: Any) -> Tensors:
        problem, grad_out = self.problem, self.problem.grad_out
        if grad_out is not None:
            gate = self._stage("backward_gate", problem.gates[name])
            grad_out = problem.precision.round(grad_out * gate[..., None])
        branch = branch_case(self._case, name, problem.branch(*masks, grad_out=grad_out, **changes))
        return self._run.part(f"{name} branch", run_attention, branch)

    def _gradients(self, branches: dict[str, Tensors]) -> Tensors:
        assert self.problem.grad_out is not None
        for name in ("dk", "dv"):
            spread = self._stage("of_means", branches["cmp"][name]) / self.lengths[:, None, None]
            branches["cmp"][name] = self._stage("spread", spread.repeat(self.lengths, axis=0))
        tensors = {n: np.sum([b[n] for b in branches.values()], axis=0) for n in ("dq", "dk", "dv")}
        of_gates = {
            f"dg_{n}": (b["out"] * self.problem.grad_out).sum(axis=2) for n, b in branches.items()
        }
        gradients: Tensors = tensors | self._stage("gate_gradients", of_gates)
        return gradients


@fault(STAGES, "means", "a block's keys are summed, not averaged", needs=_NEEDS)
def sums_for_means(means: Any, at: _Model) -> Any:
    return means * at.lengths[:, None, None]


@fault(STAGES, "complete", "compression attends the query's own, incomplete block", needs=_NEEDS)
def compression_sees_own_block(complete: Any, at: _Model) -> Any:
    return at.position // at.size + 1


@fault(STAGES, "complete", "a block's last token does not attend it in compression", needs=_NEEDS)
def compression_one_token_late(complete: Any, at: _Model) -> Any:
    return at.position // at.size


@fault(STAGES, "importance", "blocks are ranked by the first head of a group", needs=_NEEDS)
def ranked_by_first_head(importance: Any, at: _Model) -> Any:
    return at.p[:, :, 0]


@fault(STAGES, "importance", "blocks are ranked by a group's maximum, not its sum", needs=_NEEDS)
def ranked_by_maximum(importance: Any, at: _Model) -> Any:
    return at.p.max(axis=2)


@fault(STAGES, "forced", "the first block is not forced", needs=_NEEDS)
def first_block_not_forced(is_forced: Any, at: _Model) -> Any:
    return at.blocks >= at.position[:, None, None] // at.size - 1


@fault(STAGES, "forced", "the previous block is not forced", needs=_NEEDS)
def previous_block_not_forced(is_forced: Any, at: _Model) -> Any:
    return (at.blocks == 0) | (at.blocks >= at.position[:, None, None] // at.size)


@fault(STAGES, "swa", "the window is one key too wide", needs=_NEEDS)
def branch_window_too_wide(window: Any, at: _Model) -> Any:
    return window + 1


@fault(STAGES, "gates", "the gates pass through a sigmoid", needs=_NEEDS)
def gates_through_sigmoid(gates: Any, at: _Model) -> Any:
    return {name: 1 / (1 + np.exp(-gate)) for name, gate in gates.items()}


@fault(STAGES, "gates", "the gates of compression and selection are swapped", needs=_NEEDS)
def gates_swapped(gates: Any, at: _Model) -> Any:
    return gates | {"cmp": gates["slc"], "slc": gates["cmp"]}


@fault(STAGES, "backward_gate", "a branch's dO lacks its gate", needs=_NEEDS)
def ungated_backward(gate: Any, at: _Model) -> Any:
    return np.ones_like(gate)


@fault(STAGES, "spread", "no gradient flows through the pooled keys and values", needs=_NEEDS)
def pooling_detached(gradient: Any, at: _Model) -> Any:
    return 0 * gradient


@fault(STAGES, "spread", "the pooling's gradient is not divided by the block size", needs=_NEEDS)
def pooling_gradient_undivided(gradient: Any, at: _Model) -> Any:
    return at.size * gradient


@fault(STAGES, "gate_gradients", "a gate's gradient is multiplied by the gate", needs=_NEEDS)
def gate_gradient_gated(gradients: Any, at: _Model) -> Any:
    return {
        name: gradient * at.problem.gates[name.removeprefix("dg_")]
        for name, gradient in gradients.items()
    }


def one_gate_at_a_time(recipe: Recipe, case: Case) -> Variation | None:
    gates = case.problem_as(GatedNsa).gates

    def only(kept: str) -> Case:
        return case.having(
            gates={n: gate * (n == kept) for n, gate in gates.items()}, grad_out=None
        )

    def added(original: Tensors, results: list[Tensors]) -> Tensors:
        return {n: np.sum([r[n] for r in results], axis=0) for n in original.keys() & {"out"}}

    sizes = replace(recipe, grad_values=None)
    return Variation([(sizes, only(name)) for name in gates], added)


def _nsa(facts: Facts) -> GatedNsa:
    return facts.case.problem_as(GatedNsa)


_TRIGGERS: Triggers = {
    "a choice among unforced blocks": lambda f: 3 < _nsa(f).top_k < f.case.most_blocks,
    "fewer blocks than k": lambda f: f.case.most_blocks < _nsa(f).top_k,
    "blocks that tie": lambda f: 3 < _nsa(f).top_k < f.case.most_blocks and not f.attention.q.any(),
    "no window": lambda f: not _nsa(f).window,
    "a gate of 0": lambda f: not _nsa(f).gates["slc"].all(),
    "a negative gate": lambda f: (_nsa(f).gates["slc"] < 0).any(),
}
HINTS = {
    "nsa-full": SearchHints(
        (
            *(relations.separate_sequences, one_gate_at_a_time, relations.future_keys),
            *(relations.last_queries, relations.strides),
        ),
        COMMON
        | PACKED
        | some_of(ATTENDING | TRAINING, "Dv differs from D", "decode", "gradients")
        | _TRIGGERS,
        model=lambda case, run: _Model(case, run).tensors(),
        stretches=(1, 2, 2, 3),
        favourites={"top_k": (4, 4, 5, 6) * 5, "window": ("none",) * 4},
        usual={"top_k": 4, "window": 32},
        openers=({"block_size": 16, "top_k": 4}, {"block_size": 32, "top_k": 8}),
    )
}
