"""Reading a call is the inverse of making it, for every preset that can be watched."""

import functools
import inspect
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import sparsecheck
from sparsecheck.files.case_file import Origin
from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.adapter.view import CaseView
from sparsecheck.impls.presets.binding import adapt
from sparsecheck.impls.presets.table import PRESETS
from sparsecheck.oracle import evaluate
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.watching import capture
from sparsecheck.watching.dialects import SPELLINGS, dialect_of
from sparsecheck.watching.reading import Reader
from support import KERNELS
from support.cli import results

SMALL = {"group": "1,2", "head_dim": "16", "length": "20..70", "sequences": "2,3"}
SMALL |= {"values": "normal", "width": "1..3", "empty_sequences": "false", "static": "dtype"}
LATENT = {"value_dim": "16"}
OTHERWISE = {"vertical-slash": {"group": "1"}, "nsa-full": {"block_size": "8"}}
OTHERWISE |= {"sparse-mla": LATENT, "mla-decode": LATENT, "dsa": LATENT | {"index_heads": "2"}}


class CalledError(Exception):
    pass


def cases(capabilities, count, changes={}):  # noqa: B006
    op = capabilities.forward.op
    small = {key: value for key, value in SMALL.items() if key == "static" or varies(op, key)}
    narrowed, effort = capabilities.override(small | changes, {}), EFFORT["cpu"]
    dtype = {"dtype": narrowed.forward["dtype"][0]}
    return [
        build_case(recipe) for recipe in draw_recipes(narrowed, dtype, effort, count + 1, 0)[1:]
    ]


def recorder(*names):
    """A function with those parameters, which gives its call back by raising."""

    def function(*args, **kwargs):
        raise CalledError(args, kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, default=None) for name in dict.fromkeys(names)]
    )
    return function


@pytest.mark.parametrize("like", [*PRESETS, *SPELLINGS])
def test_a_call_is_read_back_as_the_case_that_made_it(like):
    dialect = dialect_of(like)
    preset, changes = dialect.preset, OTHERWISE.get(like, {})
    optional = (keyword.names[0] for keyword in preset.optional)
    function = recorder(*preset.by_position, *preset.by_name, *optional)
    adapter = dialect.package.adapt(function) if dialect.package else adapt(preset, function)
    if like == "sdpa":
        changes = {"tree": "true", "key_mask": "shared", "causal": "false", "queries": "fewer"}
    elif like.startswith("vsa"):
        changes = {"sequences": "1", "length": "512", "variable_blocks": "true"}
    elif like == "mask1d-simulate":
        changes = {"group": "1"}
    reader = Reader(dialect, function)
    for case in cases(adapter.capabilities, 6, changes):
        case = case.forward_only()
        view = CaseView(case, "cpu", case.problem.dtype, Guards(torch.device("cpu"), False), False)
        with pytest.raises(CalledError) as called:
            adapter.function(view)
        named = reader.named(*called.value.args)
        assert not reader.obstacle(named)
        taken = capture.Capture(reader, named, case.conventions, Origin("", 0), None)
        read = taken._case or taken._reading.case_of(dict(taken._given))
        truths = (evaluate(each).values for each in (case, read))
        torch.testing.assert_close(*truths, rtol=1e-9, atol=1e-9, equal_nan=True)


@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize("like", [name for name in PRESETS if name != "nsa"])
def test_every_preset_passes_a_right_function_and_fails_a_wrong_one(like, is_wrong, monkeypatch):
    monkeypatch.setattr(capture, "_PART_PAIRS", 100)
    is_seer = PRESETS[like].op in ("mask1d", "mask2d", "decode", "pooling")
    module = sparsecheck.import_file(KERNELS / ("seer.py" if is_seer else "family.py"))
    name, conventions = like.replace("-", "_"), {"slashes": "literal"}
    if is_wrong:
        monkeypatch.setattr(module, name, functools.partial(getattr(module, name), wrong=True))
    capabilities = adapt(PRESETS[like], getattr(module, name)).capabilities
    made = cases(capabilities.override({}, conventions), 3, OTHERWISE.get(like, {}))
    watching = sparsecheck.watch(
        f"{module.__file__}:{name}", like=like, overhead=1e9, conventions=conventions
    )
    with pytest.raises(AssertionError, match="wrong in") if is_wrong else nullcontext(), watching:
        given = [
            set(adapt(PRESETS[like], getattr(module, name)).run(c, "cpu").tensors) for c in made
        ]
    judged = [set(line["tensors"]) for line in results(Path("sparsecheck-out"))]
    assert judged == [names - {"top_scores"} for names in given]


FLASH = """
import sparsecheck
right = sparsecheck.import_file({family!r})

def with_lse(q, k, v, softmax_scale=None, causal=False):
    k, v = (x.transpose(1, 2) for x in (k, v))
    logits = q.transpose(1, 2) @ k.mT / 4
    lse = logits.logsumexp(-1)
    lse = lse if softmax_scale else lse.detach() + 0 * lse
    return (logits.softmax(-1) @ v).transpose(1, 2), lse

def appends(q, k_cache, v_cache, k, v, cache_seqlens, softmax_scale, causal=False):
    k_cache[:, cache_seqlens], v_cache[:, cache_seqlens] = k[:, 0], v[:, 0]
    lengths = len(q) * [cache_seqlens + 1]
    out = right.flash_attn_with_kvcache(q, k_cache, v_cache, lengths, 0.25, causal)
    v_cache[:, cache_seqlens] *= 1 if softmax_scale else 2
    return out
"""


@pytest.fixture
def flash(tmp_path):
    """Each function is right if it is given a scale."""
    (tmp_path / "flash.py").write_text(FLASH.format(family=str(KERNELS / "family.py")))
    return sparsecheck.import_file("flash.py")


@pytest.mark.parametrize("scale", [0.25, None])
def test_a_gradient_that_flows_into_the_lse_is_judged(flash, scale):
    q, k, v = (torch.randn(2, 9, 2, 16, requires_grad=True) for _ in "qkv")
    expecting = nullcontext() if scale else pytest.raises(AssertionError, match="wrong dq")
    with expecting, sparsecheck.watch("flash.py:with_lse", like="flash_attn_func") as seen:
        sum(result.square().sum() for result in flash.with_lse(q, k, v, scale)).backward()
    assert not seen.not_judged


@pytest.mark.parametrize("scale", [0.25, None])
def test_what_a_call_appends_to_its_cache_is_judged(flash, scale):
    q, k, v, k_cache, v_cache = (torch.randn(2, n, 2, 16).half() for n in (1, 1, 1, 9, 9))
    expecting = nullcontext() if scale else pytest.raises(AssertionError, match="wrong v_appended")
    with expecting, sparsecheck.watch("flash.py:appends", like="flash_attn_with_kvcache"):
        flash.appends(q, k_cache, v_cache, k, v, 5, scale)
