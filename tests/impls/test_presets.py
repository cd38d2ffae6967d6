"""Each operator's preset, from the command line to the script that shows a finding."""

import re

import pytest
import torch

from sparsecheck import Case
from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets import table
from sparsecheck.impls.presets.binding import bound
from sparsecheck.recipes.operator_domains import varies
from support import KERNELS, python
from support.cli import results, run

pytestmark = pytest.mark.usefixtures("shared_worker")
PRESETS = {name: preset.op for name, preset in table.PRESETS.items() if name != "nsa"}
SMALL = {"group": "1..3", "head_dim": "16", "length": "1..80"}
SMALL |= {"sequences": "1..3", "values": "normal,rising,negative", "width": "1..5"}
OTHERWISE = {
    "vertical-slash": ("--domain", "group=1", "--convention", "slashes=literal"),
    "nsa-full": ("--domain", "block_size=8"),
    **dict.fromkeys(("sparse-mla", "mla-decode", "dsa"), ("--domain", "value_dim=16")),
}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(preset, *arguments, function=None):
    name, op = function or preset, PRESETS[preset]
    file = "seer.py" if PRESETS[name] in ("mask1d", "mask2d", "decode", "pooling") else "family.py"
    small = [f"--domain={key}={value}" for key, value in SMALL.items() if varies(op, key)]
    small += ["--domain=kv_heads=1,2"] * (varies(op, "kv_heads") and "mla" not in op)
    flags = "--like", preset, *small, *OTHERWISE.get(op, ()), "--budget", "500", *arguments
    return run("check", f"{KERNELS / file}:{name.replace('-', '_')}", *flags)


def test_pytorch_s_own_function_needs_no_adapter():
    flags = (
        "--like",
        "sdpa",
        "--domain",
        "dtype=fp32",
        "--domain",
        "length=1..40",
        "--budget",
        "500",
    )
    outcome = run("check", "torch.nn.functional:scaled_dot_product_attention", *flags)
    assert outcome.exit_code == 0, outcome.output


def view_of(**settings):
    """Of 4 queries and 6 keys."""
    q, k = torch.ones(1, 4, 1, 16), torch.ones(1, 6, 1, 16)
    case = Case.of("dense", q=q, k=k, v=k, **settings)
    return CaseView(case, "cpu", "float32", Guards(torch.device("cpu"), False), requires_grad=False)


@pytest.mark.parametrize(
    ("settings", "passed"), [({}, "0.0 0"), ({"softcap": 2.0, "chunk": 3}, "2.0 3")]
)
def test_flash_attention_takes_0_for_a_setting_that_is_off(settings, passed):
    def kernel(q, k, v, softmax_scale, causal, softcap, attention_chunk):
        return f"{softcap} {attention_chunk}"

    assert bound(table.PRESETS["flash_attn_func"], kernel)(view_of(**settings)) == passed


@pytest.mark.parametrize(
    "parameters",
    [
        "q, k, v, qv=0, cu_seqlens_q=0, cu_seqlens_k=0, max_seqlen_q=0, max_seqlen_k=0",
        "q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k",
        "query, key, value, cu_seqlens_k, cu_seqlens_q, max_seqlen_q, max_seqlen_k",
        "query, key, value, /, *, max_seqlen_k, max_seqlen_q, cu_seqlens_k, cu_seqlens_q",
        "max_seqlen_k, /, *tensors, cu_seqlens_q, cu_seqlens_k, max_seqlen_q",
    ],
)
def test_an_argument_goes_to_the_parameter_of_its_name(parameters):
    lengths = "[*cu_seqlens_q.tolist(), *cu_seqlens_k.tolist(), max_seqlen_q, max_seqlen_k]"
    kernel = eval(f"lambda {parameters}, softmax_scale=1, causal=False: str({lengths})")
    assert bound(table.PRESETS["flash_attn_varlen_func"], kernel)(view_of()) == "[0, 4, 0, 6, 4, 6]"


def test_a_kernel_with_flash_attention_4_s_parameters_passes(tmp_path):
    (tmp_path / "four.py").write_text(
        f"""import runpy
right = runpy.run_path({str(KERNELS / "family.py")!r})["flash_attn_varlen_func"]

def varlen(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
           max_seqlen_k=None, softmax_scale=None, causal=False):
    assert qv is None
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return right(q, k, v, *lengths, softmax_scale, causal)[0], None
"""
    )
    flags = "--like", "flash_attn_varlen_func", "--profile", "smoke", "--domain", "head_dim=16"
    outcome = run("check", f"{tmp_path}/four.py:varlen", *flags)
    assert outcome.exit_code == 0, outcome.output


@pytest.mark.parametrize("flags", [(), ("--like", "sparse-mla")])
def test_flashmla_s_sparse_prefill_is_sent_to_its_own_preset(tmp_path, flags):
    (tmp_path / "fork.py").write_text(
        "def prefill(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):\n"
        "    raise RuntimeError('q must have 3 dimensions')\n"
    )
    outcome = run("check", f"{tmp_path}/fork.py:prefill", *flags)
    assert outcome.exit_code == 2
    assert re.search(r"--like\s+flashmla.sparse_prefill", outcome.output), outcome.output
    assert "sparse-mla" not in outcome.output


def test_seer_s_left_padded_decoder_is_sent_to_its_own_preset(tmp_path):
    (tmp_path / "fork.py").write_text(
        "def decode(q, k_cache, v_cache, cache_seqlens, block_mask, block_size, "
        "first_block_unmasked=False):\n    pass\n"
    )
    outcome = run("check", f"{tmp_path}/fork.py:decode", "--like", "decode")
    assert outcome.exit_code == 2
    assert re.search(r"--like\s+seer.decode_mask_leftpad", outcome.output), outcome.output


def test_a_pooled_map_may_keep_a_batch_axis_of_one():
    kernel = f"{KERNELS / 'seer.py'}:pooling_in_batches_of_one"
    flags = "--like", "pooling", "--profile", "smoke", "--domain", "head_dim=16"
    outcome = run("check", kernel, *flags)
    assert outcome.exit_code == 0, outcome.output


@pytest.mark.parametrize("preset", PRESETS)
def test_a_right_kernel_passes(tmp_path, preset):
    outcome = check(preset)
    assert outcome.exit_code == 0, outcome.output
    lines = results(tmp_path / "sparsecheck-out")
    assert {(line["op"], line["verdict"]) for line in lines} == {(PRESETS[preset], "pass")}


def test_near_ties_that_went_unjudged_are_reported_and_are_no_pass(tmp_path):
    tying = "values=zero-q", "top_k=4", "length=60..80", "block_size=8", "group=1", "head_dim=16"
    flags = "--like", "nsa-full", "--budget", "0", *(f"--domain={key}" for key in tying)
    outcome = run("check", f"{KERNELS / 'family.py'}:nsa_full_without_indices", *flags)
    folder = tmp_path / "sparsecheck-out"
    cases = sum(bool(line["tensors"]["out"]["undecided"]) for line in results(folder))
    assert (outcome.exit_code, cases > 1) == (3, True)
    reports = [(folder / name).read_text() for name in ("report.html", "report.md")]
    for text in (outcome.output, *reports):
        assert f"{cases} cases had near-ties that were only checked to be finite" in text
        assert "dv not judged" in text


@pytest.mark.parametrize("preset", PRESETS)
def test_a_wrong_kernel_gets_a_cause_a_case_and_a_script(tmp_path, preset):
    outcome = check(preset, "--domain", "knob.wrong=true", "--budget", "500")
    assert outcome.exit_code == 1
    if preset != "nsa-full":  # it returns no stage, so none can be blamed
        assert re.search(
            r"(suggests|matches).*(scale|largest logit|0.5 times|size)", outcome.output
        ), outcome.output
    assert run("replay", re.search(r"sparsecheck replay (\S+)", outcome.output)[1]).exit_code == 1

    script = tmp_path / re.search(r"script +(\S+)", outcome.output)[1]
    failing = python(script)
    assert (failing.returncode, failing.stderr) == (1, "")
    if preset == "dsa":  # its script replays the case
        return
    script.write_text(script.read_text().replace("'wrong': True", "'wrong': False"))
    assert "0 of 1 launches are wrong" in python(script).stdout


@pytest.mark.parametrize(
    ("preset", "function", "arguments", "words"),
    [
        ("mask2d", "pooling", (), "expected (q, k, v, cu_seqlens_k, cu_seqlens_q, max_seqlen"),
        ("decode", "mask1d", (), "expected (q, k_cache, v_cache), then the keywords"),
        ("decode", "decode", ("--domain", "cache=paged"), "the domain needs block_table"),
        ("decode", "decode", ("--domain", "cache=left"), "the domain needs left_padded"),
        ("pooling", "pooling", ("--domain", "causal=false"), "as always in pooling"),
        ("mask1d", "mask1d", ("--domain", "splits=2"), "which has no cache"),
        ("mask1d", "mask1d", ("--domain", "window=8"), "has window; expected none"),
        ("mask1d", "mask1d", ("--domain", "top_k=8"), "which has no top_k to choose"),
        (
            "mask1d",
            "mask1d",
            ("--domain", "dtype=fp8"),
            "expected some of float16,bfloat16,float32",
        ),
        (
            "sparse-mla",
            "sparse-mla",
            ("--domain", "head_dim=64"),
            "which has no head_dim to choose",
        ),
        ("flash_attn_func", "flash_attn_varlen_func", (), "expected (q, k, v), then the keywords"),
        (
            "flash_attn_varlen_func",
            "flash_attn_varlen_func",
            ("--domain", "window=8"),
            "needs window_size",
        ),
        ("sdpa", "sdpa", ("--domain", "sinks=normal"), "has sinks; expected none"),
        ("mla-decode", "mla-decode", ("--domain", "cache=paged"), "the domain needs block_table"),
        ("nsa-full", "nsa-full", ("--domain", "queries=more"), "expected some of same,fewer,one"),
        ("topk", "indexer", (), "expected (scores, starts, ends, top_k), by position"),
    ],
)
def test_a_function_or_domain_that_does_not_fit_is_named(preset, function, arguments, words):
    outcome = check(preset, *arguments, function=function)
    assert outcome.exit_code == 2
    assert words in " ".join(outcome.output.split())


def test_one_run_holds_every_operator_apart(tmp_path):
    outcome = run("check", "oracle", "--op", "all", "--profile", "smoke")
    assert outcome.exit_code == 0, outcome.output
    page = (tmp_path / "sparsecheck-out" / "report.html").read_text()
    for op in set(PRESETS.values()):
        assert f"oracle {op}" in outcome.output
        assert f"oracle {op}" in page
