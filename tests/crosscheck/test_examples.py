"""Generation finds the known faults of TileLang's examples, through adapters that know none.

Each test then changes one thing in the failing case, to show that it is that fault and no other.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from sparsecheck.files.case_file import read_case
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.properties.describe import describe_recipe
from sparsecheck.properties.diagnosis import find_causes
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.judge.pass_rule import judge
from sparsecheck.properties.search.timed import Search
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.spec.verdict import Status
from support import ROOT
from support.tally import is_installed

BLOCK_SPARSE = "tilelang_blocksparse.py"
FINDINGS = sorted((ROOT / "examples" / "findings").glob("*.json"))
FINDINGS = [path for path in FINDINGS if "tilelang_attention.py" not in path.read_text()]
pytestmark = [
    pytest.mark.upstream,
    pytest.mark.skipif(
        not os.environ.get("SPARSECHECK_UPSTREAM"),
        reason="set SPARSECHECK_UPSTREAM to the examples/ folder of TileLang (October 2025)",
    ),
    pytest.mark.skipif(not is_installed("tilelang"), reason="tilelang is not installed"),
]


def find(sandbox, adapter, symptom, file="tilelang_nsa.py"):
    runner = sandbox.runner(KernelRef(f"{ROOT / 'examples' / file}:{adapter}"))
    search = Search(runner, budget=90, seed=0)
    for cases, trial in enumerate(search, start=1):
        if trial.symptom == symptom:
            print(f"case {cases}, {search.spent:.1f} s: {describe_recipe(trial.recipe)}")
            print(trial.verdict.detail)
            return runner, trial
    pytest.fail(f"no case gave {symptom}")


def status_with(runner, trial, **changes):
    return run_trial(runner, replace(trial.recipe, **changes)).verdict.status


def test_decode_never_rescales_its_accumulator(sandbox):
    runner, trial = find(sandbox, "decode", "wrong out")
    # With one block, or with equal maxima, there is nothing to rescale.
    assert status_with(runner, trial, values="normal") is Status.WRONG
    assert status_with(runner, trial, values="normal", picks=1) is Status.PASS
    assert status_with(runner, trial, values="zero-q") is Status.PASS


def test_forward_overflows_when_a_block_maximum_falls(sandbox):
    runner, trial = find(sandbox, "forward", "non-finite out")
    ascending = replace(trial.recipe.encoding, order="ascending")
    falling = run_trial(runner, replace(trial.recipe, values="falling", encoding=ascending))
    level = run_trial(runner, replace(trial.recipe, values="negative", encoding=ascending))
    assert falling.symptom == "non-finite out"
    assert level.symptom != "non-finite out"


@pytest.mark.skipif(not is_installed("fla"), reason="that example imports fla-core")
def test_varlen_reads_the_counts_of_the_first_sequence(sandbox):
    runner, trial = find(sandbox, "varlen", "wrong out")
    assert trial.verdict.comparisons["out"].sequence > 0

    # The same lists with their counts folded in as padding leave no count to misread.
    case = build_case(trial.recipe)
    selection = case.selection
    assert selection.counts.min() < selection.width
    padded = replace(selection, counts=selection.counts * 0 + selection.width)
    padded.indices[np.arange(selection.width) >= selection.counts[..., None]] = -1
    case = replace(case, problem=case.attention.masked_by(padded))
    assert judge(case, runner.launch(case)).status is Status.PASS


@pytest.mark.usefixtures("gpu")
def test_forward_has_a_race_from_tilelang_0_1_12_on(sandbox):
    _, trial = find(sandbox, "forward", "flaky")
    assert trial.verdict.comparisons["out"].failed


def test_the_block_mask_kernel_omits_the_past_length(sandbox):
    runner, trial = find(sandbox, "prefill", "wrong out", BLOCK_SPARSE)
    assert FAULTS["loop-without-past"].cause.id in {cause.id for cause in find_causes(trial)}
    assert status_with(runner, trial, q_lens=trial.recipe.k_lens) is Status.PASS


def test_the_block_mask_kernel_writes_past_a_short_output(sandbox):
    runner, trial = find(sandbox, "prefill", "out-of-bounds write", BLOCK_SPARSE)
    assert trial.recipe.q_lens[0] % 64
    assert status_with(runner, trial, q_lens=trial.recipe.k_lens) is Status.PASS


def test_the_triton_decoder_writes_only_the_first_d_channels(sandbox):
    runner, trial = find(sandbox, "decode", "non-finite out", BLOCK_SPARSE)
    dim, out = trial.recipe.head_dim, trial.result.tensors["out"]
    assert np.isnan(out[..., dim:]).all()
    assert np.isfinite(out[..., :dim]).all()
    assert status_with(runner, trial, value_dim=dim) is Status.PASS


def test_the_paged_decoder_takes_an_lse_of_0_for_an_empty_split(sandbox):
    runner, trial = find(sandbox, "paged", "non-finite out", BLOCK_SPARSE)
    assert FAULTS["zero-lse-row-is-nan"].cause.id in {cause.id for cause in find_causes(trial)}
    assert status_with(runner, trial, values="normal") is Status.PASS


@pytest.mark.usefixtures("gpu")  # it has only bfloat16
@pytest.mark.parametrize("position", range(3))
def test_the_sparse_mla_forward_passes_inside_its_domain(position, sandbox, crosscheck):
    runner = sandbox.runner(KernelRef(f"{ROOT / 'examples' / 'tilelang_mla.py'}:sparse"))
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[
        position
    ]
    crosscheck([runner], specialisation, crosscheck.scaled(100, "cuda"), position)


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.stem)
def test_a_listed_finding_replays(path, sandbox):
    saved = read_case(path)
    needs_gpu = saved.finding == "flaky" or path.stem.startswith("cudnn")
    if needs_gpu and sandbox.device != "cuda":
        pytest.skip("a race and cuDNN need a GPU")
    if not is_installed("fla") and path.stem.startswith(("fla", "nsa-varlen")):
        pytest.skip("fla-core is not installed")
    name = saved.kernel.name
    ref = replace(saved.kernel, name=str(ROOT / name) if ".py:" in name else name)
    is_for_cpu = path.stem.startswith("cpu")
    runner = DirectRunner(*load_kernel(ref), "cpu") if is_for_cpu else sandbox.runner(ref)
    assert run_trial(runner, saved.recipe, saved.launches).symptom == saved.finding
