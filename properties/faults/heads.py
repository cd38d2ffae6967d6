"""Run the attention model on each head of a case."""

from collections.abc import Iterator

import numpy as np

from sparsecheck.properties.faults.caches import split_parts
from sparsecheck.properties.faults.merge_model import run_merge
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.run import Run, Tensors
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention
from sparsecheck.spec.case import Case
from sparsecheck.spec.problem import Merge
from sparsecheck.spec.tensors import MAPS, TENSORS

MERGE = "merge of the splits"


def run_attention(case: Case, run: Run) -> Tensors:
    """Every result of an `Attention`, not yet rounded."""
    problem = case.attention
    if problem.v_in_k:
        case = case.having(v=run.stage("latent_values", problem.v, problem))
    tensors = _zeros(problem, TENSORS if problem.grad_out is not None else TENSORS[:2])
    tensors["lse"][:] = -np.inf
    if "dbias" in case.results:
        tensors |= _zeros(problem, ("dbias",))
    for name in "kv" if problem.appends else ():
        tensors[f"{name}_appended"] = run.stage("appended", problem.inputs()[f"{name}_new"], case)
    for heads in _groups(run.spared or case, run._replace(fault=None) if run.spared else run):
        _forward(tensors, heads)
    if run.strikes(MERGE) and not run.spared:
        tensors |= run.part(MERGE, run_merge, _splits_of(case, run))
    if "dq" in tensors:
        forward = run.stage("saving", None, problem)
        of_forward = run_attention(case.forward_only(), Run(forward, run.walk)) if forward else {}
        saved = _saved(tensors | of_forward, (run.spared or case).attention, run)
        for heads in _groups(case, run):
            _backward(tensors, heads, saved)
    if problem.v_in_k and problem.grad_out is not None:
        tensors["dkv"] = run.stage("of_keys", tensors["dk"], problem)
        tensors["dkv"][..., : problem.value_dim] += run.stage("of_values", tensors["dv"], problem)
    return tensors if problem.sinks is None else tensors | _with_sinks(tensors, case, run)


def run_pooling(case: Case, run: Run) -> Tensors:
    tensors = _zeros(case.attention, MAPS)
    read = None
    if run.strikes("read_map"):
        read = run.stage("read_map", run_pooling(case, Run())["pool1d"], case.problem)
    for (head,) in _groups(case, run):
        _pool(tensors, head, read)
    return tensors


def beside_sinks(out: Floats, lse: Floats, sinks: Floats) -> tuple[Floats, Floats]:
    """The keys' own out and LSE, once the sinks have joined. All three broadcast."""
    whole = np.logaddexp(lse, sinks)
    return out * np.exp(lse - whole), whole


def _zeros(problem: Attention, names: tuple[str, ...]) -> Tensors:
    return {name: np.zeros(problem.shape_of(name), np.float32) for name in names}


def _groups(case: Case, run: Run) -> Iterator[list[HeadModel]]:
    """The heads that share one KV head of one sequence."""
    problem = case.attention
    lists = problem.list_heads // problem.kv_heads
    for span in problem.sequences():
        for kv_head in range(problem.kv_heads if span.q_len and span.k_len else 0):
            own = range(kv_head * lists, (kv_head + 1) * lists)
            yield [HeadModel(case, span, n, run.fault, run.walk, run.eager) for n in own]


def _splits_of(case: Case, run: Run) -> Case:
    """The merge that follows right splits."""
    problem = case.attention
    shape = problem.queries, problem.heads, case.layout.splits
    outs = np.zeros((*shape, problem.value_dim), np.float32)
    lses = np.full((*shape, 1), -np.inf, np.float32)
    for heads in _groups(case, run._replace(fault=None)):
        for head in heads:
            for whole, own in zip((outs, lses), split_parts(head), strict=True):
                whole[head.span.queries][:, head.heads] = own.swapaxes(0, 2)
    rows = problem.q_lens
    merge = Merge(
        q_lens=rows, k_lens=rows, dtype=problem.dtype, partial_out=outs, partial_lse=lses[..., 0]
    )
    return Case("merge", merge)


def _saved(tensors: Tensors, problem: Attention, run: Run) -> list[Floats]:
    """What `HeadModel.backward` takes, for all tokens and heads."""
    assert problem.grad_out is not None
    out, lse = tensors["out"], tensors["lse"][..., None]
    if problem.sinks is not None:
        out, lse = beside_sinks(out, lse, problem.sinks[:, None])
    grad_out = problem.grad_out
    delta = (out * run.stage("do_in_delta", grad_out, problem)).sum(axis=2)
    return [
        run.stage("saved_out", out, problem),
        run.stage("saved_lse", lse[..., 0], problem)[..., None],
        (run.stage("saved_delta", delta, problem) - (out * grad_out).sum(axis=2))[..., None],
        run.stage("do_in_products", grad_out, problem) - grad_out,
    ]


def _with_sinks(of_keys: Tensors, case: Case, run: Run) -> Tensors:
    problem = case.attention
    sinks = run.stage("sinks_of_case", run.stage("sinks", problem.sinks, problem), case)
    out, lse = beside_sinks(of_keys["out"], of_keys["lse"][..., None], sinks[:, None])
    tensors = {"out": out, "lse": run.stage("sunk_lse", lse[..., 0], (of_keys["lse"], sinks))}
    if problem.grad_out is not None:
        delta = (problem.grad_out * out).sum(axis=2)
        if problem.grad_lse is not None:
            delta -= run.stage("sink_grad_lse", problem.grad_lse, problem)
        terms = -run.stage("sink_shares", np.exp(sinks - lse[..., 0], dtype=float), problem) * delta
        tensors["dsinks"] = run.stage("sink_terms", terms, problem).sum(axis=0, keepdims=True)
    return tensors


def _forward(tensors: Tensors, heads: list[HeadModel]) -> None:
    for head in heads:
        head.forward()
        for name, values in (("out", head.out), ("lse", head.lse[..., 0])):
            tensors[name][head.span.queries][:, head.heads] = values.swapaxes(0, 1)


def _backward(tensors: Tensors, heads: list[HeadModel], saved: list[Floats]) -> None:
    """`heads` share one KV head. Each reads what was saved for the query heads that it takes."""
    span, shares = heads[0].span, []
    for head in heads:
        dq, *of_keys = head.backward(*(_rows_of(head, each) for each in saved))
        tensors["dq"][span.queries][:, head.heads] = dq.swapaxes(0, 1)
        shares.append(of_keys)
        if "dbias" in tensors:
            own = head.dbias[..., : span.k_len].swapaxes(0, 1)
            tensors["dbias"][span.queries][:, head.heads, : span.k_len] = own
    owners = heads[0].stage("owners", np.full(heads[0].problem.group, heads[0].own_head))
    for name, by_head in zip(("dk", "dv"), zip(*shares, strict=True), strict=True):
        own = heads[0].stage("shares", np.concatenate(by_head))[:, : span.k_len]
        for owner in np.unique(owners):
            tensors[name][span.keys, owner] += own[owners == owner].sum(axis=0)


def _rows_of(head: HeadModel, tensor: Floats) -> Floats:
    """[query tokens, Hq, columns] as [G, Tq, columns]."""
    return tensor[head.span.queries][:, head.heads].swapaxes(0, 1)


def _pool(tensors: Tensors, head: HeadModel, read: Floats | None) -> None:
    pool1d = head.pool_keys()
    tokens, blocks = head.span.queries, pool1d.shape[2]
    pool2d, target = head.pool_rows(pool1d if read is None else _rows_of(head, read)[..., :blocks])
    tensors["pool1d"][tokens, head.heads, :blocks] = pool1d.swapaxes(0, 1)
    rows = tensors["pool2d"][head.span.number * head.problem.most_blocks :]
    rows[:blocks, head.heads, :blocks] = pool2d.swapaxes(0, 1)
    tensors["target"][tokens, head.own_head, :blocks] = target
