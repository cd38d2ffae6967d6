"""Our tuned kernels at other stages, threads and warp specialisation."""

import importlib

import pytest
import torch

from sparsecheck.impls.builtin import load_builtin
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import TUNED_OPS
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.errors import InputError
from support.tally import is_installed

KNOBS = {
    "triton": {"stages": "1,2,3", "threads": "128,256"},
    "tilelang": {"stages": "1,2", "threads": "128,64", "specialize": "false,true"},
}
LANGUAGES = [
    pytest.param(name, marks=pytest.mark.skipif(not is_installed(name), reason=f"needs {name}"))
    for name in KNOBS
]


def runner_of(sandbox, language, op, knobs, **domain):
    domain |= {f"knob.builtin_{name}": values for name, values in knobs.items()}
    return sandbox.runner(KernelRef(language, op=op, domain=domain))


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("op", TUNED_OPS)
@pytest.mark.parametrize("language", LANGUAGES)
def test_no_knob_changes_a_result(language, op, position, gpu, sandbox, crosscheck):
    runner = runner_of(sandbox, language, op, KNOBS[language])
    plan = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)
    crosscheck([runner], plan[position], crosscheck.scaled(30, sandbox.device), position)


@pytest.mark.skipif(not is_installed("tilelang"), reason="needs tilelang")
@pytest.mark.parametrize("op", ["nsa", "mask2d"])
def test_specialised_warps_load_whole_tiles(op, gpu, sandbox, crosscheck):
    sizes = {"head_dim": 128, "value_dim": "same", "block_size": 64}
    runner = runner_of(sandbox, "tilelang", op, {"stages": "2", "specialize": "true"}, **sizes)
    (specialisation, *_) = plan_specialisations(runner.capabilities.forward, EFFORT["cuda"], seed=0)
    crosscheck([runner], specialisation, crosscheck.scaled(60, sandbox.device))


@pytest.mark.parametrize("language", LANGUAGES)
def test_only_our_own_knobs_reach_our_kernel(language, monkeypatch):
    def noting(q, k, v, *args, tuning=None, **kwargs):
        given.append(tuning)
        return torch.zeros_like(q), torch.zeros(q.shape[:-1])

    given, module = [], importlib.import_module(f"sparsecheck.impls.{language}")
    monkeypatch.setattr(module, f"{language}_nsa", noting)
    kernel = load_builtin(language, "nsa")
    for knobs in ([("stages", 7)], [("stages", 7), ("builtin_stages", 2)]):
        kernel.run(build_case(Recipe(knobs=knobs)), "cpu")
    assert (given[0], given[-1]) == (None, {"stages": 2})
    with pytest.raises(InputError, match="did you mean stages"):
        kernel.run(build_case(Recipe(knobs=[("builtin_stage", 2)])), "cpu")
