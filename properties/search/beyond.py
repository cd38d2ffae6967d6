"""Step outside a kernel's domain, one key at a time: does it refuse, or is it silently wrong?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from sparsecheck.properties.generate.sizes import EFFORT
from sparsecheck.properties.generate.specialisations import by_class, plan_specialisations
from sparsecheck.properties.generate.strategies import draw_recipes
from sparsecheck.properties.search.trial import Trial, run_trial
from sparsecheck.recipes.catalogue import OUR_DOMAINS
from sparsecheck.recipes.domain import override
from sparsecheck.recipes.kernel import Runner
from sparsecheck.recipes.operator_domains import varies
from sparsecheck.spec.errors import InputError
from sparsecheck.spec.verdict import Status

# Only keys that reach the kernel through its tensors. An adapter need not pass the others on.
_KEYS = (
    *("dtype", "head_dim", "value_dim", "group", "block_size", "width", "ragged", "queries"),
    *("pad", "order", "holes", "future_blocks", "empty_rows", "strided", "page_size", "page_order"),
)
_CASES = 4


class Excursion(NamedTuple):
    key: str
    value: Any
    trial: Trial  # the first that did not pass, or else the last


def excursions(runner: Runner, seed: int) -> Iterator[Excursion]:
    """One value from each class that the domain leaves out."""
    domain, effort = runner.capabilities.forward, EFFORT[runner.device]
    for key in (key for key in _KEYS if varies(domain.op, key)):
        widest = OUR_DOMAINS[domain.op][key]
        for members in by_class(key, [value for value in widest if value not in ("same", "grad")]):
            if set(members) & set(domain[key]):
                continue
            wider = override(domain, {key: members[0]})
            capabilities = replace(runner.capabilities, forward=wider, backward=None)
            try:
                specialisation = plan_specialisations(wider, effort, seed)[0]
            except InputError:  # no length of the domain fits this block size
                continue
            if "length" in specialisation and key == "ragged":
                specialisation["length"] -= (
                    specialisation["length"] % specialisation["block_size"] == 0
                )
            drawn = draw_recipes(capabilities, specialisation, effort, 6 * _CASES, seed)
            trial = None
            for recipe in [r for r in drawn if runner.capabilities.violations(r) == [key]][:_CASES]:
                trial = run_trial(runner, recipe)
                if trial.verdict.status is not Status.PASS:
                    break
            if trial:
                yield Excursion(key, members[0], trial)
