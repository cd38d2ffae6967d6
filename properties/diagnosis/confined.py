"""The suspects of a failure whose fault strikes only some keys, or one region of a result."""

from collections.abc import Iterable, Iterator

from sparsecheck.properties.diagnosis.confinement import REGIONS, region_of
from sparsecheck.properties.diagnosis.evidence import Evidence
from sparsecheck.properties.diagnosis.key_loops import KEY_LOOPS, STAGES
from sparsecheck.properties.diagnosis.suspects import (
    Suspect,
    common_suspects,
    other_suspects,
    plainer_suspects,
)
from sparsecheck.properties.faults.registry import RARER, traits_of
from sparsecheck.properties.faults.tensor_variants import RESULT_SCALED
from sparsecheck.properties.faults.tile_bounds import of_masks_inside_the_loop
from sparsecheck.properties.faults.variants import of_roundings


def for_some_keys(failure: Evidence) -> Iterator[Suspect]:
    traits = traits_of(failure.case)
    loops = [text for text, loop in KEY_LOOPS.items() if loop.trait in traits]
    tried = *plainer_suspects(), *map(Suspect, (*of_roundings(), *of_masks_inside_the_loop()))
    suspects = (s for s in tried if s.fault.stage in STAGES and not s.fault.follows_splits)
    return (suspect._replace(path=loop) for suspect in suspects for loop in loops)


def in_one_region(failures: list[Evidence], refuted: Iterable[Suspect]) -> Iterator[Suspect]:
    """The `refuted` gave the first failure, which may be so small that it is all one region."""
    regions = [text for text in REGIONS if _holds_the_errors(text, failures)]
    named = {*RARER, RESULT_SCALED}
    suspects = *common_suspects(), *(s for s in other_suspects(0) if s.fault.name in named)
    suspects = tuple(dict.fromkeys([*suspects, *refuted]))
    return (suspect._replace(path=region) for suspect in suspects for region in regions)


def _holds_the_errors(region: str, failures: list[Evidence]) -> bool:
    """And is not the whole of every result."""
    if any("indices" in failure.failing for failure in failures):
        return False
    inside = [region_of(region, each.case, each.failing[0]) for each in failures]
    wrong = (each.wrong[each.failing[0]] for each in failures)
    holds = all(flags[errors].all() for flags, errors in zip(inside, wrong, strict=True))
    return holds and not all(flags.all() for flags in inside)
