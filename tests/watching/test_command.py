"""From `sparsecheck watch` to the report, the replay and the bisect."""

import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import sparsecheck
from sparsecheck.bench.live_model import one_step
from sparsecheck.bisect.subjects import replay_of
from sparsecheck.files.case_file import read_case
from sparsecheck.run.session import Settings
from support import KERNELS, ROOT
from support.cli import results, run

live = sparsecheck.import_file(KERNELS / "live.py")
SDPA, OUT = "torch.nn.functional:scaled_dot_product_attention", Path("sparsecheck-out")
SAMPLES = ROOT / "tests" / "samples"


def watch(function, *command):
    return run("watch", function, "--like", "sdpa", "--every", 1, "--", sys.executable, *command)


def saved_call(name, *tensors, **keywords):
    watching = sparsecheck.watch(f"{live.__file__}:{name}", like="sdpa")
    with pytest.raises(AssertionError), watching as seen:
        getattr(live, name)(*tensors, **keywords).square().sum().backward()
    return seen.wrong[0].case_file


def inputs():
    return [torch.randn(3, 4, 40, 16, requires_grad=True) for _ in "qkv"]


def test_a_command_s_calls_are_judged(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("open('ran', 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    outcome = watch(SDPA, live.__file__, "scaled_dot_product_attention")
    assert outcome.exit_code == 0, outcome.output
    assert "9 of 9 calls were judged" in outcome.output
    assert {len(line["tensors"]) for line in results(OUT)} == {4}
    assert Path("ran").exists()


def test_a_function_may_be_named_by_its_file(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(KERNELS), prepend=os.pathsep)
    outcome = watch(
        f"{live.__file__}:detaches_keys", "-c", "import live; live.train('detaches_keys')"
    )
    assert outcome.exit_code == 1, outcome.output
    assert "wrong dk in layers.2 at step 0" in outcome.output


def test_each_rank_writes_its_own_results_and_report_merges_them(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = watch("live:ignores_scale", *launcher, *meeting, live.__file__, "ignores_scale")
    assert outcome.exit_code == 1, outcome.output
    assert "wrong out in module.layers.1 at step 0 on rank" in outcome.output
    for rank in (0, 1):
        assert [line["origin"]["rank"] for line in results(OUT / f"rank-{rank}")] == 9 * [rank]

    for sources in ([OUT], OUT.glob("rank-*")):
        merged = run("report", *sources, "--out", "merged")
        assert "18 of 18 calls were judged on 2 ranks" in merged.output
        assert len(results(Path("merged"))) == 18
    assert len(list(Path("merged").glob("cases/*.json"))) == 2


def test_a_rank_that_is_missing_or_was_killed_leaves_no_verdict(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    def train_on(rank):
        monkeypatch.setenv("RANK", str(rank))
        with sparsecheck.watch(SDPA, like="sdpa"):
            live.Model()(torch.randn(1, 8, 32)).backward()
        return run("report", *OUT.glob("rank-*"), "--out", "merged")

    first = train_on(0)
    assert (first.exit_code, "no results from 1 of 2 ranks: 1" in first.output) == (3, True)
    assert train_on(1).exit_code == 0
    runs = OUT / "rank-1" / "runs.jsonl"
    runs.write_text("".join(runs.read_text().splitlines(keepends=True)[:2]))
    assert "was killed" in run("report", OUT).output


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((SDPA, "-c", "pass"), 3, "No call of torch"),
        ((SDPA, "-c", "raise SystemExit(7)"), 3, "with status 7"),
        ((f"{live.__file__}:eager", live.__file__), 2, "in the script itself"),
        (("missing.py:eager", "-c", "pass"), 2, "an existing .py file"),
    ],
)
def test_a_command_in_which_nothing_is_judged_does_not_pass(arguments, status, message):
    outcome = watch(*arguments)
    assert (outcome.exit_code, message in outcome.output) == (status, True), outcome.output


@pytest.mark.usefixtures("shared_worker")
def test_replay_leaves_the_model_s_values_behind_where_it_can():
    file = saved_call("ignores_scale", *inputs(), is_causal=True, scale=0.7)
    outcome = run("replay", file, "--out", "small", "--budget", 20)
    assert outcome.exit_code == 1
    assert re.search(r"(?s)from .* at step 0.*shrunk: wrong out.*matches:.*scale", outcome.output)
    small = read_case(next(Path("small").glob("cases/*.json"))).recipe
    assert small.tensors is None
    assert sum(small.k_lens) * small.kv_heads <= 4


@pytest.mark.usefixtures("shared_worker")
def test_replay_cuts_down_a_call_that_needs_its_own_values():
    q, k, v = inputs()
    v.data[2, 1, 17, 5] = 2e4
    outcome = run("replay", saved_call("fails_on_large_values", q, k, v), "--out", "small")
    assert outcome.exit_code == 1
    file = next(Path("small").glob("cases/*.json"))
    small = read_case(file).recipe
    assert small.tensors
    assert (small.k_lens, small.kv_heads, small.grad_values) == ((1,), 1, None)
    assert run("replay", file).exit_code == 1


@pytest.mark.usefixtures("shared_worker")
def test_a_saved_call_keeps_its_mask_and_can_be_bisected():
    mask = torch.rand(3, 1, 40, 40) < 0.7
    file = saved_call("ignores_scale", *inputs(), mask, scale=0.7)
    assert run("replay", file, SDPA, "--device", "cpu").exit_code == 0
    assert replay_of(read_case(file), Settings(), 1, compile_only=False).observe(None).symptom == (
        "wrong out"
    )


def test_the_samples_of_what_watch_writes_open():
    saved = read_case(SAMPLES / "case-v3.json")
    assert str(saved.origin) == "layers.1 at step 0 on rank 0"
    outcome = run("report", shutil.copytree(SAMPLES / "watched-v1", "watched"))
    assert "wrong out in layers.1 at step 0 on rank 0" in outcome.output
    assert "3 of 3 calls were judged" in outcome.output


def test_the_benchmark_sees_equal_bits_and_names_the_faulty_layer():
    x, figures = torch.randn(1, 16, 32), {}
    model = live.Model(
        lambda *args, **kwargs: functional.scaled_dot_product_attention(*args, **kwargs)
    )

    def loss_and_gradients():
        loss = model(x)
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    def drifting():
        return [*loss_and_gradients(), torch.rand(1)]

    for step in (loss_and_gradients, drifting):
        figures[step] = one_step(SimpleNamespace(model=model, loss_and_gradients=step))
    assert [figure.ours for figure in figures[loss_and_gradients][1:]] == ["7 of 7", "layers.1"]
    assert [figure.is_wrong for figure in figures[drifting]] == [False, True, False]
