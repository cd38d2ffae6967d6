"""Dense torch, Triton and TileLang against the oracle, on the same generated cases."""

import math

import pytest

from sparsecheck.plugin.run import RUN
from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.recipes.catalogue import DEFAULT_KERNELS, OUR_DOMAIN
from sparsecheck.recipes.kernel import KernelRef
from support.tally import is_installed, name_of

CASES = {"cuda": 2000, "cpu": 12}
PLAN = plan_specialisations(OUR_DOMAIN, EFFORT["cuda"], seed=0)
CPU_SPECIALISATIONS = 4  # each costs three TileLang compiles


def slowest_first(specialisation):
    """Compiling follows the channels, and doubles where they are loaded one at a time."""
    dims = specialisation["head_dim"], specialisation["value_dim"]
    channels = [dims[0] if dim == "same" else dim for dim in dims]
    return -sum(dim * (2 if dim % 8 else 1) for dim in channels)


def pytest_generate_tests(metafunc):
    if "specialisation" in metafunc.fixturenames:
        profile = metafunc.config.stash[RUN].profile
        plan = PLAN if profile.all_specialisations else PLAN[: profile.parts]
        metafunc.parametrize("specialisation", sorted(plan, key=slowest_first), ids=name_of)


@pytest.mark.parametrize("kernel", DEFAULT_KERNELS)
def test_the_kernel_takes_part(kernel, sandbox):
    if not is_installed(kernel):
        pytest.skip(f"{kernel} is not installed, so the cross-check runs without it")
    assert sandbox.runner(KernelRef(kernel)).capabilities.backward is not None


def test_every_implementation_matches_the_oracle(specialisation, sandbox, crosscheck, pytestconfig):
    position = PLAN.index(specialisation)
    plan, kernels = PLAN, DEFAULT_KERNELS
    if sandbox.device == "cpu":
        plan = PLAN[:CPU_SPECIALISATIONS]
    cases = pytestconfig.getoption("--cases") or CASES[sandbox.device]
    count = math.ceil(cases / sum(other["dtype"] == specialisation["dtype"] for other in plan))
    if specialisation not in plan:
        kernels, count = ("torch", "triton"), math.ceil(count / 6)

    runners = [sandbox.runner(KernelRef(name)) for name in kernels if is_installed(name)]
    crosscheck(runners, specialisation, crosscheck.scaled(count, sandbox.device), position)


def test_dense_torch_matches_the_oracle_in_float32(sandbox, crosscheck):
    runner = sandbox.runner(KernelRef("torch", domain={"dtype": "float32"}))
    crosscheck([runner], {"dtype": "float32"}, crosscheck.scaled(40, sandbox.device))
