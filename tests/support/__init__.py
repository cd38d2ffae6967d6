"""Helpers that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

from sparsecheck.properties.signatures import plan_signatures
from sparsecheck.properties.sizes import EFFORT
from sparsecheck.properties.strategies import draw_recipes
from sparsecheck.spec.catalogue import OUR_DOMAINS, our_conventions
from sparsecheck.spec.kernel import Claims

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "tests" / "kernels"
CLAIMS_BY_OP = {
    op: Claims(domain, domain, our_conventions(op)) for op, domain in OUR_DOMAINS.items()
}
OUR_CLAIMS = CLAIMS_BY_OP["nsa"]
OTHER_OPS = [op for op in CLAIMS_BY_OP if op != "nsa"]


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


def generated(claims, each, effort=EFFORT["cpu"], seed=0):
    """Recipes from every signature of a plan."""
    return [
        recipe
        for position, signature in enumerate(plan_signatures(claims.forward, effort, seed))
        for recipe in draw_recipes(claims, signature, effort, each + 1, 100 * seed + position)[1:]
    ]
