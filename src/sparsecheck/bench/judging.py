"""How quickly one case is judged, and how that grows with its size."""

import tracemalloc
from dataclasses import replace

from sparsecheck.bench.figures import Figure, times_faster
from sparsecheck.bench.stopwatch import median_milliseconds
from sparsecheck.bench.surroundings import alone, in_upstream
from sparsecheck.oracle import evaluate
from sparsecheck.oracle.visibility import key_ranges
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import UnavailableError

USUAL = Recipe(
    head_dim=64,
    value_dim=64,
    group=16,
    block_size=64,
    q_lens=(512,),
    k_lens=(512,),
    picks=4,
    grad_values="normal",
    encoding=Encoding(width=4),
)


def assertion() -> list[Figure]:
    return alone(_assertion, USUAL)


def _assertion(recipe: Recipe) -> list[Figure]:
    import torch

    import sparsecheck

    built, size = build_case(recipe), recipe.block_size
    q, k, v, grad_out = (torch.tensor(x)[None].half() for x in built.problem.inputs().values())
    indices = torch.tensor(built.visited_blocks().indices)[None]
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    out, _ = sparsecheck.torch_nsa(q, k, v, indices, block_size=size)
    dq, dk, dv = torch.autograd.grad(out, leaves, grad_out)

    def check() -> None:
        case = sparsecheck.Case.from_nsa(q, k, v, indices, block_size=size, grad_out=grad_out)
        sparsecheck.assert_correct(case, out=out, dq=dq, dk=dk, dv=dv)

    measure, ours = "from_nsa and assert_correct", median_milliseconds(check, 9)
    try:
        naive_nsa = sparsecheck.import_file(in_upstream("deepseek_nsa/reference.py")).naive_nsa
    except (UnavailableError, ImportError) as error:
        return [Figure(measure, f"{ours:.0f} ms", f"naive_nsa not run: {error}", "25×")]
    gate = torch.ones_like(q[..., 0])

    def reference() -> None:
        out = naive_nsa(q, k, v, gate, gate, indices, recipe.picks, size)
        torch.autograd.grad(out, leaves, grad_out)

    return [times_faster(measure, ours, "naive_nsa", median_milliseconds(reference, 3), 25)]


def oracle() -> list[Figure]:
    """A pair costs less in a short case, whose tokens share most of their keys."""
    return [alone(_oracle, replace(USUAL, q_lens=(n,), k_lens=(n,))) for n in (512, 5120, 20480)]


def _oracle(recipe: Recipe) -> Figure:
    case = build_case(recipe)
    problem = case.attention
    (span,) = problem.sequences()
    pairs = problem.group * sum(int(r.keys_seen().sum()) for r in key_ranges(problem, span, 0))
    taken = median_milliseconds(lambda: evaluate(case), 3 if recipe == USUAL else 1)
    tracemalloc.start()
    try:
        truth = evaluate(case)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    del truth
    return Figure(
        f"oracle, T={span.k_len:,}, {pairs / 1e6:.1f} million pairs",
        f"{1e6 * taken / pairs:.0f} ns a pair; {kept / 1e6:.0f} MB of results, "
        f"{(peak - kept) / 1e6:.0f} MB more at the peak",
    )
