"""The kernels compile for sm_90a and use its tensor cores. No GPU is needed."""

import re
import shutil

import pytest

from sparsecheck.files.case_file import SavedCase, format_case
from sparsecheck.impls.emulation.provenance import COMPILE_ONLY_VARIABLE
from sparsecheck.recipes.kernel import KernelRef
from support import python
from support.frozen import ATTENTION, VARIANTS
from support.tally import is_installed

SPECIALISATIONS = [("float16", 64, 64, 64), ("bfloat16", 100, 24, 48)]


def listings(module, specialisation):
    """In a process of its own: one that has used Triton's interpreter cannot compile."""
    program = (
        f"from sparsecheck.impls.{module} import compile_for_hopper\n"
        f"print('', *compile_for_hopper(*{specialisation}), sep='<kernel>')"
    )
    run = python("-c", program, TRITON_INTERPRET="0")
    assert run.returncode == 0, run.stderr
    return run.stdout.split("<kernel>")[1:]


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
@pytest.mark.parametrize("specialisation", SPECIALISATIONS, ids=str)
def test_triton_compiles(specialisation):
    kernels = listings("triton.offline", specialisation)
    assert [".target sm_90a" in ptx and "wgmma.mma_async" in ptx for ptx in kernels] == [True] * 3


@pytest.mark.skipif(not is_installed("tilelang"), reason="tilelang is not installed")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
def test_tilelang_compiles():
    # nvcc is slow, so one specialisation with some padding.
    specialisation = "bfloat16", 24, 32, 48
    assert ["wgmma_ss" in cuda for cuda in listings("tilelang.compiler", specialisation)] == [
        True
    ] * 3


AT_TUNED_SIZES = """
from sparsecheck.impls.emulation.setup import emulate_gpu

emulate_gpu()
import triton
from sparsecheck.bench import latents, prefills

def noting(self, *arguments, run=triton.JITFunction.run, **options):
    kernel = run(self, *arguments, **options)
    print("shared", kernel.name, kernel.metadata.shared)

triton.JITFunction.run = noting
latents.DECODE_BATCH = latents.MLA_QUERIES = 16
{contest}.entrants["triton"]()()
"""
TUNED = {  # each contest, and the programs that are meant to share a multiprocessor
    "prefills.nsa(1024, 16, 'cpu', backward=True)": 2,
    "prefills.mask2d(1024, 'cpu', backward=True)": 2,
    "latents.prefill('cpu')": 1,
    "latents.decoding('cpu')": 1,
}
SHARED_BYTES, RESERVED_BYTES = 228 * 1024, 1024  # of a multiprocessor, and for each program


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
@pytest.mark.parametrize(("contest", "programs"), TUNED.items())
def test_triton_s_tuned_kernels_keep_their_overlap(contest, programs):
    """A small edit can cost either, and only a benchmark would show it."""
    switches = COMPILE_ONLY_VARIABLE, "TRITON_ALWAYS_COMPILE", "TRITON_DUMP_PTXAS_LOG"
    run = python("-c", AT_TUNED_SIZES.format(contest=contest), **dict.fromkeys(switches, "1"))
    assert run.returncode == 0, run.stderr
    assert "ptxas info" in run.stdout
    assert "instructions are serialized" not in run.stdout
    shared = max(map(int, re.findall(r"^shared \w+ (\d+)$", run.stdout, re.MULTILINE)))
    assert SHARED_BYTES // (shared + RESERVED_BYTES) == programs


OTHERS = {name: VARIANTS[name] for name in ("op=mask2d", "cache=paged", "op=pooling")}
OTHERS["op=attention"] = ATTENTION


@pytest.mark.parametrize("variant", OTHERS)
@pytest.mark.parametrize("language", ["triton", "tilelang"])
def test_the_other_operators_compile(tmp_path, language, variant):
    """mask1d's kernels are NSA's and mask2d's."""
    if not is_installed(language) or (language == "tilelang" and not shutil.which("nvcc")):
        pytest.skip(f"needs {language} and its compiler")
    path = tmp_path / "case.json"
    path.write_text(format_case(SavedCase(KernelRef(language), OTHERS[variant])))
    run = python("-m", "sparsecheck", "replay", path, "--compile-only")
    assert run.returncode == 0, run.stdout + run.stderr
