"""Ask a kernel which keys it attends. With q = 0 and one-hot V, its output spells them out."""

from dataclasses import replace

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.lab import Lab
from sparsecheck.properties.diagnosis.spelling import one_hot_cases
from sparsecheck.properties.trial import Trial
from sparsecheck.spec.arrays import Flags
from sparsecheck.spec.build import build_case
from sparsecheck.spec.verdict import Status

_RUNS_SHOWN = 6


def probe_keys(lab: Lab, trial: Trial) -> str:
    """For the query with the worst out or LSE."""
    comparisons = trial.verdict.comparisons
    worst = next((c for n, c in comparisons.items() if n in ("out", "lse") and c.failed), None)
    if worst is None or trial.recipe.copies > 1 or trial.verdict.status is not Status.WRONG:
        return ""
    recipe = replace(trial.recipe, grad_values=None)
    case = build_case(recipe)
    span = list(case.sequences())[worst.sequence]
    row = span.queries.start + worst.token, worst.head
    got, expected = [], []
    for probe in one_hot_cases(case, "v"):
        tensors = lab.launch(recipe, probe)
        if tensors is None or not np.isfinite(tensors["out"][row]).all():
            return ""
        got.append(tensors["out"][row])
        expected.append(evaluate(probe).values["out"][row])
    if not got:
        return ""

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


def _keys(flags: Flags, origin: int) -> str:
    """Counted from the sequence's first key, so those of earlier sequences are negative."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) - origin
    runs = [f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in edges.reshape(-1, 2)]
    listed = ", ".join(runs[:_RUNS_SHOWN]) + (", ..." if len(runs) > _RUNS_SHOWN else "")
    return f"key{'s' if flags.sum() > 1 else ''} {listed}"
