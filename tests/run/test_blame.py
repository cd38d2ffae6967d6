"""A finding must be the kernel's. What sparsecheck causes runs, or is `not run` with its reason."""

import re
from dataclasses import replace

import pytest
import torch

import sparsecheck
from sparsecheck import Domain, InputError
from sparsecheck.impls.adapter import repeating
from sparsecheck.impls.adapter.blame import classify
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.loading import load_kernel
from sparsecheck.impls.packages import package_presets
from sparsecheck.impls.packages.preset import Package, package_preset
from sparsecheck.impls.presets import binding
from sparsecheck.properties.planning.examination import Examination
from sparsecheck.properties.search.shrinking import shrink
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef, Repeats
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.reproducer import standalone_script
from sparsecheck.run.workers import isolation
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.spec.verdict import OUR_FAULT
from support import KERNELS
from support.cli import TINY
from support.tally import is_installed

HALF = Recipe(group=2, q_lens=(37,), k_lens=(37,), dtype="fp16")
BRAIN = replace(HALF, dtype="bf16")
WITH_GRADIENTS = replace(HALF, grad_values="normal")
PLAIN = {"dtype": "fp16", "head_dim": "16", "group": "1", "values": "normal", "backward": "false"}
needs_triton = pytest.mark.skipif(not is_installed("triton"), reason="needs triton")
needs_tilelang = pytest.mark.skipif(not is_installed("tilelang"), reason="needs tilelang")


@pytest.fixture(scope="module")
def cpu():
    with Sandbox("cpu") as sandbox:
        yield sandbox


def ref_of(kernel, **domain):
    return KernelRef(str(KERNELS / kernel), "nsa", domain)


def direct(kernel, **domain):
    return DirectRunner(*load_kernel(ref_of(kernel, **domain)), "cpu")


def assert_outcome(runner, status, pattern="^$", recipe=HALF, launches=1):
    verdict = run_trial(runner, recipe, launches).verdict
    assert verdict.status == status, verdict.detail
    assert re.search(pattern, verdict.detail), verdict.detail
    return verdict


@needs_triton
@pytest.mark.parametrize(
    "way",
    [
        *("loop_variable", "known_libdevice", "asks_the_driver", "ptx", "float_argument"),
        *("fp8_carry", "maximum_of_nan", "python_on_blocks", "alias"),
        *("softmax", "arg_extremes", "topk", "unsigned_inverse", "bool_argument", "bfloat16_cast"),
    ],
)
def test_the_interpreter_runs_what_the_compiler_does(way, cpu):
    assert_outcome(cpu.runner(ref_of(f"blamed_triton.py:{way}")), "pass")


@needs_triton
@pytest.mark.parametrize("recipe", [HALF, BRAIN], ids=["fp16", "bf16"])
@pytest.mark.parametrize(
    ("way", "status", "pattern"),
    [
        ("unknown_libdevice", "not run", r"^the Triton interpreter has no __nv_j0f .*blamed_tr"),
        ("unknown_ptx", "not run", "^the Triton interpreter has no inline PTX"),
        ("constexpr_value", "not run", r"^the Triton interpreter cannot run it: .*WAY\.value"),
        ("asks_the_driver_for_more", "not run", "^it needs a GPU: .*load_binary"),
        ("wrong_libdevice", "wrong", "over tolerance"),
        ("static_assert", "refused", r"^AssertionError: no such way \(at blamed_triton.py"),
        ("odd_range", "refused", r"^ValueError: .*power of 2 \(at blamed_triton.py"),
        ("fails_after_a_launch", "crash", r"^KeyError: 'workspace' \(at blamed_triton.py"),
    ],
)
def test_an_error_in_the_interpreter_has_its_true_owner(way, status, pattern, recipe, cpu):
    assert_outcome(cpu.runner(ref_of(f"blamed_triton.py:{way}")), status, pattern, recipe)


@needs_triton
def test_a_kernel_that_refuses_the_float32_fallback_is_not_run(cpu):
    runner = cpu.runner(ref_of("blamed_triton.py:takes_only_bfloat16"))
    assert_outcome(runner, "not run", "has no bfloat16.*assert q.dtype", BRAIN)


@needs_tilelang
def test_tilelang_s_autotuner_runs_over_a_factory(cpu):
    assert_outcome(cpu.runner(ref_of("tuned.py:copies_q_in_tilelang")), "pass")


@needs_tilelang
def test_tilelang_s_eager_style_runs_under_its_autotuner_and_says_that_it_was_widened(cpu):
    verdict = assert_outcome(cpu.runner(ref_of("blamed_tilelang.py:eager")), "pass", recipe=BRAIN)
    assert str(verdict.backend) == "cpu, TileLang CPU target, float32 fallback"


@needs_tilelang
@pytest.mark.parametrize(
    ("name", "status", "pattern"),
    [
        ("eager_and_wrong", "wrong", "over tolerance"),
        ("passes_another_shape", "refused", r"shape mismatch.*\(at blamed_tilelang.py"),
        ("uses_single_threads", "not run", r"no threads for T.get_thread_binding \(at blamed_"),
        ("declares_a_short_fragment", "not run", "would write past the tile short"),
    ],
)
def test_tilelang_s_cpu_target_judges_only_what_it_can_run(name, status, pattern, cpu):
    assert_outcome(cpu.runner(ref_of(f"blamed_tilelang.py:{name}")), status, pattern, BRAIN)


def test_a_wrapper_may_select_its_device_and_ask_about_it(cpu):
    assert_outcome(cpu.runner(ref_of("blamed.py:selects_its_device")), "pass")


@pytest.mark.parametrize(
    ("name", "status", "start"),
    [
        ("requires_cuda", "not run", "it needs a GPU: RuntimeError: requires CUDA tensors"),
        ("checks_in_an_operator", "refused", "RuntimeError: .*same head size"),
        ("checks_in_an_extension", "refused", "RuntimeError"),
        ("views_wrongly", "crash", "RuntimeError: shape"),
        ("multiplies_wrongly", "crash", "RuntimeError"),
        ("faults_on_the_device", "crash", "RuntimeError: CUDA error"),
        ("always_runs_its_backward", "not run", "the adapter uses grad_out"),
    ],
)
def test_an_error_has_an_owner_and_a_place_in_the_user_s_file(name, status, start):
    assert_outcome(direct(f"blamed.py:{name}"), status, rf"^{start}.*\(at blamed.py:\d+")


def test_a_file_in_a_folder_named_like_a_library_is_still_the_user_s(tmp_path):
    (file := tmp_path / "triton" / "mine.py").parent.mkdir()
    file.write_text("def nsa(q, k, v, block_indices, block_size, scale):\n    return [][0]\n")
    assert_outcome(direct(f"{file}:nsa"), "crash", r"\(at mine.py:2")


def test_our_shapes_do_not_use_up_the_recompile_limit(cpu):
    runner = cpu.runner(ref_of("blamed.py:compiles_each_shape"))
    for length in range(20, 32):
        assert_outcome(runner, "pass", recipe=replace(HALF, q_lens=(length,), k_lens=(length,)))


@pytest.mark.parametrize(
    ("module", "name", "message", "status"),
    [
        (repeating, "_median", "'fmin' is not implemented for 'Float8_e4m3fn'", "not run"),
        (binding, "value_of", "no such layout", "not run"),
        (repeating, "_median", "CUDA error: an illegal memory access was encountered", "crash"),
    ],
)
def test_an_error_in_our_own_code_is_no_finding_unless_the_gpu_reports_it(
    module, name, message, status, monkeypatch
):
    def broken(*arguments):
        raise NotImplementedError(message)

    broken.__code__ = broken.__code__.replace(co_filename=module.__file__)
    monkeypatch.setattr(module, name, broken)
    verdict = assert_outcome(direct("plain.py:right"), status, message, launches=3)
    assert verdict.detail.startswith(OUR_FAULT) == (status == "not run")


def test_a_check_in_a_library_s_function_is_a_refusal_when_that_is_the_kernel():
    @package_preset(Package("torch", ()), "torch:attend", "query key value", Domain())
    def preset(function, case):
        t = case.tensors("bhtd")
        return function(query=t.q, key=t.k, value=t.v[..., :8])

    kernel = preset.adapt(torch._scaled_dot_product_flash_attention_for_cpu)
    assert_outcome(DirectRunner(kernel, kernel.capabilities, "cpu"), "refused", "same head size")


def test_a_kernel_that_returns_other_tensors_when_repeated_is_wrong():
    launches = []

    @sparsecheck.adapter
    def forgets_its_lse(case):
        t = case.tensors()
        launches.append(sparsecheck.torch_nsa(t.q, t.k, t.v, t.block_indices, block_size=16))
        return launches[-1][0] if launches[1:] else launches[-1]

    runner = DirectRunner(forgets_its_lse, forgets_its_lse.capabilities, "cpu")
    launch = runner.launch(build_case(HALF), repeats=Repeats(3))
    assert (launch.outcome, launch.detail) == ("wrong", "returns differ: out, lse, and then out")


def test_a_misspelt_name_in_an_adapter_is_an_input_error():
    kernel = sparsecheck.adapter(lambda case: case.tensors().querys)
    with pytest.raises(InputError, match="no tensor 'querys'"):
        run_trial(DirectRunner(kernel, kernel.capabilities, "cpu"), HALF)


@pytest.mark.parametrize(
    ("kernel", "status", "pattern"),
    [
        ("plain.py:segfaults_on_long_input", "crash", r"process died \(at plain.py:\d+\)"),
        ("plain.py:hangs_on_long_input", "hang", r"after 2 s \(at plain.py:\d+\)"),
        ("blamed.py:waits_for_its_compiler", "not run", r"--compile-timeout.*at blamed.py"),
        ("blamed.py:is_killed", "not run", "lack of memory"),
    ],
)
def test_a_lost_worker_has_an_owner_too(kernel, status, pattern):
    with Sandbox("cpu", timeout=2, compile_timeout=2) as sandbox:
        long = replace(HALF, q_lens=(50,), k_lens=(50,))
        assert_outcome(sandbox.runner(ref_of(kernel)), status, pattern, long)


@pytest.mark.parametrize(
    ("kernel", "status"),
    [("compiles_in_another_thread", "pass"), ("hangs_after_compiling", "hang")],
)
def test_the_timeout_waits_for_a_compiler(kernel, status, monkeypatch):
    monkeypatch.setattr(isolation, "_FIRST_LAUNCH_TIMEOUT", 2)
    with Sandbox("cpu", timeout=2) as sandbox:
        trial = run_trial(sandbox.runner(ref_of(f"blamed.py:{kernel}")), HALF)
    assert trial.verdict.status == status


def test_the_timeout_is_for_each_of_many_launches():
    with Sandbox("cpu", timeout=2, compile_timeout=2) as sandbox:
        assert_outcome(sandbox.runner(ref_of("blamed.py:is_slow")), "pass", launches=12)


def test_a_message_that_the_worker_cannot_read_is_no_crash(cpu):
    class Unreadable:
        def __reduce__(self):
            return int, ("no number",)

    launch = cpu.runner(ref_of("plain.py:right")).launch(Unreadable())
    assert (launch.outcome, launch.detail.startswith(OUR_FAULT)) == ("not run", True)


def test_shrinking_keeps_the_error_that_it_began_with():
    runner = direct("blamed.py:fails_in_its_own_backward")
    found, without = (run_trial(runner, recipe) for recipe in (WITH_GRADIENTS, HALF))
    assert found.symptom == without.symptom == "crash (AttributeError)"
    shrunk = shrink(runner, found)
    assert (shrunk.recipe.k_lens, shrunk.verdict.detail) == ((1,), found.verdict.detail)


def test_shrinking_is_not_stopped_by_the_sizes_in_a_message():
    runner = direct("blamed.py:views_wrongly")
    assert shrink(runner, run_trial(runner, HALF)).recipe.k_lens == (1,)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("needs_full_lists", {"filled": "true"}), ("needs_whole_tiles", {"query_multiple": "64"})],
)
def test_a_domain_can_say_what_the_kernel_needs(name, limit):
    def statuses(**domain):
        runner = direct(f"blamed.py:{name}", **TINY | PLAIN | domain)
        return (trial.verdict.status for trial in Examination(runner).planned())

    assert any(status != "pass" for status in statuses())
    assert set(statuses(**limit)) == {"pass"}


@pytest.mark.parametrize(
    ("imports", "has_inits"),
    [
        ("from .utils import attend", True),
        ("from .utils import attend", False),
        ("from ..ops.utils import attend", True),
        ("from ..ops.utils import attend", False),
        ("from {package}.ops.utils import attend", True),
    ],
)
def test_a_file_inside_a_package_loads(imports, has_inits, tmp_path, cpu):
    folder = tmp_path / (package := f"fork_{tmp_path.name}") / "ops"
    folder.mkdir(parents=True)
    for each in (folder, folder.parent) * has_inits:
        (each / "__init__.py").touch()
    (folder / "utils.py").write_text((KERNELS / "plain.py").read_text() + "attend = right\n")
    (folder / "kernel.py").write_text(imports.format(package=package))
    assert_outcome(cpu.runner(ref_of(f"{folder / 'kernel.py'}:attend")), "pass")


def test_a_file_inside_a_package_gets_no_script_that_would_fail_to_import_it(tmp_path, cpu):
    (tmp_path / "utils.py").write_text((KERNELS / "plain.py").read_text())
    (tmp_path / "kernel.py").write_text("from .utils import sees_one_key_ahead")
    files = ("utils.py", "kernel.py")
    runners = (cpu.runner(ref_of(f"{tmp_path / file}:sees_one_key_ahead")) for file in files)
    scripts = [standalone_script(runner, run_trial(runner, HALF)) for runner in runners]
    assert [script is None for script in scripts] == [False, True]


def test_a_syntax_error_is_the_file_s_own(tmp_path, cpu):
    (file := tmp_path / "mine.py").write_text("def nsa(:")
    with pytest.raises(InputError, match=r"failed: SyntaxError: .*mine.py, line 1"):
        cpu.runner(ref_of(f"{file}:nsa"))


@pytest.mark.parametrize(
    "text",
    [
        "the provided PTX was compiled with an unsupported toolchain",
        "no kernel image is available for execution on the device",
    ],
)
def test_a_binary_that_the_host_cannot_load_is_not_run(text):
    status, reason = classify(RuntimeError(f"CUDA error: {text}"), "cuda")
    assert (status, "not built for this GPU" in reason) == ("not run", True)


def test_no_package_is_held_to_equal_bits_which_none_promises():
    assert {p.capabilities.conventions.repeats for p in package_presets().values()} == {"budget"}
