"""TileLang's examples of an fp8 cache, strided keys, a key mask and split keys."""

import os
from dataclasses import replace

import pytest

from sparsecheck.files.case_file import read_case
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from support import ROOT

pytestmark = [
    pytest.mark.upstream_2026,
    pytest.mark.skipif(
        not os.environ.get("SPARSECHECK_UPSTREAM_2026"), reason="needs SPARSECHECK_UPSTREAM_2026"
    ),
]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("name", ["gqa-decode-masked-tile", "split-kv-half-lse"])
def test_a_listed_finding_replays(name, sandbox):
    saved = read_case(EXAMPLES / "findings" / f"{name}.json")
    runner = sandbox.runner(replace(saved.kernel, name=str(ROOT / saved.kernel.name)))
    assert run_trial(runner, saved.recipe).symptom == saved.finding


def test_decoding_over_an_fp8_cache_passes(gpu, sandbox, crosscheck):
    runner = sandbox.runner(KernelRef(f"{EXAMPLES / 'tilelang_attention.py'}:fp8_mla"))
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[0]
    crosscheck([runner], specialisation, crosscheck.scaled(60, "cuda"))
