import json

import pytest

from sparsecheck import Conventions, InputError
from sparsecheck.files.case_file import SavedCase, format_case, read_case
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.spec.case import Case
from sparsecheck.spec.lay_out import lay_out
from support import CAPABILITIES_BY_OP, ROOT, generated
from support.frozen import FAMILY

SAMPLE = ROOT / "tests" / "samples" / "case-v1.json"


def read(tmp_path, content):
    path = tmp_path / "case.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_case(path)


def test_version_1_opens_whole():
    saved = read_case(SAMPLE)
    assert saved.kernel == KernelRef("Kernels/my nsa.py:Forward", "nsa", {"group": "2"}, {}, "nsa")
    assert (saved.recipe.k_lens, saved.recipe.encoding.width) == ((90, 0, 3), 4)
    assert saved.finding == "wrong out"


def test_version_1_keeps_the_settings_of_a_launch():
    saved = read_case(SAMPLE.with_stem("case-v1-settings"))
    assert (saved.launches, saved.relation, saved.recipe.copies) == (100, "slot-order", 2)
    assert saved.recipe.knobs == (("Stages", 3), ("fast_math", True))
    assert saved.recipe.conventions == Conventions(repeats="budget", float32_matmul="tf32")


def test_version_1_keeps_stored_tensors():
    case = build_case(read_case(SAMPLE.with_stem("case-v1-tensors")).recipe)
    assert case.attention.q.ravel().tolist() == [n / 8 for n in range(16)]
    assert (case.attention.grad_out == case.attention.q + 1).all()
    assert case.selection.indices.tolist() == [[[0, -1]], [[0, 5]]]
    assert (case.selection.counts, case.attention.scale, case.problem.dtype) == (1, 0.25, "float16")


def test_version_1_keeps_a_cache_and_its_pages():
    saved = read_case(SAMPLE.with_stem("case-v1-decode"))
    case = build_case(saved.recipe)
    assert (saved.kernel.label, case.layout.splits, case.layout.cache.capacity) == (
        "triton decode",
        3,
        144,
    )
    assert case.layout.cache.block_table(case.problem.k_lens).tolist() == [
        [1, 0, 2],
        [2, 2, 2],
        [3, 2, 2],
    ]


def test_version_1_keeps_an_operator_s_own_keys():
    saved = read_case(SAMPLE.with_stem("case-v1-options"))
    assert saved.recipe.options == (("window", 33), ("lookahead", "none"), ("sinks", "normal"))
    assert build_case(saved.recipe).problem.sinks.shape == (4,)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"window"', '"top_k"', "an option is 'top_k'; expected one that dense has"),
        ("33\n", "0\n", "window is 0; expected none, a size from 1"),
        ('"float16"', '"fp8"', "dtype is 'float8_e4m3fn'; expected float16,bfloat16,float32"),
    ],
)
def test_an_edited_option_that_cannot_be_is_named(tmp_path, old, new, words):
    text = SAMPLE.with_stem("case-v1-options").read_text()
    with pytest.raises(InputError, match=words):
        read(tmp_path, text.replace(old, new))


@pytest.mark.parametrize("op", CAPABILITIES_BY_OP)
def test_generated_recipes_come_back_as_they_were_saved(tmp_path, op):
    for recipe in generated(CAPABILITIES_BY_OP[op], each=1)[:10]:
        saved = SavedCase(KernelRef('a "quoted" </name>\n.py:f'), recipe)
        assert read(tmp_path, format_case(saved)) == saved


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"float16"', '"FP16"').replace('"packed"', '"Packed "'),
        lambda text: text.replace('"recipe"', '"Recipe"').replace('"seed": 7', '"SEED": 7.0'),
        lambda text: text.replace('"pad": "-1"', '"pad": -1'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, resave):
    assert read(tmp_path, resave(SAMPLE.read_text())) == read_case(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 99', "version is 99.*needs a newer sparsecheck"),
        ('"sparsecheck-case"', '"other"', "format is 'other'"),
        ('"head_dim"', '"headdim"', "did you mean head_dim"),
        ('"head_dim": 16', '"head_dim": "wide"', "head_dim is 'wide'; expected an integer"),
        ('"seed": 7', '"seed": 8', "does not give the tensors that sha256 records"),
        ('"seed": 7', '"seed": 7, "seed": 8', "'seed' is given twice"),
        ('"head_dim": 16', '"head_dim": NaN', "head_dim is nan; expected an integer"),
        ('"name"', '"like"', "given twice"),
        ("{", "", "not a JSON case file"),
    ],
)
def test_a_malformed_file_is_named_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"case.json.*{message}"):
        read(tmp_path, SAMPLE.read_text().replace(old, new, 1))


def test_a_knob_in_the_kernel_s_domain_keeps_its_letter_case(tmp_path):
    saved = SavedCase(KernelRef("mine:f", domain={"knob.Stages": "2,3"}), read_case(SAMPLE).recipe)
    assert read(tmp_path, format_case(saved)) == saved


def test_an_edited_recipe_runs_once_its_hash_is_removed(tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["recipe"]["seed"] = 8
    del document["sha256"]
    assert read(tmp_path, json.dumps(document)).recipe.seed == 8


def test_version_2_keeps_the_kernel_s_style_and_the_storage():
    recipe = read_case(SAMPLE.with_stem("case-v2")).recipe
    assert (recipe.rounding, recipe.conventions.out_dtype) == ("round(q*scale)", "float32")
    assert (recipe.encoding.strided, recipe.encoding.reused) == ("interleaved", True)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        ("dense", {"dropout_p": 0.1}, "an argument of dense is 'dropout_p'"),
        ("dense", {"window": -1}, "window is -1"),
        ("dense", {"k_new": None}, "an argument of dense is 'k_new'"),
        ("pooling", {}, "an argument of pooling is 'v'"),
    ],
)
def test_an_option_or_input_that_would_be_ignored_is_an_error(op, changes, message):
    with pytest.raises(InputError, match=message):
        Case.of(op, **lay_out(build_case(FAMILY["dense"])) | changes)
