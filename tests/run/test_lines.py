"""A finding names the line whose value reached the wrong result, or no line."""

import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from sparsecheck.files.case_file import read_case
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.lines import interpreted, point_at
from sparsecheck.run.lines.failure import WrongValues, failure_of
from sparsecheck.run.lines.interpreted import trace
from sparsecheck.run.lines.sanitized import sanitized_lines
from sparsecheck.run.lines.unwritten import unwritten_region
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.run.workers.sanitizer import first_report, invalid_access
from sparsecheck.spec.sites import Event, Undoing
from support import KERNELS, ROOT
from support.cli import run
from support.tally import is_installed

FILE = KERNELS / "straying.py"
RAGGED = Recipe(op="dense", q_lens=(20,), k_lens=(20,))
DEAD_NAN = replace(RAGGED, encoding=Encoding(dead_memory="nan"))
EMPTY_ROWS = replace(DEAD_NAN, k_lens=(10,))
UNWRITTEN = "out holds memory that was never written, at every token; every head; channels 8 to 15"

pytestmark = pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")


def number_of(mark, file=FILE):
    lines = file.read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"  # {mark}"))
    return number


def at(mark, file=FILE):
    return f"{file.name}:{number_of(mark, file)}"


def failing(sandbox, kernel, recipe, file=FILE):
    runner = sandbox.runner(KernelRef(f"{file}:{kernel}"))
    trial = run_trial(runner, recipe)
    assert trial.is_finding(runner.capabilities)
    return runner, trial


def begin(sentences, starts):
    return len(sentences) == len(starts) and all(map(str.startswith, sentences, starts))


@pytest.mark.parametrize(
    ("kernel", "recipe", "starts"),
    [
        ("unmasked_out", DEAD_NAN, [f"{at('store')} writes past the end of Out: tl.store(Out + "]),
        ("scales_q", RAGGED, [f"{at('scale')} writes into the input Q"]),
        ("unmasked_v", DEAD_NAN, [f"{at('load')} (from {at('v')}) reads past the end of V"]),
        ("shifted_v", RAGGED, [f"{at('copy')} reads past the end of Source: values = tl.load(S"]),
        ("empty_rows", EMPTY_ROWS, [f"{at('divide')} makes a NaN: weights = weights / total"]),
        ("copied_empty_rows", EMPTY_ROWS, [f"{at('divide')} makes a NaN"]),
        (
            "no_maximum",
            replace(DEAD_NAN, values="rising"),
            [f"{at('divide')} makes a NaN", f"{at('exp')} makes an infinity"],
        ),
        ("half_the_channels", DEAD_NAN, [UNWRITTEN]),
        ("copied_half", RAGGED, [f"{at('copy')} reads memory that was never written", UNWRITTEN]),
        ("doubled", EMPTY_ROWS, []),
        ("nan_from_torch", EMPTY_ROWS, []),
    ],
)
def test_only_the_guilty_line_is_named(sandbox, kernel, recipe, starts):
    sentences = point_at(*failing(sandbox, kernel, recipe))
    assert begin(sentences, starts), sentences


def test_a_crash_is_placed():
    with Sandbox() as sandbox:
        sentences = point_at(*failing(sandbox, "wild_read", RAGGED))
    assert begin(sentences, [f"{at('far')} reads outside every tensor"]), sentences


def test_tracing_changes_no_bit_and_sees_what_is_harmless():
    ref, case = KernelRef(f"{FILE}:right"), build_case(EMPTY_ROWS)
    with Sandbox("cpu") as sandbox:
        runner = sandbox.runner(ref)
        assert run_trial(runner, EMPTY_ROWS).verdict.status == "pass"
        before = runner.launch(case)
        traced, sites = sandbox.run(ref, partial(trace, case, Undoing()), 60)
        undone, _ = sandbox.run(ref, partial(trace, case, Undoing(frozenset(Event))), 60)
        launches = before, traced, undone, runner.launch(case)
    assert len({launch.outcome.tensors["out"].tobytes() for launch in launches}) == 1
    assert {site.event for site in sites} == {Event.STRAY_READ, Event.NAN}


def test_no_line_is_given_once_the_time_is_spent(sandbox, monkeypatch):
    monkeypatch.setattr(interpreted, "SECONDS", 0.0)
    assert point_at(*failing(sandbox, "empty_rows", EMPTY_ROWS)) == ()


@pytest.mark.parametrize(
    ("index", "region"),
    [
        (np.s_[4:6, 1], "tokens 1 to 2 of sequence 1; head 1; every channel"),
        (np.s_[3:, :, ::8], "every token of sequence 1; every head; channels 0, 8"),
        (
            ([0, 3], [0, 1]),
            "32 elements within token 0 of sequence 0, token 0 of sequence 1; every head; "
            "every channel",
        ),
    ],
)
def test_a_region_is_named_by_its_axes(index, region):
    lengths, packed = (3, 5), Encoding(layout="packed")
    case = build_case(replace(RAGGED, q_lens=lengths, k_lens=lengths, group=2, encoding=packed))
    out = np.zeros(case.problem.shape_of("out"), np.float32)
    out.view(np.uint32)[index] = 0xFFFAFFFA
    out[2, 0, 1] = np.nan  # one that arithmetic made
    failure = WrongValues(case, "out", np.isnan(out), out, np.zeros_like(out))
    assert unwritten_region(failure) == f"out holds memory that was never written, at {region}"


@pytest.mark.usefixtures("shared_worker")
@pytest.mark.parametrize(
    ("kernel", "start"),
    [("unmasked_out", f"{at('store')} writes past the end"), ("half_the_channels", UNWRITTEN)],
)
def test_check_and_replay_say_where(tmp_path, kernel, start):
    output = run("check", f"{FILE}:{kernel}", "--budget", 0, "--out", tmp_path).output
    assert f"where    {start}" in output
    assert begin(json.loads((tmp_path / "findings.jsonl").read_text())["where"], [start])
    (case_file,) = (tmp_path / "cases").glob("*.json")
    assert f"where    {start}" in run("replay", case_file).output


@pytest.mark.upstream
@pytest.mark.skipif(not os.environ.get("SPARSECHECK_UPSTREAM"), reason="set SPARSECHECK_UPSTREAM")
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("prefill-overrun", "block_sparse_attn_triton.py:198 writes past the end of Out"),
        ("decode-unwritten-channels", "varlen_indice.py:174 reads memory that was never written"),
    ],
)
def test_the_faults_of_tilelang_s_examples_are_placed(sandbox, name, words):
    saved = read_case(ROOT / "examples" / "findings" / f"{name}.json")
    file, _, kernel = saved.kernel.name.partition(":")
    places = point_at(*failing(sandbox, kernel, saved.recipe, ROOT / file))
    assert words in places[0]
    if "unwritten" in name and sandbox.device == "cpu":  # a GPU's sums drop a NaN's mark
        assert "never written, at every token; every head; channels 32 to" in places[-1]


MEMCHECK = """\
========= COMPUTE-SANITIZER
========= Invalid {access} of size 16 bytes
=========     at {place}
=========     by thread (18,0,0) in block (0,0,0)
=========     Access to 0x7f505bccce80 is out of bounds
=========     and is 1 bytes after the nearest allocation at 0x7f505bcccc00 of size 640 bytes
{frames}=========
========= Invalid __global__ read of size 2 bytes
=========     at later+0x10 in /home/me/later.py:1
=========
========= ERROR SUMMARY: 2 errors
"""
FRAME = "=========         Device Frame: main_kernel+0x2a0 in {}\n"


@pytest.mark.parametrize(
    ("access", "place", "frames", "found"),
    [
        (
            "__global__ read",
            "attend+0xec0 in /my code/a.py:43",
            [],
            ("read", [("/my code/a.py", 43)]),
        ),
        ("__global__ write", "0xda0 in /me/a.py:175:attend", [], ("write", [("/me/a.py", 175)])),
        (
            "__global__ atomic",
            "void tl::AtomicAdd<float>(T1 *, T1)+0x90 in /tl_templates/cuda/atomic.h:88",
            ["/me/a.py:7", "/me/a.py:7", f"{np.__file__}:3", "/me/b.py:9"],
            ("write", [("/me/a.py", 7), ("/me/b.py", 9)]),
        ),
        ("__global__ write", "main_kernel+0x90 in /tmp/tvm_kernels.cu:31", [], ("write", [])),
        ("__global__ read", f"main_kernel+0x90 in {FILE}:{number_of('def')}", [], ("read", [])),
        ("__shared__ read", "attend+0xec0 in /me/a.py:43", [], None),
    ],
)
def test_memcheck_s_first_report_is_read(access, place, frames, found):
    output = MEMCHECK.format(access=access, place=place, frames="".join(map(FRAME.format, frames)))
    assert invalid_access(first_report(output)) == found


@pytest.fixture
def memcheck_finds(tmp_path, monkeypatch):
    """In place of the tool, a script that reports one access. It leaves its case's bare tensors."""

    def install(verb, mark):
        place = f"attend+0x10 in {FILE}:{number_of(mark)}"
        output = MEMCHECK.format(access=f"__global__ {verb}", place=place, frames="")
        (tool := tmp_path / "compute-sanitizer").write_text(
            f"#!{sys.executable}\nimport pathlib, pickle, sys\n"
            "_, case = pickle.load(sys.stdin.buffer)\n"
            f"pathlib.Path({str(tmp_path / 'bare')!r}).write_text(' '.join(case.layout.bare))\n"
            f"print({output!r})"
        )
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return tmp_path / "bare"

    return install


def by_the_sanitizer(sandbox, kernel, recipe, file=FILE):
    runner, trial = failing(sandbox, kernel, recipe, file)
    return list(sanitized_lines(runner, failure_of(trial), None))


@pytest.mark.parametrize(
    ("kernel", "verb", "mark", "bare", "starts"),
    [
        ("unmasked_out", "write", "store", "allocated", [f"{at('store')} writes outside its"]),
        ("unmasked_out", "read", "load", "allocated", []),
        ("unmasked_v", "read", "load", "v", [f"{at('load')} reads outside v"]),
        ("unmasked_v", "write", "store", "v", ["a value from outside v reaches out"]),
        ("doubled", "read", "load", None, []),
    ],
)
def test_memcheck_is_shown_only_what_the_failure_is_about(
    sandbox, memcheck_finds, kernel, verb, mark, bare, starts
):
    shown = memcheck_finds(verb, mark)
    sentences = by_the_sanitizer(sandbox, kernel, DEAD_NAN)
    assert begin(sentences, starts), sentences
    assert (shown.read_text() if shown.exists() else None) == bare


def test_a_gpu_s_failure_goes_to_the_interpreter_before_memcheck(
    sandbox, memcheck_finds, monkeypatch
):
    shown = memcheck_finds("read", "load")
    runner, trial = failing(sandbox, "unmasked_v", DEAD_NAN)
    runner.device = "cuda"
    assert begin(point_at(runner, trial), [f"{at('load')} (from {at('v')}) reads past the end"])
    assert not shown.exists()
    monkeypatch.setattr(interpreted, "SECONDS", 0.0)
    assert begin(point_at(runner, trial), [f"{at('load')} reads outside v, by compute-sanitizer"])


@pytest.mark.usefixtures("gpu")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("file", "kernel", "mark", "deed"),
    [
        (FILE, "unmasked_out", "store", "writes outside its tensor"),
        (FILE, "unmasked_v", "load", "reads outside v"),
        (FILE, "wild_read", "far", "makes an invalid access"),
        (KERNELS / "straying_tilelang.py", "unmasked_out", "store", "writes outside its tensor"),
    ],
)
def test_memcheck_names_the_line_on_a_gpu(sandbox, file, kernel, mark, deed):
    if file != FILE and not is_installed("tilelang"):
        pytest.skip("tilelang is not installed")
    (sentence,) = by_the_sanitizer(sandbox, kernel, DEAD_NAN, file)
    print(sentence)
    assert sentence.startswith(f"{at(mark, file)} ")
    assert f"{deed}, by compute-sanitizer" in sentence
