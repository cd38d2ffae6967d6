"""The fixtures. `check_kernel` is public; the other two serve it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

from sparsecheck.plugin.run import RUN
from sparsecheck.spec.profiles import Shard

if TYPE_CHECKING:
    from sparsecheck.run.workers.isolation import Sandbox


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parts are numbered, not named by specialisation, so that collecting imports no kernel."""
    if "sparsecheck_part" in metafunc.fixturenames:
        parts = metafunc.config.stash[RUN].profile.parts
        shards = [Shard(number, parts) for number in range(1, parts + 1)]
        names = [f"part{shard.number}" for shard in shards]
        metafunc.parametrize("sparsecheck_part", shards, ids=names, indirect=True)


@pytest.fixture
def sparsecheck_part(request: pytest.FixtureRequest) -> Shard:
    part: Shard = request.param
    return part


@pytest.fixture(scope="session")
def sparsecheck_sandbox(pytestconfig: pytest.Config) -> "Sandbox":
    """The process in which this worker's kernels run."""
    return pytestconfig.stash[RUN].sandbox


@pytest.fixture
def check_kernel(pytestconfig: pytest.Config, sparsecheck_part: Shard) -> Callable[..., None]:
    """`check_kernel(kernel, *, op=None, like=None, domain=None, conventions=None)`, as `check`.

    The test is split into the profile's parts, each with specialisations of its own.
    """
    from sparsecheck.plugin.checking import check_part

    return functools.partial(check_part, pytestconfig.stash[RUN], sparsecheck_part)
