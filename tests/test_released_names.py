"""Every name that the docs of the first release showed still exists. Only add to the sample."""

import inspect
import json
import tomllib

import pytest
import torch
from typer.main import get_command

import sparsecheck
from sparsecheck import plugin
from sparsecheck.bench.command import NAMES
from sparsecheck.cli.app import app
from sparsecheck.files.config import read_config
from sparsecheck.impls.adapter.guards import Guards
from sparsecheck.impls.presets import table
from sparsecheck.plugin.checking import check_part
from sparsecheck.properties.operators import RELATIONS
from sparsecheck.recipes.build import build_case
from sparsecheck.recipes.catalogue import BUILT_IN
from sparsecheck.recipes.domain import read_choices
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.profiles import PROFILES
from support import CAPABILITIES_BY_OP, ROOT, generated

pytestmark = pytest.mark.quick
RELEASED = tomllib.loads((ROOT / "tests" / "samples" / "released-names.toml").read_text())


def missing(names, among):
    return set(names.split()) - set(among)


def lacking(names, thing):
    return {name for name in names.split() if not hasattr(thing, name)}


def test_python_names():
    assert not missing(RELEASED["python"], sparsecheck.__all__)
    assert issubclass(sparsecheck.InputError, ValueError)


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items())
def test_parameters(name, parameters):
    elsewhere = {"from_nsa": sparsecheck.Case.from_nsa, "check_kernel": check_part}
    function = elsewhere.get(name) or getattr(sparsecheck, name)
    assert not missing(parameters, inspect.signature(function).parameters)


@pytest.mark.parametrize(("op", "own"), RELEASED["operators"].items())
def test_operators_and_their_cases(op, own):
    assert not missing(own["results"], OPERATORS[op].tensors)
    case = build_case(generated(CAPABILITIES_BY_OP[op], 1)[0])
    for layout in RELEASED["case"]["layouts"].split():
        guards = Guards(torch.device("cpu"), enabled=False)
        view = sparsecheck.CaseView(case, "cpu", case.problem.dtype, guards, requires_grad=False)
        assert not lacking(f"{RELEASED['case']['attributes']} {own.get('keys', '')}", view)
        assert not lacking(RELEASED["case"]["tensors"], view.tensors(layout))


def test_names_that_commands_and_case_files_take():
    assert not missing(RELEASED["presets"], table.PRESETS)
    assert not missing(RELEASED["kernels"], BUILT_IN)
    assert not missing(RELEASED["profiles"], PROFILES)
    assert not missing(RELEASED["bench"], NAMES)
    assert not missing(RELEASED["properties"], RELATIONS)


@pytest.mark.parametrize(("name", "flags"), RELEASED["commands"].items())
def test_commands_and_flags(name, flags):
    command = get_command(app).commands[name]
    assert not missing(flags, (flag for option in command.params for flag in option.opts))


def test_the_plugin(request):
    for flag in RELEASED["plugin"].split():
        request.config.getoption(flag)
    request.config.getini("sparsecheck_profile")
    assert hasattr(plugin, "check_kernel")


def test_domain_keys_and_values():
    read_choices(RELEASED["domain"])


def test_conventions():
    for key, values in RELEASED["conventions"].items():
        default, *others = values.split()
        assert getattr(sparsecheck.Conventions(), key) == default
        for value in others:
            sparsecheck.Conventions(**{key: value})


def test_config_keys(tmp_path):
    lines = [f"{key} = {json.dumps(value)}" for key, value in RELEASED["config"].items()]
    (tmp_path / "pyproject.toml").write_text("\n".join(["[tool.sparsecheck]", *lines]))
    assert len(read_config(tmp_path)) == len(RELEASED["config"].keys() - {"version"})
