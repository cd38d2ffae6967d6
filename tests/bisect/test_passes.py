"""`bisect --passes`: the search, a made-up TileLang from the outside, and the real compilers."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecheck.bisect.passes.change import Change, Kind, Order
from sparsecheck.bisect.passes.hooks import environment_for
from sparsecheck.bisect.passes.journal import Build
from sparsecheck.bisect.passes.search import Effect, smallest_cures
from sparsecheck.bisect.passes.study import Outcome
from sparsecheck.bisect.passes.wording import answers
from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from support import KERNELS, ROOT
from support.cli import run
from support.tally import is_installed
from support.wheels import build_wheel

CHANGES = tuple(Change(Kind.PASS_CONFIG, f"tl.{n:02}", True) for n in range(30))
COMMAND = """
import sys, unittest.mock
sys.modules["torch"] = unittest.mock.MagicMock()  # which takes seconds to import
import tilelang
is_wrong = tilelang.compile(bool, {tilelang.PassConfigKey.TL_FAST_MATH: True})()
sys.exit(int(bool(is_wrong)))
"""
KERNEL = f"""
import itertools, sys, tilelang
sys.path.append({str(KERNELS)!r})
from plain import _attend

launches = itertools.count(1)
compiled = tilelang.compile(
    lambda is_faulty, *arguments: _attend(*arguments, reach=is_faulty and next(launches) % 4 == 0),
    {{"tl.fast_math": True}},
)

def kernel(q, k, v, block_indices, block_size, scale):
    return compiled(q, k, v, block_indices, block_size, scale)
"""
TRITON_KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def kernel(x):
    at = x + tl.arange(0, 1024)
    tl.store(at, tl.load(at) * 3 + 1)

source = triton.compiler.ASTSource(kernel, {"x": "*fp32"}, attrs={(0,): [["tt.divisibility", 16]]})
triton.compile(source, target=GPUTarget("cuda", 90, 32))
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARSECHECK_CACHE", str(tmp_path.parent / "releases"))
    monkeypatch.setenv("LAUNCHES", str(tmp_path / "launches"))
    monkeypatch.setenv("REGISTERED", "tl")  # the options that the made-up release accepts
    Path("command.py").write_text(COMMAND)


def bisect(*faults):
    source = (ROOT / "tests" / "support" / "made_up_tilelang.py").read_text()
    for minor, fault in enumerate(faults):
        build_wheel(Path("wheels"), "tilelang", f"1.{minor}", f"{source}\nFAULTY = {fault!r}")
    ends = "--old", "1.0", "--new", f"1.{len(faults) - 1}"
    return "bisect", "--wheelhouse", "wheels", *ends, "--passes", "--jobs", "2"


def cures(output):
    return re.findall(r"^cured by: (.*) \(", output, re.M)


def search(effect_of):
    tried = []

    def effects(sets):
        tried.extend(sets)
        return [effect_of({CHANGES.index(change) for change in one}) for one in sets]

    found = smallest_cures(CHANGES, effects)
    return [{CHANGES.index(change) for change in one} for one in found.sets], set(tried)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.integers(0, 29), min_size=1, max_size=4), st.sets(st.integers(0, 29)))
def test_the_one_set_that_cures_is_found_though_its_changes_do_nothing_alone(needed, idle):
    def effect_of(made):
        return (
            Effect.CURES if needed <= made else Effect.NONE if made <= idle else Effect.STILL_FAILS
        )

    found, tried = search(effect_of)
    assert found == [needed]
    assert len(tried) < 200


def test_a_cure_that_changes_only_the_flags_comes_after_one_that_changes_the_code():
    def build(code):
        return Build(code, frozenset(), frozenset(), 1, (), ())

    codes = "// nvcc\nrace();", "// nvcc --fast\nwait();\nrace();\nwait();\nwait();"
    outcomes = {(CHANGES[n],): Outcome(Effect.CURES, build=build(codes[n])) for n in (0, 1)}
    unchanged, sets = build("// nvcc --fast\nrace();"), Mock(sets=list(outcomes))
    code, flags = answers(Mock(version="1", unchanged=unchanged, outcomes=outcomes, cures=sets))
    assert re.search(r"tl\.01.* \+3 -0 lines", code)
    assert re.search(r"tl\.00.* only the flags change", flags)


def test_every_single_cure_is_named_and_no_set_is_tried():
    found, tried = search(lambda made: Effect.CURES if made & {3, 7} else Effect.STILL_FAILS)
    assert (found, len(tried)) == ([{3}, {7}], len(CHANGES))


def test_a_pair_is_found_where_one_change_does_not_compile_without_the_other():
    def effect_of(made):
        if 1 in made:
            return Effect.CURES if made == {1, 2} else Effect.DOES_NOT_COMPILE
        return Effect.STILL_FAILS if made & {2, 3, 4} else Effect.NONE

    assert search(effect_of)[0] == [{1, 2}]


@pytest.mark.parametrize("effect", [effect for effect in Effect if effect is not Effect.CURES])
def test_nothing_else_is_a_cure(effect):
    assert search(lambda made: effect)[0] == []


def test_a_race_is_followed_to_its_release_its_option_and_its_lines(monkeypatch):
    monkeypatch.setenv("REGISTERED", "split|lowering")
    Path("kernel.py").write_text(KERNEL)
    saved = SavedCase(KernelRef("kernel.py:kernel", "nsa"), Recipe(), "flaky", 12)
    Path("case.json").write_text(format_case(saved))
    outcome = run(*bisect("False", "split"), "--case", "case.json", "--device", "cpu")
    assert "first bad release: 1.1" in outcome.output
    assert cures(outcome.output) == ["tl.disable_split=True"]
    assert "tl.disable_lowering=True: does not compile: ValueError: there is no" in outcome.output
    (folder,) = Path("sparsecheck-out/bisect").iterdir()
    text = (folder / "issue.md").read_text()
    assert "breaks in 1.1, cured by `tl.disable_split=True`" in text
    assert re.search(r"One cures it.* Each cure passed.* 99\.9\d*% confidence", text)
    assert "\n-split();\n" in text
    assert "\n-split();\n" in (folder / "cure-1.diff").read_text()


def test_one_release_needs_two_changes_and_resumes_and_equal_code_is_not_launched(monkeypatch):
    arguments = *bisect("inline or fast"), "--run", "python command.py"

    interrupt = Mock(side_effect=KeyboardInterrupt)
    with monkeypatch.context() as patch:
        patch.setattr("sparsecheck.bisect.passes.search._together", interrupt)
        assert run(*arguments).exit_code == 130
    launches = Path("launches").read_text().split()
    # Two options give the code "inline,fast". The description of `inline` has its default wrong.
    assert sorted(launches[-3:]) == ["inline,fast", "split,fast", "split,inline"]
    assert set(launches[:-3]) == {"split,inline,fast"}

    Path("launches").unlink()
    outcome = run(*arguments)
    assert cures(outcome.output) == ["tl.Simplify/inline=False and tl.fast_math=False"]
    assert "tl.disable_split=True: no cure: the same code as tl.disable_copy=True" in outcome.output
    assert "dump" not in outcome.output
    assert "None cures it alone" in outcome.output
    assert "(resumed)" in outcome.output
    assert "-// nvcc --fast\n+// nvcc\n" in outcome.output
    assert not set(launches) & set(Path("launches").read_text().split())
    assert outcome.exit_code == 1


def test_each_cure_is_named_though_the_kernel_is_compiled_only_after_a_launch(monkeypatch):
    monkeypatch.setenv("REGISTERED", "split|fast")
    first = "tilelang.compile(lambda _: 'ran', {'tl.disable_split': True})() == 'ran' or sys.exit()"
    Path("command.py").write_text(COMMAND.replace("is_wrong =", f"{first}\nis_wrong ="))
    outcome = run(*bisect("split and fast"), "--run", "python command.py")
    assert set(cures(outcome.output)) == {"tl.disable_split=True", "tl.fast_math=False"}
    assert "Each of 2 cures it alone." in outcome.output


def test_a_command_that_compiles_nothing_has_no_options():
    outcome = run(*bisect("True"), "--run", "python -c 'import tilelang; exit(1)'")
    assert "neither TileLang nor Triton compiled a kernel" in outcome.output
    assert (cures(outcome.output), outcome.exit_code) == ([], 1)


def built(script, *changes):
    folder = Path(f"variant-{len(list(Path().glob('variant-*')))}").resolve()
    folder.mkdir()
    Path("script.py").write_text(script)
    variables = environment_for(Order(changes, str(folder)), folder)
    # One cache for all, as a command may have.
    variables |= {"TRITON_CACHE_DIR": "cache", "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "script.py"], env=os.environ | variables, check=False)
    return Build.read(folder)


def test_triton_s_own_stages_switches_and_passes_are_found_and_changed():
    if not is_installed("triton"):
        pytest.skip("needs triton")
    unchanged = built(TRITON_KERNEL)
    offered = {str(change): change for change in unchanged.changes}
    assert {"num_stages=1", "enable_fp_fusion=False", "DISABLE_MMA_V3=1"} <= offered.keys()
    assert not unchanged.errors
    assert "--opt-level" not in unchanged.code
    assert built(TRITON_KERNEL, offered["num_stages=1"]) == unchanged  # it has no loop
    assert "--opt-level 0" in built(TRITON_KERNEL, offered["DISABLE_PTXAS_OPT=1"]).code
    scalar = built(TRITON_KERNEL, offered["without passes.ttgpuir.add_coalesce"])
    assert ("ld.global.v4" in unchanged.code, "ld.global.v4" in scalar.code) == (True, False)


def test_tilelang_s_own_options_are_found_and_turned_from_the_kernel_s():
    if not is_installed("tilelang"):
        pytest.skip("needs tilelang")
    own = "{tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}"
    # With no function it fails at once, and the options are listed before that.
    listed = built(f"import sys, tilelang\nsys.modules['tilelang.jit'].cached(pass_configs={own})")
    offered = set(map(str, listed.changes))
    assert offered >= {
        *("tl.disable_warp_specialized=True", "tl.enable_fast_math=False"),
        *("tl.config_index_bitwidth=64", "tl.Simplify/enable_simplify_let_inline=False"),
    }
    assert not re.search(r"dump|compile_flags|fast_math=True", " ".join(offered))


def test_the_environment_s_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("open('ran', 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    built("")
    assert Path("ran").exists()
