"""TileLang's float32 fallback rounds wherever the kernel would on a GPU."""

from dataclasses import replace

import pytest
import torch

from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.workers.isolation import Sandbox
from support import KERNELS, python
from support.tally import is_installed

pytestmark = pytest.mark.skipif(not is_installed("tilelang"), reason="needs tilelang")

WAYS = [
    *(("bfloat16", way) for way in ("copy", "store", "cast", "product")),
    ("float8_e4m3fn", "copy"),
    ("float8_e5m2", "cast"),
]
SCRIPT = f"""
from sparsecheck.impls.emulation.setup import emulate_gpu
emulate_gpu()
import sys, torch, rounding_tilelang
values = torch.load(sys.argv[1])
torch.save({{way: rounding_tilelang.through(values, *way) for way in {WAYS}}}, sys.argv[1])
"""


def test_each_way_into_a_narrow_type_gives_torch_s_value(tmp_path):
    spread = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    ties = torch.arange(-4096, 4096) / 8
    edges = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 3.4e38])
    values = torch.cat([spread * torch.logspace(-12, 6, len(spread)), ties, edges])
    torch.save(values, file := tmp_path / "values.pt")
    run = python("-B", "-c", SCRIPT, file, cwd=KERNELS)
    assert run.returncode == 0, run.stderr
    results = torch.load(file)
    for name, way in WAYS:
        limits = torch.finfo(dtype := getattr(torch, name))
        expected = (values.clamp(limits.min, limits.max) if limits.bits == 8 else values).to(dtype)
        expected = expected * torch.tensor(0.3, dtype=dtype) if way == "product" else expected
        actual = results[name, way]
        torch.testing.assert_close(actual, expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "status"), [("fp16", "wrong"), ("bf16", "pass")])
def test_a_tile_of_bfloat16_loses_what_an_fp16_result_needs(dtype, status):
    ref = KernelRef(f"{KERNELS / 'rounding_tilelang.py'}:narrows_its_result", "nsa", {})
    recipe = Recipe(group=2, q_lens=(37,), k_lens=(37,), dtype=dtype)
    with Sandbox("cpu") as sandbox:
        runner = sandbox.runner(ref)
        trial = run_trial(runner, replace(recipe, conventions=runner.capabilities.conventions))
    assert trial.verdict.status.value == status, trial.verdict.detail
