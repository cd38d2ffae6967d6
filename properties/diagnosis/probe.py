"""Ask a kernel which keys it attends. With q = 0 and one-hot V, its output spells them out."""

from dataclasses import replace

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.trial import Trial, signature_of
from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.build import build_case
from sparsecheck.spec.case import Case
from sparsecheck.spec.kernel import Runner
from sparsecheck.spec.verdict import Result, Status

MAX_LAUNCHES = 16  # each reads Dv keys
_RUNS_SHOWN = 6


def probe_keys(runner: Runner, trial: Trial) -> str:
    """For the query with the worst out or LSE."""
    comparisons = trial.verdict.comparisons
    worst = next((c for n, c in comparisons.items() if n in ("out", "lse") and c.failed), None)
    if worst is None or trial.recipe.copies > 1 or trial.verdict.status is not Status.WRONG:
        return ""
    recipe = replace(trial.recipe, grad_values=None)
    case = build_case(recipe)
    if len(case.k) > MAX_LAUNCHES * case.value_dim:
        return ""
    span = list(case.sequences())[worst.sequence]
    row = span.queries.start + worst.token, worst.head
    got, expected = [], []
    for start in range(0, len(case.k), case.value_dim):
        probe = _spelling(case, start)
        outcome = runner.launch(probe, signature_of(runner, recipe)).outcome
        if not isinstance(outcome, Result) or not np.isfinite(outcome.tensors["out"][row]).all():
            return ""
        got.append(outcome.tensors["out"][row])
        expected.append(evaluate(probe).values["out"][row])

    weights = np.concatenate(got)[: len(case.k)]
    attended, due = weights > 0, np.concatenate(expected)[: len(case.k)] > 0
    findings = [
        f"{verb} {_keys(keys, span.keys.start)}"
        for verb, keys in (("wrongly attends", attended & ~due), ("misses", due & ~attended))
        if keys.any()
    ]
    if not findings and due.any() and weights.sum() < 1 - 8 * case.precision.roundoff:
        findings = [f"has weights that add up to only {weights.sum():.3f}"]
    where = f"sequence {worst.sequence}, token {worst.token}, head {worst.head}"
    return f"{where} {', and '.join(findings) or 'attends exactly the right keys'}"


def _spelling(case: Case, start: int) -> Case:
    """Channel c of out becomes the weight of key `start + c`."""
    one_hot = np.arange(len(case.k))[:, None, None] == start + np.arange(case.value_dim)
    v = np.broadcast_to(one_hot, case.v.shape).astype(np.float32)
    return replace(case, q=np.zeros_like(case.q), k=np.zeros_like(case.k), v=v, past_end=0.0)


def _keys(flags: Flags, origin: int) -> str:
    """Counted from the sequence's first key, so those of earlier sequences are negative."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) - origin
    runs = [f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in edges.reshape(-1, 2)]
    listed = ", ".join(runs[:_RUNS_SHOWN]) + (", ..." if len(runs) > _RUNS_SHOWN else "")
    return f"key{'s' if flags.sum() > 1 else ''} {listed}"
