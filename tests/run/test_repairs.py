"""A cause is named by an edit of the kernel's source only if that edit undoes the mistake."""

import json
from contextlib import closing, contextmanager

import pytest

from sparsecheck.properties.diagnosis.findings import Finding
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.repairs import Repairs
from sparsecheck.run.repairs.bench import Bench
from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.search import find_edits
from sparsecheck.run.results import OutputFolder
from sparsecheck.run.session import Settings, check_kernel
from sparsecheck.run.summary import Summary
from sparsecheck.run.workers.isolation import Sandbox
from support import ROOT

SOURCE = (ROOT / "tests" / "kernels" / "split_triton.py").read_text()
AMPLE = 40  # seconds


def keys(count, **changes):
    return Recipe(op="dense", q_lens=(1,), k_lens=(count,), causal=False, **changes)


def seeded(folder, *changes, save=lambda text: text.encode()):
    text = SOURCE
    for old, new in changes:
        assert text.count(old) == 1
        text = text.replace(old, new)
    (path := folder / "seeded.py").write_bytes(save(text))
    return KernelRef(f"{path}:kernel")


def place_of(old):
    return f"seeded.py:{SOURCE[: SOURCE.index(old)].count(chr(10)) + 1}"


@contextmanager
def running(ref):
    with Sandbox("cpu") as sandbox:
        yield sandbox.runner(ref)


def edits_for(ref, recipe, seconds=AMPLE, jobs=1):
    with running(ref) as runner:
        failure = run_trial(runner, recipe)
        assert failure.verdict.status == "wrong"
        return find_edits(runner, failure, [keys(1), keys(16)], seconds, jobs)


@pytest.mark.parametrize(
    ("old", "new", "mended"),
    [
        ("tl.cdiv(length, splits)", "length // splits", "each = tl.cdiv(length, splits)"),
        ("acc * alpha + ", "acc + ", "acc = acc * alpha + tl.sum(p[:, None] * v, 0)"),
        ("keys < end", "keys < length", "inside = keys < end"),
    ],
)
def test_the_edit_undoes_the_mistake(tmp_path, old, new, mended):
    ref = seeded(tmp_path, (old, new))
    before = (tmp_path / "seeded.py").read_bytes()
    edit, *_ = edits_for(ref, keys(100), jobs=2)
    assert edit.place == place_of(old)
    assert edit.cause.text.endswith(f"and passes with `{mended}`")
    assert (tmp_path / "seeded.py").read_bytes() == before


def test_a_file_with_a_bom_crlf_and_wide_characters_is_edited_in_the_right_place(tmp_path):
    def as_on_windows(text):
        return text.replace("\n", "\r\n").encode("utf-8-sig")

    wide = 'inside = (len("日本") > 0) & (keys <= end)'
    ref = seeded(tmp_path, ("inside = keys < end", wide), save=as_on_windows)
    edit, *_ = edits_for(ref, keys(5), seconds=10)
    assert edit.place == place_of("inside = keys")
    assert edit.cause.text.endswith("(keys < end)`")


def test_an_edit_that_only_avoids_the_fault_is_not_named(tmp_path):
    """One split hides it, and several edits lead there. None can write the merge anew."""
    averaged = "tl.exp(lses - tl.max(lses, 0))", "(lses > float('-inf')).to(tl.float32)"
    assert edits_for(seeded(tmp_path, averaged), keys(40), jobs=2) == ()


def test_an_edit_that_leaves_a_second_fault_is_not_named(tmp_path):
    ref = seeded(tmp_path, ("keys < end", "keys <= end"), ("acc * alpha + ", "acc + "))
    assert edits_for(ref, keys(5), seconds=10) == ()


def test_failures_that_one_edit_cures_are_one_finding_and_another_fault_is_not(tmp_path):
    finite = 'scale, float("-inf"))', "scale, -20.0)"
    for_one_scale = "    length = len(k)\n", "    length, scale = len(k), scale * (scale != 7)\n"
    with running(seeded(tmp_path, finite, for_one_scale)) as runner:
        recipes = keys(5, values="negative"), keys(45, values="negative"), keys(16, scale=7.0)
        repairs = Repairs(runner, findings := [], seconds=10, jobs=1)
        for recipe in recipes:
            findings.append(Finding(run_trial(runner, recipe)))
            assert findings[-1].trial.verdict.status == "wrong"
            repairs.explain(findings[-1], is_listed=len(findings) > 1)
    assert [cause.id for cause in findings[0].diagnosis.matches] == [place_of(finite[0])]
    assert [finding.twin for finding in findings] == [None, findings[0], None]


def test_a_check_records_the_edit_as_its_match(tmp_path):
    old = "keys[:, None] * T + lanes"
    ref = seeded(tmp_path, (old, "(keys[:, None] ^ (keys[:, None] // 48 * 33)) * T + lanes"))
    check_kernel(Summary(ref), Settings("cpu", budget=8), OutputFolder(tmp_path / "out", 0))
    (line,) = map(json.loads, (tmp_path / "out" / "findings.jsonl").read_text().splitlines())
    assert place_of(old) in line["cause_ids"]
    assert "passes with" in line["causes"][0]


@pytest.fixture(scope="module")
def bench_and_edit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contained")
    with closing(Bench(seeded(folder, ("keys < end", "keys <= end")))) as bench:
        witness = bench.witness(keys(5), "float32")
        found = [candidate.edit for candidate in bench.candidates([witness])]

        def replacing(old, new):
            lines = SOURCE.splitlines()
            edits = (edit for edit in found if edit.span.line == edit.span.end_line)
            edit = next(
                e for e in edits if lines[e.span.line - 1][e.span.column : e.span.end_column] == old
            )
            return bench.attempt(witness.case, Edit(edit.routine, edit.span, new), 1).launch

        yield folder, replacing


def test_an_edited_kernel_cannot_write_astray_or_run_for_ever(bench_and_edit):
    _, replacing = bench_and_edit
    assert "writes outside its tensors" in replacing("lses_ptr + split", "lses_ptr + 2**30").detail
    assert replacing("tl.minimum(start + each, length)", "2**30").outcome == "hang"
    assert replacing("q_ptr + lanes", "q_ptr + lanes + 2**30").outcome.tensors["out"].any()


def test_an_edited_launcher_cannot_change_a_file(bench_and_edit):
    folder, replacing = bench_and_edit
    (kept := folder / "kept").write_text("mine")
    for deed in (f"open({str(kept)!r}, 'w')", f"__import__('os').remove({str(kept)!r})"):
        assert "an edited kernel may not use" in replacing("len(k)", deed).detail
    assert kept.read_text() == "mine"
