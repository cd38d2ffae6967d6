"""Dense torch, Triton and TileLang against the oracle, on the same generated cases."""

import math

import pytest

from sparsecheck.properties.signatures import plan_signatures
from sparsecheck.properties.sizes import EFFORT
from sparsecheck.spec.catalogue import DEFAULT_KERNELS, OUR_DOMAIN
from sparsecheck.spec.kernel import KernelRef
from support.tally import check_generated, is_installed, name_of

CASES = {"cuda": 2000, "cpu": 12}
PLAN = plan_signatures(OUR_DOMAIN, EFFORT["cuda"], seed=0)
CPU_SIGNATURES = 4  # each costs three TileLang compiles


@pytest.mark.parametrize("kernel", DEFAULT_KERNELS)
def test_the_kernel_takes_part(kernel, sandbox):
    if not is_installed(kernel):
        pytest.skip(f"{kernel} is not installed, so the cross-check runs without it")
    assert sandbox.runner(KernelRef(kernel)).claims.backward is not None


@pytest.mark.parametrize("signature", sorted(PLAN, key=lambda s: -s["block_size"]), ids=name_of)
def test_every_implementation_matches_the_oracle(signature, sandbox, pytestconfig, record_property):
    position = PLAN.index(signature)
    plan, kernels = PLAN, DEFAULT_KERNELS
    if sandbox.device == "cpu":
        plan = PLAN[:CPU_SIGNATURES]
    cases = pytestconfig.getoption("--cases") or CASES[sandbox.device]
    count = math.ceil(cases / sum(other["dtype"] == signature["dtype"] for other in plan))
    if signature not in plan:
        kernels, count = ("torch", "triton"), math.ceil(count / 6)

    runners = [sandbox.runner(KernelRef(name)) for name in kernels if is_installed(name)]
    seed = 1000 * pytestconfig.getoption("--case-seed") + position
    check_generated(runners, signature, count, seed, record_property)


def test_dense_torch_matches_the_oracle_in_float32(sandbox, pytestconfig, record_property):
    runner = sandbox.runner(KernelRef("torch", domain={"dtype": "float32"}))
    seed = pytestconfig.getoption("--case-seed")
    check_generated([runner], {"dtype": "float32"}, 40, seed, record_property)
