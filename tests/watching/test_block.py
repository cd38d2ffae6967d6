"""`watch` judges a model's real calls, and the model cannot tell."""

import functools
import gc
import json
import pickle
import random
import threading
import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import sparsecheck
from sparsecheck.files.case_file import read_case
from sparsecheck.watching import aside, call, capture, watcher
from support import KERNELS
from support.cli import results

pytestmark = pytest.mark.filterwarnings("error:sparsecheck")
live = sparsecheck.import_file(KERNELS / "live.py")
SDPA, OUT = "torch.nn.functional:scaled_dot_product_attention", Path("sparsecheck-out")
ALL = {"out", "dq", "dk", "dv"}


def watch(name=None, **settings):
    return sparsecheck.watch(f"{live.__file__}:{name}" if name else SDPA, like="sdpa", **settings)


def inputs(device="cpu", dtype=torch.float32, shape=(2, 2, 12, 16)):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]


def judged():
    return [set(line["tensors"]) for line in results(OUT)]


def places():
    return [(line["origin"]["module"], line["origin"]["step"]) for line in results(OUT)]


def step(model, x):
    """All that a step leaves behind."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1), model.zero_grad()
    loss = model(x)
    loss.backward()
    draws = torch.rand(1), torch.rand(1, device=x.device), random.random(), np.random.rand()
    tensors = loss, *(p.grad for p in model.parameters())
    return [*(tensor.tolist() for tensor in tensors), *map(float, draws)]


def selectively(layer, x):
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)


def under_autocast(layer, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return layer(x)


CALLS = {
    "plainly": lambda layer, x: layer(x),
    "checkpointed": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selectively": selectively,
    "autocast": under_autocast,
}


@pytest.mark.parametrize("how", CALLS)
def test_each_layer_is_judged_with_its_gradients_and_nothing_changes(how, device):
    model = live.Model(call=CALLS[how]).to(device)
    x = torch.randn(2, 24, 32, device=device, requires_grad=True)
    unwatched = step(model, x)
    with watch():
        assert step(model, x) == unwatched
    whole = [place for place, names in zip(places(), judged(), strict=True) if names == ALL]
    assert sorted(whole) == [(f"layers.{n}", 0) for n in range(3)]
    assert len(judged()) == (6 if how == "reentrant" else 3)


def test_a_wrong_call_is_named_and_saved(device):
    model = live.Model(live.ignores_scale).to(device)
    model.layers[1].scale = None
    with pytest.raises(AssertionError) as raised, watch("ignores_scale", every=1) as seen:  # noqa: PT012
        for number in range(4):
            model.layers[1].scale = 0.7 if number >= 2 else None
            model(torch.randn(2, 24, 32, device=device)).backward()
    assert str(raised.value).splitlines()[0].endswith("wrong in layers.1")
    assert "layers.1 at step 2, and in 1 more" in str(raised.value)
    (wrong,) = seen.wrong
    saved = read_case(wrong.case_file)
    assert (saved.origin.module, saved.origin.step, saved.finding) == ("layers.1", 2, "wrong out")
    page = (OUT / "report.html").read_text().partition('id="layers"')[2].partition("</section")[0]
    assert ["over" in row for row in page.split("<tr>")[2:]] == [False, True, False]


def test_a_gradient_that_is_never_given_is_wrong():
    with pytest.raises(AssertionError, match="wrong dk"), watch("detaches_keys"):
        live.detaches_keys(*inputs()).square().sum().backward()


def test_a_block_in_which_nothing_is_judged_fails():
    with pytest.raises(AssertionError, match="never called"), watch():
        pass
    with pytest.raises(AssertionError, match=r"(?s)no call was judged.*1 × dropout"), watch():
        imported_early(*inputs(), None, 0.1)


def test_the_block_s_own_error_comes_through():
    with pytest.raises(RuntimeError, match="size"), watch():
        imported_early(*inputs()[:2], torch.ones(3, 5, 7, 9))
    assert "was ended by an error" in (OUT / "report.md").read_text()
    assert functional.scaled_dot_product_attention is torch._C._nn.scaled_dot_product_attention


def test_a_function_is_seen_however_it_was_stored_before():
    class Holder:
        shared = imported_early
        static = staticmethod(imported_early)

    def by_default(*tensors, function=imported_early):
        return function(*tensors)

    def by_position(q, k, v, function=imported_early):
        return function(q, k, v)

    holder, enclosed, local = Holder(), imported_early, imported_early
    holder.own, table = imported_early, {"sdpa": imported_early}
    partial = functools.partial(imported_early, is_causal=True)

    def stored():
        own = holder.own, holder.shared, holder.static, table["sdpa"], partial.func, enclosed
        return imported_early, by_default, by_position, *own

    with watch(every=1) as seen:
        for function in (*stored(), local):
            function(*inputs())
        assert pickle.loads(pickle.dumps(holder.own)) is imported_early
    assert seen.judged == 10
    assert {*stored()[3:], local} == {torch._C._nn.scaled_dot_product_attention}


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "eager"])
@pytest.mark.parametrize("roles", [(0, 0, 0), (0, 1, 1)])
def test_one_tensor_may_be_several_inputs(name, roles, device):
    tensors = inputs(device)

    def gradients():
        out = getattr(live, name)(*(tensors[role] for role in roles), is_causal=True)
        loss = (out * tensors[0] * tensors[1]).sum()
        return [grad.tolist() for grad in torch.autograd.grad(loss, tensors[:2])]

    unwatched = gradients()
    with watch(name):
        assert gradients() == unwatched
    assert judged() == [ALL]


def test_later_edits_and_hooks_do_not_reach_the_verdict():
    q, k, v = inputs()
    with watch("eager", every=1):
        out = live.eager(q, k, v)
        out.register_hook(lambda grad: 3 * grad)
        out.mul_(5).sum().backward()
        out = live.eager(q, k, v)
        with torch.no_grad():
            q.zero_(), out.zero_()
    assert judged() == [ALL, {"out"}]


def test_only_the_first_backward_through_a_call_is_judged():
    q, k, v = inputs()
    with watch("eager") as seen:
        out = live.eager(q, k, v).square().sum()
        first = torch.autograd.grad(out, (q, k, v), create_graph=True)
        (out + sum(grad.square().sum() for grad in first)).backward()
    assert (seen.judged, judged()) == (1, [ALL])


def test_gradients_that_are_not_wanted_are_not_missed():
    q, k, v = inputs()
    with watch("eager", every=1):
        live.eager(q, k.detach(), v).sum().backward()
    with pytest.warns(UserWarning, match="the gradient of k"), watch("eager"):
        torch.autograd.grad(live.eager(q, k, v).sum(), (q, v))
    assert judged() == 2 * [ALL - {"dk"}]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients_is_judged(mode, device):
    with watch(), mode():
        live.Model().to(device)(torch.randn(1, 9, 32, device=device))
    assert judged() == 3 * [{"out"}]


def test_autocast_rounds_mixed_inputs(device):
    q, k, v = inputs(device)
    with watch(), torch.autocast(device, torch.bfloat16):
        imported_early(3 * q, 3 * k, v.bfloat16()).float().square().sum().backward()
    assert (judged(), results(OUT)[0]["recipe"]["dtype"]) == ([ALL], "bfloat16")


@pytest.mark.parametrize("name", ["eager", "detaches_keys"])
def test_under_autocast_q_may_be_scaled_before_it_is_rounded(name):
    q, k, v = inputs()
    expecting = nullcontext() if name == "eager" else pytest.raises(AssertionError, match="dk: ")
    with expecting, watch(name), torch.autocast("cpu", torch.bfloat16):
        getattr(live, name)(3 * q, 3 * k, v, scale=0.3).float().square().sum().backward()
    assert judged() == [ALL]


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_float32_bias_is_rounded_only_under_autocast(is_autocast):
    with watch(), torch.autocast("cpu", torch.bfloat16, is_autocast):
        imported_early(*inputs(dtype=torch.bfloat16), 100 + torch.randn(12, 12))
    assert results(OUT)[0]["tensors"]["out"]["share"] < 0.5


@pytest.mark.parametrize(("scale", "why"), [(1e6, "dO is not finite"), (3e4, "overflows")])
def test_a_scaled_loss_that_overflows_is_no_finding(scale, why):
    with pytest.warns(UserWarning, match=why), watch("eager"):
        (scale * live.eager(*inputs(dtype=torch.float16)).float().sum()).backward()
    assert judged() == [{"out"}]


def padded(queries):
    """Causal, with the second sequence padded on the left."""
    mask = torch.ones(2, 1, queries, 12, dtype=torch.bool).tril(12 - queries)
    mask[1, ..., :3] = False
    return mask


MASKS = {
    "keys": (12, lambda: padded(1), "key_mask"),
    "square": (12, lambda: padded(12), "tree"),
    "after a cache": (4, lambda: padded(4), "key_mask tree"),
    "a window": (4, lambda: padded(4).triu(5), "bias"),
    "two axes": (12, lambda: padded(12)[0, 0], "tree"),
    "by head": (12, lambda: torch.rand(2, 2, 12, 12) < 0.8, "bias"),
    "infinite": (12, lambda: padded(12).float().log(), "tree"),
    "finite": (12, lambda: ~padded(12) * torch.finfo().min, "bias"),
    "learnt": (12, lambda: torch.randn(2, 2, 12, 12), "bias"),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_are_read_in_any_shape(kind, device):
    queries, make, features = MASKS[kind]
    (q, k, v), mask = inputs(device), make().to(device).requires_grad_(kind == "learnt")
    is_real = torch.arange(12, device=device)[-queries:, None] >= 3  # padding has no loss
    with watch():
        (imported_early(q[:, :, -queries:], k, v, mask).square() * is_real).sum().backward()
    (line,) = results(OUT)
    assert set(line["tensors"]) == ALL | ({"dbias"} if kind == "learnt" else set())
    assert {name for name, x in line["recipe"]["options"] if x != "none"} == set(features.split())


def test_calls_that_cannot_be_judged_are_named_and_unchanged():
    q, k, v = inputs()
    compiled = torch.compile(lambda *x: imported_early(*x), backend="eager", fullgraph=True)
    calls = {
        "dropout": lambda: imported_early(q, k, v, dropout_p=0.5),
        "compiled region": lambda: compiled(q, k, v),
        "vmap": lambda: torch.vmap(imported_early)(q, k, v),
        "CausalBias": lambda: imported_early(q[:, :, :5], k, v, causal_lower_right(5, 12)),
        "float64": lambda: imported_early(q.double(), k.double(), v.double()),
        "q is not finite": lambda: imported_early(q.log(), k, v).nan_to_num(),
    }

    def answers():
        torch.manual_seed(1)
        return [call().tolist() for call in calls.values()]

    with pytest.warns(UserWarning, match="not judged") as said, watch(every=1) as seen:  # noqa: PT031
        watched = answers()
        imported_early(q, k, v)
    assert (watched, seen.calls, seen.judged) == (answers(), 7, 1)
    for reason in calls:
        assert reason in str(said[-1].message)
        assert reason in (OUT / "report.html").read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graph_capture_goes_through():
    q, k, v = (x.detach() for x in inputs("cuda", torch.float16))
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="graph capture"), watch(every=1):  # noqa: PT031
        expected = imported_early(q, k, v)
        with torch.cuda.graph(graph):
            out = imported_early(q, k, v)
        graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("is_lost", [False, True])
def test_calls_that_are_put_aside_get_the_same_verdicts(is_lost, monkeypatch):
    def verdicts():
        torch.manual_seed(0)
        with pytest.raises(AssertionError, match=r"wrong in layers\.1\n"), watch("ignores_scale"):
            live.Model(live.ignores_scale)(torch.randn(2, 24, 32)).backward()
        return [(line["origin"], line["verdict"], {*line["tensors"]}) for line in results(OUT)[-3:]]

    here, asked, ask = verdicts(), [], aside.WorkerProcess.ask

    def counted(worker, *question):
        if is_lost:
            worker.ask_to_stop()
        asked.append(ask(worker, *question))
        return asked[-1]

    monkeypatch.setattr(watcher, "ASIDE", ("cpu",))
    monkeypatch.setattr(aside.WorkerProcess, "ask", counted)
    assert verdicts() == here
    assert len(asked) == (0 if is_lost else 3)


def test_gradients_are_undefined_where_out_is():
    """A finite mask gives a row without keys the mean of all values, and them its gradient."""
    q, k, v = inputs()
    mask = torch.ones(12, 12, dtype=torch.bool).tril(-1)
    with pytest.raises(AssertionError, match="wrong out"), watch("masks_finitely"):
        live.masks_finitely(q, k, v, mask).sum().backward()
    undefined = watch("masks_finitely", conventions={"empty_out": "any"})
    with pytest.warns(UserWarning, match="a row that sees no key has an out and a dO"), undefined:
        live.masks_finitely(q, k, v, mask).sum().backward()
    assert judged()[-1] == {"out"}
    with watch("masks_finitely", conventions={"empty_out": "any"}):
        live.masks_finitely(q, k, v, mask)[:, :, 1:].sum().backward()
    assert judged()[-1] == ALL


def test_a_fault_of_ours_does_not_stop_the_model(monkeypatch):
    monkeypatch.setattr(call, "verdict_on", lambda *_, **__: 1 / 0)
    q, k, v = inputs()
    with pytest.raises(AssertionError, match="own code failed: ZeroDivision"), watch():
        imported_early(q, k, v).sum().backward()
    assert q.grad is not None


def test_a_wrong_call_counts_even_if_it_cannot_be_written(monkeypatch):
    monkeypatch.setattr("sparsecheck.watching.log.recipe_describing", lambda case: 1 / 0)
    with pytest.raises(AssertionError, match="wrong out"), watch("ignores_scale"):
        live.ignores_scale(*inputs(), scale=0.7)


def test_nothing_is_kept_of_a_call_that_is_over(monkeypatch):
    copies, copy_of = [], capture.Capture._copy

    def noted(self, value, **options):
        made = copy_of(self, value, **options)
        copies.extend([weakref.ref(made)] if isinstance(made, torch.Tensor) else [])
        return made

    monkeypatch.setattr(capture.Capture, "_copy", noted)
    gc.disable()
    try:
        with watch(every=1):
            imported_early(*inputs())  # its graph is dropped
            tensors = [2 * x for x in inputs()]
            loss = imported_early(*tensors).sum()
            loss.backward()
            copies += map(weakref.ref, tensors)
            del tensors
            assert len(copies) == 15
            assert not any(each() is not None for each in copies)
    finally:
        gc.enable()


def test_blocks_may_nest():
    with watch(out="outer") as outer, watch(out="inner") as inner:
        imported_early(*inputs()).square().sum().backward()
    assert [len(results(Path(out))[0]["tensors"]) for out in ("outer", "inner")] == [4, 4]
    assert (outer.calls, inner.calls) == (1, 1)
    assert imported_early is torch._C._nn.scaled_dot_product_attention


def test_threads_are_watched_too():
    models = [live.Model(), live.Model()]
    threads = [threading.Thread(target=step, args=(m, torch.randn(1, 9, 32))) for m in models]
    with watch():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert judged() == 6 * [ALL]
    assert len(set(places())) == 6


def test_every_takes_whole_steps_and_a_new_shape_comes_first():
    model = live.Model()
    with watch(every=3), torch.no_grad():
        for length in (8, 8, 8, 8, 9, 9, 8):
            model(torch.randn(1, length, 32))
    steps = [number for _, number in places()]
    assert steps == [0, 0, 0, 3, 3, 3, 4, 4, 6, 6, 6]  # layers 0 and 2 have one shape


def test_under_a_cap_a_large_call_is_judged_in_parts(monkeypatch):
    monkeypatch.setattr(capture, "_PART_PAIRS", 2 * 12 * 12)
    q, k, v = inputs(shape=(3, 4, 12, 16))
    mask = torch.rand(3, 1, 12, 12) < 0.9
    with watch(overhead=1e9):
        for _ in range(6):
            imported_early(q, k[:, :2], v[:, :2], mask, enable_gqa=True).square().sum().backward()
    parts = {f"sequence {n}, heads {h} to {h + 1}" for n in range(3) for h in (0, 2)}
    assert {line["origin"]["part"] for line in results(OUT)} == parts
    assert judged() == 6 * [ALL]
    assert "6 of them in part" in (OUT / "report.md").read_text()


def test_a_part_does_not_hide_that_a_bias_is_broadcast(monkeypatch):
    monkeypatch.setattr(capture, "_PART_PAIRS", 1)
    bias = torch.randn(1, 2, 12, 12, requires_grad=True)
    with pytest.warns(UserWarning, match="a bias that is broadcast"), watch():
        imported_early(*inputs(), bias).square().sum().backward()
    assert judged() == [ALL]


def test_an_unknown_argument_is_not_ignored_unless_it_is_a_knob(tmp_path):
    (tmp_path / "tuned.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention\n"
        "def attend(query, key, value, is_causal, scale, stages=2):\n"
        "    return scaled_dot_product_attention(query, key, value) * stages / 2"
    )
    module, name = sparsecheck.import_file("tuned.py"), "tuned.py:attend"
    with pytest.raises(AssertionError, match="stages is"), sparsecheck.watch(name, like="sdpa"):
        module.attend(*inputs(), False, None, 3)
    knobbed = sparsecheck.watch(name, like="sdpa", knobs=["stages"])
    with pytest.raises(AssertionError, match="wrong out"), knobbed as seen:
        module.attend(*inputs(), False, None, 3)
    assert json.loads(seen.wrong[0].case_file.read_text())["recipe"]["knobs"] == [["stages", 3]]


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        ("sdpa", {}, "expected module:name"),
        ("torch.nn.functional:scaled_dot_product", {}, "did you mean scaled_dot_product_att"),
        ("no_such_module:f", {}, "an importable module"),
        ("torch.nn:Linear", {}, "a function that returns"),
        ("json:dumps", {}, "the function's parameters are"),
        (SDPA, {"like": "spda"}, "did you mean sdpa"),
        (SDPA, {"like": "torch.flex_attention"}, "cannot be read back"),
        (SDPA, {"every": 0}, "every is 0"),
        (SDPA, {"overhead": "5%"}, "a share of the run's time"),
        (SDPA, {"conventions": {"lse_base": 3}}, "lse_base"),
    ],
)
def test_bad_input_is_named_before_the_block(function, settings, message):
    with pytest.raises(sparsecheck.InputError, match=message):
        sparsecheck.watch(function, **{"like": "sdpa"} | settings).__enter__()
    assert not OUT.exists()
