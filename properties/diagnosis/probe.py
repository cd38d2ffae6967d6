"""Ask a kernel which keys it attends. With q = 0 and one-hot V, its output reveals them."""

from dataclasses import replace

import numpy as np

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.diagnosis.one_hot import one_hot_cases
from sparsecheck.properties.diagnosis.pictures import Picture, mask_picture
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.arrays import Flags, Floats
from sparsecheck.spec.case import Case
from sparsecheck.spec.span import Span
from sparsecheck.spec.tensors import GRADIENTS, OUTPUTS
from sparsecheck.spec.verdict import Status

_RUNS_SHOWN = 6


def probe_keys(experiments: Experiments, trial: Trial) -> tuple[str, Picture | None]:
    """In words for the query with the worst out or LSE, and as a picture for its whole head."""
    name, worst = next(
        ((n, c) for n, c in trial.verdict.comparisons.items() if c.failed), ("", None)
    )
    if worst is None or trial.recipe.copies > 1 or trial.verdict.status is not Status.WRONG:
        return "", None
    if not trial.recipe.operator.attends:
        return "", None
    recipe = replace(trial.recipe, grad_values=None)
    case = build_case(recipe)
    span = list(case.problem.sequences())[worst.sequence]
    rows = span.queries, worst.head * (case.problem.group if OUTPUTS[name].rows == "keys" else 1)
    got, expected = [], []
    for probe in one_hot_cases(case, "v") if span.q_len else ():
        tensors = experiments.launch(recipe, probe)
        if tensors is None or "out" not in tensors:
            return "", None
        got.append(tensors["out"][rows])
        expected.append(evaluate(probe).values["out"][rows])
    if not got:
        return "", None

    weights = np.concatenate(got, axis=1)[:, : case.problem.keys]
    due = np.concatenate(expected, axis=1)[:, : case.problem.keys] > 0
    # NaN reveals nothing, but a row that should be empty may hold it by convention.
    is_legible = np.isfinite(weights).all(axis=1)
    picture = None
    if (is_legible | ~due.any(axis=1)).all():
        picture = mask_picture(f"sequence {worst.sequence}, head {rows[1]}", due, weights > 0)
    if name in GRADIENTS or not is_legible[worst.token]:
        return "", picture
    where = f"sequence {worst.sequence}, token {worst.token}, head {worst.head}"
    return f"{where} {_describe(case, span, weights[worst.token], due[worst.token])}", picture


def _describe(case: Case, span: Span, weights: Floats, due: Flags) -> str:
    attended = weights > 0
    findings = [
        f"{verb} {_keys(keys, span.keys.start)}"
        for verb, keys in (("wrongly attends", attended & ~due), ("misses", due & ~attended))
        if keys.any()
    ]
    if not findings and due.any() and weights.sum() < 1 - 8 * case.problem.precision.roundoff:
        findings = [f"has weights that add up to only {weights.sum():.3f}"]
    return ", and ".join(findings) or "attends exactly the right keys"


def _keys(flags: Flags, origin: int) -> str:
    """Counted from the sequence's first key, so those of earlier sequences are negative."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) - origin
    runs = [f"{a}" if b == a + 1 else f"{a} to {b - 1}" for a, b in edges.reshape(-1, 2)]
    listed = ", ".join(runs[:_RUNS_SHOWN]) + (", ..." if len(runs) > _RUNS_SHOWN else "")
    return f"key{'s' if flags.sum() > 1 else ''} {listed}"
