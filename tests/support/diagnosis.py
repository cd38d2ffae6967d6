"""Numpy kernels with one changed stage, and their diagnoses."""

from dataclasses import replace

from sparsecheck.properties.diagnosis import diagnose
from sparsecheck.properties.faults import FAULTS
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from support import OUR_CAPABILITIES

RECIPE = Recipe(
    value_dim=40,
    group=2,
    kv_heads=2,
    q_lens=(40, 37),
    k_lens=(40, 37),
    picks=3,
    varied_picks=True,
    grad_values="normal",
    encoding=Encoding(layout="packed", width=4, counts="tensor"),
    conventions=OUR_CAPABILITIES.conventions,
)


TINY = Recipe(head_dim=24, value_dim=24, q_lens=(5,), k_lens=(5,))


def changed(stage, change):
    return FAULTS["no-scale"]._replace(stage=stage, change=change)


def diagnosed(fault, recipe, **domain):
    runner = ModelRunner(fault, recipe.op)
    runner.capabilities = runner.capabilities.override(domain, {})
    trial = run_trial(runner, replace(recipe, conventions=runner.capabilities.conventions))
    assert trial.is_finding(runner.capabilities)
    return diagnose(runner, [trial])
