"""`Case.of`, `assert_correct` and `save_case`, with tensors and results that a user would have."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import sparsecheck
from sparsecheck import Case, InputError, assert_correct, save_case
from sparsecheck.files.case_file import read_case
from sparsecheck.impls import torch as ours
from sparsecheck.impls.adapter.launching import DirectRunner
from sparsecheck.impls.builtin import load_builtin
from sparsecheck.impls.presets.mods import dilated
from sparsecheck.properties.search.trial import run_saved
from sparsecheck.recipes.build import build_case
from sparsecheck.spec.operators import OPERATORS
from support import CAPABILITIES_BY_OP, generated

CU = torch.tensor([0, 40, 40, 70], dtype=torch.int32)
SCALE = 0.2


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def qkv(*lead):
    return {
        n: normal(*lead, heads, 32).requires_grad_()
        for n, heads in zip("qkv", (4, 2, 2), strict=True)
    }


def with_gradients(arguments, results, **names):
    arguments["grad_out"] = normal(*results["out"].shape)
    results["out"].backward(arguments["grad_out"])
    leaves = (n for n, x in arguments.items() if torch.is_tensor(x) and x.requires_grad)
    return arguments, results | {names.get(n, f"d{n}"): arguments[n].grad for n in leaves}


def attended(pair):
    return dict(zip(("out", "lse"), pair, strict=True))


def general(q, k, v, cu_seqlens, **features):
    of_keys = None if "cache_seqlens" in features else cu_seqlens
    return attended(ours.torch_attention(q, k, v, cu_seqlens, SCALE, of_keys, **features))


def nsa():
    a = qkv(2, 40) | {"block_indices": torch.tensor([1, 0]).expand(2, 40, 2, 2), "block_size": 16}
    return with_gradients(a, attended(sparsecheck.torch_nsa(**a)))


def masked(heads, rows, step):
    mask = torch.rand(3, heads, rows, 4) < 0.5  # one block wider than any sequence needs
    a = qkv(70)
    results = general(*a.values(), CU, block_mask=mask, block_size=16, query_block=step)
    settings = {"block_mask": mask, "block_size": 16, "cu_seqlens": CU, "scale": SCALE}
    return with_gradients(a | settings, results)


def paged():
    """Two sequences share their first page, and the pool is mostly NaN."""
    table = torch.tensor([[900, 7, -1], [900, 3, 55]], dtype=torch.int32)
    k = torch.full((1000, 16, 2, 32), torch.nan, dtype=torch.bfloat16)
    k[[900, 7, 3, 55]] = normal(4, 16, 2, 32)
    lengths = torch.tensor([20, 45], dtype=torch.int32)
    return {"q": normal(2, 4, 32), "k": k, "cache_seqlens": lengths}, {"block_table": table}


def decode():
    a, table = paged()
    more = {"block_size": 16, "block_indices": torch.tensor([1, 0]).expand(2, 2, 2)}
    v = a["k"].flip(3)
    results = general(v=v, cu_seqlens=torch.arange(3), **a, **more, **table)
    return a | more | table | {"v": v, "scale": SCALE}, results


def mla_decode():
    a, table = paged()
    results = general(v=a["k"][..., :24], cu_seqlens=torch.arange(3), **a, **table)
    return a | table | {"value_dim": 24, "scale": SCALE}, results


def pooling():
    a = {"q": normal(70, 4, 32), "k": normal(70, 2, 32), "cu_seqlens": CU}
    maps = ours.torch_pooling(*a.values(), 40, SCALE, 16)
    results = dict(zip(("pool2d", "pool1d", "target"), maps, strict=True))
    return a | {"scale": SCALE, "block_size": 16}, results


def nsa_full():
    a = qkv(70) | {g: normal(70, 4).requires_grad_() for g in ("g_cmp", "g_slc", "g_swa")}
    sizes = {"block_size": 8, "top_k": 4, "window": 9, "scale": SCALE}
    results = ours.torch_nsa_full(*a.values(), CU, CU, **sizes)
    return with_gradients(a | sizes | {"cu_seqlens": CU}, results)


def dense():
    a = qkv(70) | {"sinks": torch.randn(4, requires_grad=True)}  # float32, as models keep them
    results = general(cu_seqlens=CU, window=9, **a)
    return with_gradients(a | {"cu_seqlens": CU, "scale": SCALE, "window": 9}, results)


def sparse_mla():
    a = {"q": normal(70, 4, 32).requires_grad_(), "k": normal(70, 1, 32).requires_grad_()}
    a["block_indices"] = torch.rand(70, 1, 30).argsort()[..., :20]
    results = general(v=a["k"][..., :24], cu_seqlens=CU, block_size=1, is_latent=True, **a)
    return with_gradients(a | {"cu_seqlens": CU, "value_dim": 24, "scale": SCALE}, results, k="dkv")


def vertical_slash():
    a = qkv(2, 70) | {"columns": torch.rand(2, 4, 70).argsort()[..., :5]}
    a |= {"diagonals": torch.tensor([40, 0]).expand(2, 4, 2), "block_size": 16}
    packed = {name: a[name].flatten(0, 1) for name in "qkv"}
    return a | {"scale": SCALE}, general(cu_seqlens=torch.tensor([0, 70, 140]), **a | packed)


def ranges():
    starts = torch.randint(20, (30,))
    return {"starts": starts, "ends": starts + torch.randint(30, (30,))}


def indexer():
    a = {"q": normal(30, 4, 32, dtype=torch.float8_e4m3fn)}
    a |= {"k": normal(50, 32, dtype=torch.float8_e4m3fn), "k_scale": torch.rand(50)}
    a |= {"weights": torch.randn(30, 4), **ranges()}
    return a, {"logits": ours.torch_indexer(**a)}


def topk():
    a = {"scores": torch.randn(30, 50), **ranges(), "top_k": 4}
    return a, {"indices": ours.torch_topk(**a)}


def attention():
    a = qkv(70) | {"sinks": torch.randn(4), "bias": normal(70, 4, 40)}
    a["sinks"].requires_grad_(), a["bias"].requires_grad_()
    a |= {"softcap": 3.0, "alibi_slopes": torch.rand(3, 4) / 8, "chunk": 24, "window": 20}
    a |= {"key_mask": torch.rand(3, 2, 64) < 0.8, "mask_mod": dilated}
    return with_gradients(a | {"cu_seqlens": CU, "scale": SCALE}, general(cu_seqlens=CU, **a))


def speculation():
    """Three tokens for each sequence join a paged fp8 cache."""
    (a, table), fp8 = paged(), torch.float8_e4m3fn
    a |= {"q": normal(2, 3, 4, 32), "k": a["k"].to(fp8), "v": a["k"].flip(3).to(fp8)}
    new = {name: normal(2, 3, 2, 32, dtype=fp8) for name in ("k_new", "v_new")}
    more = {"k_scale": torch.tensor([0.3]), "v_scale": torch.rand(2), "num_splits": 2}
    more["tree_mask"] = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).expand(2, 3, 3)
    packed = {name: x.flatten(0, 1) for name, x in (new | {"q": a["q"]}).items()}
    caches = {name: a[name].clone() for name in "kv"}
    results = general(cu_seqlens=torch.tensor([0, 3, 6]), **a | caches | packed | more | table)
    for name, cache in caches.items():
        results[f"{name}_appended"] = torch.stack([cache[7, 4:7], cache[55, 13:]]).float()
    return a | new | more | table | {"scale": SCALE}, results


def merge():
    a = {"partial_out": normal(2, 9, 4, 3, 32), "partial_lse": torch.randn(2, 9, 4, 3)}
    return a, attended(ours.torch_merge(*(x.flatten(0, 1) for x in a.values())))


def dsa():
    a = {"q": normal(70, 4, 32), "k": normal(70, 1, 32), "index_q": normal(70, 3, 32)}
    a |= {"index_k": normal(70, 1, 32), "index_weights": torch.randn(70, 3)}
    sizes = {"value_dim": 24, "top_k": 8, "scale": SCALE}
    stages = ours.torch_dsa(*a.values(), CU, CU, **sizes)
    widened = {name: stages[name].float() for name in ("q_fp8", "k_fp8")}
    return a | sizes | {"cu_seqlens": CU}, stages | widened


CALLS = {
    "nsa": nsa,
    "mask1d": lambda: masked(2, 40, 1),
    "mask2d": lambda: masked(4, 3, 16),
    "decode": decode,
    "pooling": pooling,
    "nsa-full": nsa_full,
    "dense": dense,
    "sparse-mla": sparse_mla,
    "mla-decode": mla_decode,
    "vertical-slash": vertical_slash,
    "indexer": indexer,
    "topk": topk,
    "attention": attention,
    "merge": merge,
    "dsa": dsa,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spoilt(result):
    if isinstance(result, list):
        return [spoilt(each) for each in result]
    return result * 1.1 if result.is_floating_point() else result + 1


@pytest.mark.filterwarnings("error:not judged")
@pytest.mark.parametrize(
    ("op", "call"), [*((op, CALLS[op]) for op in OPERATORS), ("attention", speculation)]
)
def test_a_right_result_passes_and_each_wrong_one_fails_also_after_saving(op, call, tmp_path):
    arguments, results = call()
    case = Case.of(op, **arguments)
    assert results.keys() >= set(case.results) - {"top_scores"}
    save_case(case, tmp_path / "mine.json")
    saved = read_case(tmp_path / "mine.json")
    for each in (case, build_case(saved.recipe)):
        assert_correct(each, **results)
        for name, result in results.items():
            with pytest.raises(AssertionError, match=f"{name}: "):
                assert_correct(each, **results | {name: spoilt(result)})
    kernel = load_builtin("torch", op)
    replayed = run_saved(DirectRunner(kernel, kernel.capabilities, "cpu"), saved).verdict
    assert (replayed.status, replayed.detail) == ("pass", "")


def test_pytorch_s_own_functions_need_only_a_transpose():
    a = {name: x.detach() for name, x in qkv(2, 50).items()}
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in a.values()), enable_gqa=True)
    assert_correct(Case.of("dense", **a, causal=False), out=out.transpose(1, 2))
    with pytest.raises(AssertionError, match="out: "):
        assert_correct(Case.of("dense", **a), out=out.transpose(1, 2))

    scores = torch.randn(5, 99)
    case = Case.of("topk", scores=scores, starts=np.zeros(5, int), ends=np.full(5, 99), top_k=7)
    values, indices = scores.topk(7)
    assert_correct(case, indices=indices, top_scores=values)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("dense", {"windw": 3}, "(did you mean window?)"),
        ("dense", {"dropout_p": None}, "an argument of dense is 'dropout_p'"),
        ("dense", {"softcap": 0.0}, "softcap is 0.0; expected a finite number above 0"),
        ("dense", {"k_scale": 0.5}, "k_scale is given and k is not in fp8"),
        ("attention", {"bias": normal(70, 4, 70)}, "the number of keys in bias is 70; expected 40"),
        (
            "attention",
            {"key_mask": torch.ones(3, 2, 39) > 0},
            "key_mask is 39; expected at least 40",
        ),
        ("attention", {"mask_mod": "dilated"}, "mask_mod is 'dilated'; expected a function"),
        (
            "attention",
            {"block_table": torch.ones(3, 1).int()},
            "block_table is given without cache_seqlens",
        ),
        ("attention", {"cache_seqlens": CU[1:]}, "grad_out and cache_seqlens are both given"),
        (
            "attention",
            {"tree_mask": torch.ones(3, 40, 40) > 0, "key_stride": 2},
            "tree_mask and key_stride are both given",
        ),
        (
            "dsa",
            {"k": normal(70, 2, 32), "index_k": normal(70, 2, 32)},
            "k's head count is 2; expected 1",
        ),
        ("dense", {"window": -1}, "window is -1; expected an integer of at least 1"),
        ("dense", {"window": 10**6}, "window is 1000000; expected at most 131072"),
        ("dense", {"lookahead": 4}, "lookahead is given and the case is causal"),
        ("dense", {"sinks": torch.ones(2)}, "sinks.shape is (2,); expected (4)"),
        ("dense", {"cu_seqlens": None, "cu_seqlens_k": CU}, "since cu_seqlens_k is given"),
        ("dense", {"dtype": "fp16", "q": normal(70, 4, 32) * 1e-7}, "float16 cannot hold"),
        ("dense", {"v": None}, "v is missing; dense needs it"),
        ("mask1d", {"block_mask": torch.ones(3, 2, 40, 3)}, "expected bool or an integer type"),
        ("mask1d", {"block_size": 8}, "(40, 4); expected at least 40 and 5, for blocks of 8"),
        ("mask2d", {"block_mask": torch.ones(3, 2, 3, 3) > 0}, "expected (3, 4, rows, blocks)"),
        ("decode", {"block_indices": None}, "exactly one of block_indices and block_mask"),
        ("decode", {"cache_seqlens": torch.tensor([1, 49])}, "to the cache's capacity, 48"),
        ("decode", {"cache_seqlens": torch.tensor([33, 1])}, "a live entry of block_table is -1"),
        ("decode", {"left_padded": True}, "left_padded and block_table are both given"),
        ("decode", {"block_table": None}, "expected (2, capacity, Hkv, 32)"),
        ("mla-decode", {"value_dim": 33}, "value_dim is 33; expected at most k's 32 channels"),
        ("nsa-full", {"window": None}, "only one of window and g_swa"),
        ("nsa-full", {"cu_seqlens_k": [0, 1, 2, 70]}, "expected at most the keys'"),
        ("vertical-slash", {"columns": torch.ones(2, 4, 2).int()}, "columns must be distinct"),
        ("vertical-slash", {"diagonals": torch.ones(2, 4, 1).int()}, "diagonals lacks 0"),
        ("indexer", {"q": normal(30, 4, 32), "k": normal(50, 32)}, "one of float8_e4m3fn"),
        ("topk", {"starts": torch.ones(30)}, "starts.dtype is 'float32'; expected an integer"),
    ],
)
def test_a_call_without_a_meaning_names_its_cause(op, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Case.of(op, **CALLS[op]()[0] | changes)


@pytest.mark.parametrize(
    ("op", "results", "message"),
    [
        ("decode", {"dq": torch.ones(1)}, "is 'dq'; expected one of out, lse"),
        (
            "dsa",
            {"out": torch.ones(70, 4, 24)},
            "q_scales is missing; expected every stage before out",
        ),
        ("topk", {"indices": torch.ones(30, 4)}, "indices.dtype is 'float32'"),
        ("indexer", {"logits": torch.ones(50, 30)}, "is (50, 30); expected (30, 50)"),
        ("pooling", {"pool2d": torch.ones(3, 4, 3, 4)}, "is (3, 4, 3, 4); expected (3, 4, 3, 3)"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(op, results, message):
    with pytest.raises(InputError, match=re.escape(message)):
        assert_correct(Case.of(op, **CALLS[op]()[0]), **results)


def test_a_case_that_cannot_be_sampled_is_refused_at_once_if_it_is_huge():
    a = {name: torch.ones(1, 2**16, 1, 1) for name in "qkv"} | {"sinks": torch.zeros(1)}
    with pytest.raises(InputError, match="up to 4,294,967,296 query-key pairs"):
        assert_correct(Case.of("dense", **a), out=a["v"])
    arguments, results = dense()
    case = Case.of("dense", **arguments)  # 70 tokens in 4 heads, with a window of 9
    assert_correct(case, max_pairs=70 * 4 * 9, **results)
    with pytest.raises(InputError, match="or a larger max_pairs"):
        assert_correct(case, max_pairs=70 * 4 * 9 - 1, **results)


@pytest.mark.parametrize("op", OPERATORS)
def test_a_kernel_s_own_error_is_its_crash(op):
    def kernel(case):
        raise RuntimeError("its own words")

    capabilities = CAPABILITIES_BY_OP[op]
    runner = DirectRunner(sparsecheck.adapter(kernel), capabilities, "cpu")
    launch = runner.launch(build_case(generated(capabilities, 1)[0]))
    assert (launch.outcome, "its own words" in launch.detail) == ("crash", True)


def test_the_error_for_a_misshapen_map_can_leave_a_process_pool():
    q = torch.zeros(1, 4, 1, 8)
    case = Case.of("pooling", q=q, k=q, block_size=2)
    with pytest.raises(InputError, match=r"is \(3,\); expected \(1, 1, 2, 2\)") as caught:
        assert_correct(case, pool2d=torch.zeros(3))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
