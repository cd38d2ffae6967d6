"""A file of adapters, some of which are declared wrongly."""

import pytest

import sparsecheck
from sparsecheck import Domain, InputError
from support.cli import results, run

ADAPTERS = """\
import sparsecheck
from sparsecheck import Domain

SMALL = dict(dtype="fp16", head_dim=16, value_dim="same", block_size=16, length="1..40", group=1)
MISSPELT = Domain(gruop=2)


@sparsecheck.adapter(Domain(**SMALL))
def right(case):
    t = case.tensors("bthd")
    return sparsecheck.torch_nsa(
        t.q, t.k, t.v, t.block_indices, block_size=case.block_size, scale=case.scale
    )


@sparsecheck.adapter(MISSPELT)
def misspelt(case):
    return right(case)


@sparsecheck.adapter(Domain(group=1), backward=Domain(group=2))
def disjoint(case):
    return right(case)


@sparsecheck.adapter(Domain(**SMALL))
def doubled(case):
    return 2 * right(case)[0]
"""


def test_a_mistake_names_its_line_and_the_other_adapters_are_checked(tmp_path):
    (file := tmp_path / "mine.py").write_text(ADAPTERS)
    names = (f"{file}:{name}" for name in ("misspelt", "right", "disjoint"))
    ran = run("check", *names, "--profile", "smoke", "--out", tmp_path)
    assert ran.exit_code == 2
    assert f"{file}:5: domain key is 'gruop'" in ran.stderr
    assert f"{file}:21: backward is Domain(group='2')" in ran.stderr
    assert {(line["kernel"], line["verdict"]) for line in results(tmp_path)} == {
        (f"{file}:right", "pass")
    }
    assert run("report", tmp_path).exit_code != 0

    ran = run("check", f"{file}:doubled", "--profile", "smoke", "--budget", "1", "--out", tmp_path)
    assert (ran.exit_code, "wrong out" in ran.stdout) == (1, True)


def test_in_a_program_of_the_user_s_own_it_is_raised_at_once():
    with pytest.raises(InputError, match="did you mean group"):
        Domain(gruop=2)


def test_an_adapter_stands_for_its_function():
    @sparsecheck.adapter
    def mine(case, factor=1):
        """Its words."""
        return case * factor

    assert (mine(3, factor=2), mine.__name__, mine.__doc__) == (6, "mine", "Its words.")
