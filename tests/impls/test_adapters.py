from dataclasses import replace

import pytest
import torch

import sparsecheck
from sparsecheck import Domain, InputError, adapter, torch_nsa
from sparsecheck.impls.adapter.blame import classify
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.emulation.provenance import NoBfloat16Error
from sparsecheck.impls.loading import load_kernel
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.workers.isolation import Sandbox
from sparsecheck.spec.verdict import Status
from support import KERNELS
from support.tally import is_installed

RECIPE = Recipe(
    group=3,
    kv_heads=2,
    value_dim=24,
    q_lens=(37, 37),
    k_lens=(37, 37),
    picks=2,
    grad_values="normal",
    encoding=Encoding(width=3),
)


def verdict_of(kernel, recipe=RECIPE):
    return run_trial(DirectRunner(kernel, kernel.capabilities, "cpu"), recipe).verdict


def preset(name):
    return load_kernel(KernelRef(f"{KERNELS / 'plain.py'}:{name}", like="nsa"))[0]


def attend(case):
    t = case.tensors()
    return torch_nsa(t.q, t.k, t.v, t.block_indices, block_size=case.block_size)


@adapter
def heads_first(case):
    t = case.tensors("bhtd")
    inputs = (x.transpose(1, 2) for x in (t.q, t.k, t.v, t.block_indices))
    return [x.transpose(1, 2) for x in torch_nsa(*inputs, block_size=case.block_size)]


@adapter(Domain(group=3))
def packed_with_own_gradients(case):
    t = case.tensors("thd")
    out, lse = torch_nsa(t.q, t.k, t.v, t.block_indices, block_size=16, cu_seqlens=t.cu_seqlens)
    dq, dk, dv = torch.autograd.grad(out, (t.q, t.k, t.v), t.grad_out)
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.parametrize("strided", [False, True, "interleaved", "grad"])
@pytest.mark.parametrize("kernel", [adapter(attend), heads_first, packed_with_own_gradients])
def test_every_layout_gives_all_five_tensors(kernel, strided):
    verdict = verdict_of(kernel, replace(RECIPE, encoding=Encoding(width=3, strided=strided)))
    assert verdict.status is Status.PASS
    assert list(verdict.comparisons) == ["out", "lse", "dq", "dk", "dv"]


@pytest.mark.parametrize("strided", [False, True])
def test_strides_and_the_memory_past_the_end_are_as_the_recipe_says(strided):
    def look(case):
        k = case.tensors().k
        assert (k.is_contiguous(), k.stride(-1)) == (not strided, 1)
        assert k.detach().as_strided((1,), (1,), k.storage_offset() - 1).isnan()
        return attend(case)

    encoding = Encoding(width=3, strided=strided, dead_memory="nan")
    assert verdict_of(adapter(look), replace(RECIPE, encoding=encoding)).status is Status.PASS


def test_the_oracle_sits_behind_the_same_interface():
    verdict = verdict_of(load_kernel(KernelRef("oracle"))[0])
    assert [comparison.share for comparison in verdict.comparisons.values()] == [0.0] * 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out, lse: None, "return value is None; expected out, (out, lse)"),
        (lambda out, lse: (out, lse, lse), "returned 3 values; expected out"),
        (lambda out, lse: {"output": out}, "returned dict is 'output'; expected one of out, lse"),
        (lambda out, lse: (out, 1.0), "the returned lse is 1.0; expected a torch tensor"),
        (lambda out, lse: out.int(), "out.dtype is torch.int32; expected a floating-point"),
        (lambda out, lse: out[0], "out.shape is (37, 6, 24); expected (2, 37, 6, 24) in bthd"),
        (lambda out, lse: (out, lse.mT), "lse.shape is (2, 6, 37); expected (2, 37, 6) in bthd"),
    ],
)
def test_a_malformed_return_value_is_a_finding_that_names_it(change, message):
    verdict = verdict_of(adapter(lambda case: change(*attend(case))))
    assert (verdict.status, message in verdict.detail) == (Status.WRONG, True)


def test_a_malformed_adapter_is_named():
    with pytest.raises(InputError, match="layout is 'bshd'; expected one of bthd, bhtd, thd"):
        verdict_of(adapter(lambda case: case.tensors("bshd")))
    with pytest.raises(
        InputError, match=r"domain is \{'group': 1\}; expected a sparsecheck.Domain"
    ):
        adapter({"group": 1})
    with pytest.raises(InputError, match=r"backward is Domain\(group='4'\); expected a part of"):
        adapter(Domain(group=16), backward=Domain(group=4))
    with pytest.raises(InputError, match=r"takes \(q, k\); expected one parameter"):
        adapter(lambda q, k: q)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("no"), Status.REFUSED),
        (NotImplementedError("no"), Status.REFUSED),
        (AssertionError("no"), Status.REFUSED),
        (type("CompilationError", (Exception,), {})("no"), Status.REFUSED),
        (RuntimeError("no"), Status.CRASH),
        (SystemExit("no"), Status.CRASH),
        (AssertionError("no: Torch not compiled with CUDA enabled"), Status.NOT_RUN),
    ],
)
def test_an_exception_becomes_a_verdict_with_its_text(error, status):
    def kernel(case):
        raise error

    verdict = verdict_of(adapter(kernel))
    assert verdict.status is status
    assert f"{type(error).__name__}: no" in verdict.detail


def test_an_output_of_the_wrong_size_is_the_kernel_s_fault():
    verdict = verdict_of(adapter(lambda case: attend(case)[0][..., :16]))
    assert verdict.status is Status.WRONG


def test_a_gradient_that_autograd_never_reaches_is_wrong():
    def forgets_k(case):
        t = case.tensors()
        return torch_nsa(t.q, t.k.detach(), t.v, t.block_indices, block_size=16)

    assert [n for n, c in verdict_of(adapter(forgets_k)).comparisons.items() if c.failed] == ["dk"]


def test_the_preset_passes_optional_arguments_only_where_they_are_named():
    with_both, without = (
        preset("right").capabilities.forward,
        preset("refuses").capabilities.forward,
    )
    assert (with_both["counts"], with_both["layout"]) == (("none", "tensor"), ("batched", "packed"))
    assert (without["counts"], without["layout"]) == (("none",), ("batched",))
    with pytest.raises(InputError, match="the domain needs block_counts"):
        verdict_of(preset("refuses"), replace(RECIPE, encoding=Encoding(width=3, counts="int")))


def test_a_kernel_that_rejects_autograd_is_checked_forward_only():
    verdict = verdict_of(preset("through_numpy"))
    assert (verdict.status, list(verdict.comparisons)) == (Status.PASS, ["out"])


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        ("tritn", None, "kernel is 'tritn'.*did you mean triton"),
        ("missing.py:f", "nsa", "path is 'missing.py'; expected an existing .py file"),
        ("no.such.module:f", "nsa", "module is 'no.such.module'"),
        (f"{KERNELS}/plain.py:rihgt", "nsa", "is 'rihgt'.*did you mean right"),
        (f"{KERNELS}/plain.py:right", None, "is a plain function.*--like (.* or )?nsa"),
        (f"{KERNELS}/plain.py:right", "nas", "--like is 'nas'; expected .*did you mean nsa"),
        (f"{KERNELS}/plain.py:names_no_scale", "nsa", "expected the keywords q, k, v.*scale"),
    ],
)
def test_a_kernel_that_cannot_be_found_is_named(name, like, message):
    with pytest.raises(InputError, match=message):
        load_kernel(KernelRef(name, like))


def test_a_file_is_imported_once():
    assert sparsecheck.import_file(KERNELS / "plain.py") is sparsecheck.import_file(
        str(KERNELS / ".." / "kernels" / "plain.py")
    )


@pytest.mark.skipif(not is_installed("triton"), reason="triton is not installed")
def test_a_user_s_triton_kernel_gets_a_labelled_stand_in_for_bfloat16():
    ref = KernelRef(f"{KERNELS / 'interpreted.py'}:doubles_q_in_triton", like="nsa")
    with Sandbox("cpu") as sandbox:
        runner = sandbox.runner(ref)
        half, brain = (
            run_trial(runner, replace(RECIPE, dtype=d)).verdict for d in ("fp16", "bf16")
        )
    assert (half.status, str(half.backend)) == (Status.PASS, "cpu, Triton interpreter")
    assert brain.status is Status.PASS
    assert str(brain.backend) == "cpu, Triton interpreter, float32 fallback"


@pytest.mark.parametrize(
    ("language", "kernel"),
    [
        ("triton", "interpreted.py:copies_q_in_idioms"),
        ("tilelang", "tuned.py:copies_q_in_tilelang"),
    ],
)
def test_what_only_a_compiler_understands_is_not_blamed_on_the_kernel(language, kernel):
    if not is_installed(language):
        pytest.skip(f"{language} is not installed")
    with Sandbox("cpu") as sandbox:
        runner = sandbox.runner(KernelRef(str(KERNELS / kernel), like="nsa"))
        verdict = run_trial(runner, replace(RECIPE, dtype="fp16")).verdict
    assert (verdict.status, verdict.detail) == (Status.PASS, "")


def test_a_domain_flag_does_not_widen_a_narrower_backward():
    forward = Domain(queries="same,one", group=16)
    capabilities = adapter(forward, backward=Domain(queries="same"))(attend).capabilities
    assert capabilities.override({"queries": "one"}, {}).backward is None
    assert capabilities.override({"queries": "same,fewer"}, {}).backward["queries"] == ("same",)
    assert capabilities.override({"group": "32"}, {}).backward["group"] == (32,)


@pytest.mark.parametrize(
    ("message", "status"),
    [("an illegal memory access was encountered", Status.CRASH), ("no layout", Status.REFUSED)],
)
def test_a_device_fault_is_a_crash_even_inside_the_compiler(message, status):
    with pytest.raises(RuntimeError) as raised:
        exec(compile(f"raise RuntimeError({message!r})", "triton/compiler/compiler.py", "exec"))
    assert classify(raised.value, "cuda")[0] is status


def test_a_stray_write_is_a_finding_under_the_float32_stand_in_too():
    @adapter
    def writes_past_the_end(case):
        q = case.tensors().q
        if q.dtype is torch.bfloat16:
            raise NoBfloat16Error
        out = torch.empty(q.shape)
        out.as_strided((out.numel() + 1,), (1,)).zero_()
        return out

    verdict = verdict_of(writes_past_the_end, Recipe(dtype="bfloat16"))
    assert (verdict.status, verdict.detail.partition(":")[0]) == ("wrong", "out-of-bounds write")
