"""A script that shows a finding: by itself if it can hold its data, or else through sparsecheck."""

from string import Template

from sparsecheck.oracle import evaluate
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.judge.pass_rule import expectation
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.build import build_case
from sparsecheck.run.workers.isolation import IsolatedRunner, ScriptOrder
from sparsecheck.spec.tensors import APPENDED

MAX_ELEMENTS = 300_000  # of q; past that, a script with its data is no use in a bug report
_REPLAYING = Template('''\
"""Shows a fault in an attention kernel; exits 1 if it fails.

Needs the kernel, and sparsecheck, which builds the inputs and judges the result.
"""

import pathlib, subprocess, sys, tempfile

CASE = $case

with tempfile.TemporaryDirectory() as folder:
    file = pathlib.Path(folder, "case.json")
    file.write_text(CASE)
    sys.exit(subprocess.run([sys.executable, "-m", "sparsecheck", "replay", file]).returncode)
''')


def standalone_script(runner: IsolatedRunner, trial: Trial) -> str | None:
    """None for a large case, and where only the harness sees the failure, as with guard bands."""
    recipe, verdict = trial.recipe, trial.verdict
    # Indices have many right answers, so a script sees only what follows from them.
    compared = (c for name, c in verdict.comparisons.items() if name not in ("indices", *APPENDED))
    shows_alone = any(c.failed for c in compared) or verdict.status == "crash"
    elements = sum(recipe.q_lens) * recipe.group * recipe.kv_heads * recipe.head_dim
    by_pair = recipe.operator.has_ranges + recipe.group * recipe.kv_heads * bool(
        recipe.option("bias")
    )
    elements += sum(recipe.q_lens) * sum(recipe.k_lens) * by_pair
    is_large = elements > MAX_ELEMENTS or verdict.is_large or recipe.copies > 1
    has_function = recipe.option("mask_mod") or recipe.option("score_mod")
    is_chained = recipe.op == "dsa"  # its truth follows the kernel's own stages
    if not shows_alone or is_large or recipe.encoding.reused or has_function or is_chained:
        return None
    case, expected = build_case(recipe), {}
    if trial.result is not None:
        truth = evaluate(case)
        for name in trial.result.tensors.keys() - {"indices", *APPENDED}:
            expected[name] = expectation(case, name, truth, trial.result)
    finding = f"{trial.symptom}: {describe_recipe(recipe)}"
    return runner.script(case, ScriptOrder(finding, verdict.launches, expected))


def replaying_script(case_file: str) -> str:
    return _REPLAYING.substitute(case=ascii(case_file))
