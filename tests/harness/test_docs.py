"""The examples in the docs run, and their links lead somewhere."""

import re
import runpy

import pytest

from sparsecheck.impls.launching import DirectRunner
from sparsecheck.properties.trial import run_trial
from sparsecheck.spec.verdict import Status
from support import ROOT, generated

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DECODE = """
import sparsecheck

def decode(q, k, v, indices, block_size, scale):
    inputs = (x.transpose(1, 2) for x in (q, k, v, indices))
    out, lse = sparsecheck.torch_nsa(*inputs, block_size=block_size, scale=scale)
    return out.transpose(1, 2), lse.transpose(1, 2) * 1.4426950408889634
"""


def example(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def test_the_adapter_example_checks_a_kernel(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(DECODE)
    (tmp_path / "my_adapters.py").write_text(example("docs/your-kernel.md", "my_decode"))
    monkeypatch.syspath_prepend(tmp_path)
    kernel = runpy.run_path(tmp_path / "my_adapters.py")["my_decode"]
    verdict = run_trial(DirectRunner(kernel, kernel.claims, "cpu"), generated(kernel.claims, 1)[0])
    assert verdict.verdict.status is Status.PASS


def test_the_assertion_examples_pass_a_right_kernel_and_fail_a_wrong_one():
    names = {"scale": None}
    exec(example("docs/your-kernel.md", "assert_correct"), names)
    exec(example("README.md", "assert_correct"), names)
    with pytest.raises(AssertionError):
        exec(example("README.md", "assert_correct"), names | {"scale": 0.2})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
