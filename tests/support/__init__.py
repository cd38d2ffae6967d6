"""Helpers that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.recipes.catalogue import OUR_DOMAINS, our_conventions
from sparsecheck.recipes.kernel import Capabilities

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "tests" / "kernels"
CAPABILITIES_BY_OP = {
    op: Capabilities(domain, domain, our_conventions(op)) for op, domain in OUR_DOMAINS.items()
}
OUR_CAPABILITIES = CAPABILITIES_BY_OP["nsa"]
OTHER_OPS = [op for op in CAPABILITIES_BY_OP if op != "nsa"]


def python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "COLUMNS": "200", **environment},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )


def generated(capabilities, each, effort=EFFORT["cpu"], seed=0):
    """Recipes from every specialisation of a plan."""
    return [
        recipe
        for position, specialisation in enumerate(
            plan_specialisations(capabilities.forward, effort, seed)
        )
        for recipe in draw_recipes(
            capabilities, specialisation, effort, each + 1, 100 * seed + position
        )[1:]
    ]
