import itertools
from dataclasses import replace

import pytest

from sparsecheck import Domain
from sparsecheck.oracle import evaluate
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.generate.large import large_recipes
from sparsecheck.properties.generate.races import stress_recipe
from sparsecheck.properties.judge.pass_rule import disagreement
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.operators import RELATIONS, RELATIONS_OF
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.value_families import VALUE_FAMILIES
from sparsecheck.spec.verdict import Status
from support import CAPABILITIES_BY_OP, OUR_CAPABILITIES
from support.frozen import FAMILY
from support.models import EAGER, MODELS, Simulated, simulate

FULL = Recipe(
    head_dim=24,
    value_dim=24,
    group=2,
    kv_heads=2,
    q_lens=(40, 21),
    k_lens=(40, 21),
    picks=3,
    grad_values="normal",
    encoding=Encoding(layout="packed", width=4, counts="tensor"),
    conventions=OUR_CAPABILITIES.conventions,
)
_MASKED = FULL.stored(counts="none")
RECIPES = {
    "nsa": FULL,
    "mask1d": replace(_MASKED, op="mask1d"),
    "mask2d": replace(_MASKED, op="mask2d"),
    "decode": replace(_MASKED, op="decode", q_lens=(1, 1), grad_values=None).stored(
        cache="paged", page_size=16, splits=7
    ),
    "pooling": replace(_MASKED, op="pooling", picks=1, grad_values=None).stored(width=1),
}
_SAME = {"q_lens": (70, 21), "k_lens": (70, 21)}
_CHANGES = dict.fromkeys(("nsa-full", "dense", "sparse-mla", "indexer"), _SAME) | {
    "mla-decode": {"q_lens": (1, 1), "k_lens": (70, 21), "encoding": RECIPES["decode"].encoding},
    "topk": {"q_lens": (9, 1), "k_lens": (70, 21)},
}
for op, recipe in FAMILY.items():
    conventions = CAPABILITIES_BY_OP[op].conventions
    dims = {"head_dim": 1 if op == "topk" else 24}
    RECIPES[op] = replace(recipe, conventions=conventions, **dims, **_CHANGES.get(op, {}))
RECIPES["sparse-mla"] = replace(RECIPES["sparse-mla"], kv_heads=1)
RECIPES["dense"] = RECIPES["dense"].opting(window="none")
RECIPES["mla-decode"] = RECIPES["mla-decode"].stored(width=1)
RECIPES["attention"] = (
    replace(FULL, op="attention", grad_values=None)
    .stored(cache="paged", page_size=16)
    .opting(blocks="tokens", softcap=2, window=33, sinks="normal")
)
RECIPES["merge"] = replace(
    RECIPES["pooling"], op="merge", causal=False, head_dim=1, kv_heads=1
).opting(parts=3, empty_parts=True)
RECIPES["dsa"] = replace(RECIPES["pooling"], op="dsa", kv_heads=1).opting(top_k=8, rope_dim=8)
PROPERTIES = [(op, name) for op, names in RELATIONS_OF.items() for name in names]


@pytest.mark.parametrize("name", RELATIONS_OF["nsa"])
def test_a_property_holds_for_right_kernels_in_every_value_family(name):
    for model, values in zip(itertools.cycle(MODELS.values()), VALUE_FAMILIES):
        for dtype in ("float16", "bfloat16")[model is EAGER :]:  # in float16 its q · k overflows
            trial = run_trial(Simulated(model), replace(FULL, values=values, dtype=dtype), 1, name)
            assert trial.verdict.detail == "", values
            assert trial.relation == name or (
                name == "dense-attention" and model.logits != "float32"
            )


def test_a_variant_may_take_a_path_of_another_style():
    runner = Simulated(lambda case: MODELS["fla" if len(case.problem.q_lens) == 1 else "flash"])
    recipe = replace(FULL, values="sharp", dtype="bfloat16", scale=0.3)
    assert run_trial(runner, recipe, 1, "separate-sequences").verdict.detail == ""


class RightOnlyAtFirst(ModelRunner):
    launches = 0

    def launch(self, case, specialisation=None, repeats=None):
        launch = super().launch(case)
        name = next(n for n in ("out", "top_scores", *case.results) if n in case.results)
        launch.outcome.tensors[name] = launch.outcome.tensors[name] + 0.25 * self.launches
        self.launches = 1
        return launch


@pytest.mark.parametrize(("op", "name"), PROPERTIES)
def test_a_property_holds_for_the_model_and_fails_when_the_two_ways_disagree(op, name):
    right = run_trial(ModelRunner(None, op), RECIPES[op], relation=name)
    assert (right.verdict.status, right.relation) == (Status.PASS, name)
    if name not in ("dense-attention", "prefill-row"):  # they launch nothing more
        trial = run_trial(RightOnlyAtFirst(None, op), RECIPES[op], relation=name)
        assert (trial.symptom, trial.relation) == (f"breaks {name}", name)


def test_the_prefill_row_is_not_what_a_lost_block_gives():
    recipe = RECIPES["decode"]
    case = build_case(recipe)
    combined = RELATIONS["prefill-row"](recipe, case).combine({}, [])
    lossy = ModelRunner(FAULTS["drops-remainder"], "decode").launch(case).outcome
    assert disagreement(case, evaluate(case), lossy, combined).startswith("out[")


def test_dense_attention_is_not_what_a_sparse_selection_gives():
    sparse = build_case(replace(FULL, picks=1))
    combined = RELATIONS["dense-attention"](FULL, sparse).combine({}, [])
    assert disagreement(sparse, evaluate(sparse), simulate(sparse), combined).startswith("out[")


def test_a_variant_outside_the_domain_is_not_launched():
    runner = RightOnlyAtFirst(None)
    runner.capabilities = Capabilities(Domain(), Domain())
    trial = run_trial(runner, FULL, relation="strides")
    assert (trial.verdict.status, trial.relation) == (Status.PASS, None)


def test_stress_and_large_cases_reach_their_limits():
    stress = stress_recipe(
        OUR_CAPABILITIES, {}, replace(FULL, encoding=Encoding(layout="packed", width=3))
    )
    assert sum(stress.q_lens) * stress.kv_heads >= 4096
    many, long = large_recipes(OUR_CAPABILITIES)
    assert many.copies * many.kv_heads > 65_535
    assert (long.copies - 1) * long.k_lens[0] * long.kv_heads * long.head_dim > 2**31
