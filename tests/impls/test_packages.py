"""Presets for public packages. `ci/packages/audit.py` runs each on its real function."""

import sys
import tomllib

import pytest

from sparsecheck.impls.loading import load_kernel
from sparsecheck.impls.packages import package_presets
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.kernel import KernelRef
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.run.reproducer import standalone_script
from sparsecheck.spec.errors import InputError, UnavailableError
from support import ROOT, python

PINS = ROOT / "ci/packages"
MERGE = "output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse"


def function_taking(folder, parameters):
    (folder / "fork.py").write_text(f"def merge({parameters}):\n    pass\n")
    return f"{folder / 'fork.py'}:merge"


def test_each_preset_is_described_and_has_a_pinned_release():
    sources = [s for file in PINS.glob("*.toml") for s in tomllib.loads(file.read_text())["source"]]
    for name, preset in package_presets().items():
        distribution, releases = preset.package
        pins = [source["release"] for source in sources if source["distribution"] == distribution]
        assert distribution == "torch" or any(pin.startswith(releases) for pin in pins), name
        assert preset.summary, name


def test_each_confirmation_belongs_to_a_preset_and_does_without_sparsecheck():
    scripts = list((PINS / "confirm").glob("*.py"))
    assert scripts
    findings = tomllib.loads((PINS / "confirm/findings.toml").read_text())
    assert {script.stem for script in scripts} == findings.keys()
    for script in scripts:
        assert set() < findings[script.stem].keys() <= package_presets().keys()
        assert "import sparsecheck" not in script.read_text()
        assert "from sparsecheck" not in script.read_text()


def test_a_package_that_is_absent_is_unavailable(monkeypatch):
    source = package_presets()["vllm.merge_attn_states"].source
    monkeypatch.setitem(sys.modules, source.partition(":")[0], None)
    with pytest.raises(UnavailableError, match=r"does not import.*vllm 0\.36\.0"):
        load_kernel(KernelRef("vllm.merge_attn_states"))


@pytest.mark.parametrize(
    ("parameters", "named"),
    [(MERGE.replace("prefix_lse", "lse_a"), "prefix_lse"), (f"{MERGE}, scale", "scale")],
)
def test_a_changed_signature_names_the_parameter_and_the_releases(tmp_path, parameters, named):
    with pytest.raises(InputError, match=rf"'{named}'.*vllm 0\.36\.0"):
        load_kernel(KernelRef(function_taking(tmp_path, parameters), "vllm.merge_attn_states"))


def test_a_plain_function_is_told_which_presets_fit(tmp_path):
    with pytest.raises(InputError, match=r"--like vllm\.merge_attn_states$"):
        load_kernel(KernelRef(function_taking(tmp_path, f"*, {MERGE}")))


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(InputError, match=r"did you mean vllm\.unified_attention\?"):
        load_kernel(KernelRef("vllm.unified_atention"))


FORK = """
import torch

def right(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )

def wrong(query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    return right(query, key, value, attn_mask, False, scale, enable_gqa)
"""


def test_the_real_function_passes_and_a_wrong_fork_gets_a_script(sandbox, tmp_path):
    (fork := tmp_path / "fork.py").write_text(FORK)
    real = sandbox.runner(KernelRef("torch.sdpa_math"))
    recipe = Recipe(op="dense", conventions=real.capabilities.conventions)
    script = tmp_path / "run.py"
    assert run_trial(real, recipe).verdict.status == "pass"
    runner = sandbox.runner(KernelRef(f"{fork}:wrong", "torch.sdpa_math"))
    text = standalone_script(runner, run_trial(runner, recipe))
    for name, status in ("wrong", 1), ("right", 0):
        script.write_text(text.replace("'wrong')", f"'{name}')"))
        outcome = python(script)
        assert (outcome.returncode, "Traceback" in outcome.stderr) == (status, False)


@pytest.mark.parametrize("override", ["sinks=normal", "softcap=2", "layout=packed"])
def test_a_feature_that_the_preset_does_not_pass_is_an_error(override):
    key, value = override.split("=")
    with pytest.raises(InputError, match=f"{key} is '{value}'.*passes no other"):
        load_kernel(KernelRef("torch.sdpa_math", domain={key: value}))


def test_sizes_may_be_changed():
    _, claims = load_kernel(KernelRef("torch.varlen_attn", domain={"window": "5", "group": "64"}))
    assert (claims.forward["window"], claims.forward["group"]) == ((5,), (64,))
