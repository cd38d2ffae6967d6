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


def test_the_masked_tile_replays(sandbox):
    saved = read_case(EXAMPLES / "findings" / "gqa-decode-masked-tile.json")
    runner = sandbox.runner(replace(saved.kernel, name=str(ROOT / saved.kernel.name)))
    assert run_trial(runner, saved.recipe).symptom == saved.finding


@pytest.mark.parametrize(
    ("name", "domain"), [("fp8_mla", {}), ("strided_mla", {"knob.lse": "0"}), ("split_kv", {})]
)
def test_the_others_pass(name, domain, gpu, sandbox, crosscheck):
    runner = sandbox.runner(
        KernelRef(f"{EXAMPLES / 'tilelang_attention.py'}:{name}", domain=domain)
    )
    specialisation = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)[0]
    crosscheck([runner], specialisation, crosscheck.scaled(60, "cuda"))
