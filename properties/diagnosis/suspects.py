"""The models that may explain a failure: other conventions, known faults, and fitted ones."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsecheck.properties.faults import FAULTS, Cause, Fault
from sparsecheck.properties.faults.caches import DIVISIONS
from sparsecheck.properties.faults.registry import RARER, variant
from sparsecheck.properties.faults.slips import KEY_TILES
from sparsecheck.properties.faults.tensor_variants import on_results
from sparsecheck.properties.faults.value_variants import SCALABLE, changing
from sparsecheck.properties.faults.variants import KINDS
from sparsecheck.properties.faults.walks import BY_SLOT, Walk
from sparsecheck.spec.case import Case

_CONVENTIONS = (
    ("lse_base", "2", FAULTS["lse-in-base-two"].cause),
    ("lse_base", "e", Cause("natural-lse", "a natural LSE")),
    ("alignment", "top-left", Cause("aligned-top-left", "causal mask aligned top-left")),
    (
        "alignment",
        "bottom-right",
        Cause("aligned-bottom-right", "causal mask aligned bottom-right"),
    ),
    (
        "non_causal",
        "skips-future-blocks",
        Cause("skips-future-blocks", "future blocks skipped although not causal"),
    ),
    ("duplicates", "twice", FAULTS["repeats-count-twice"].cause),
    ("duplicates", "once", Cause("repeated-block-once", "a repeated block counts once")),
    ("empty_lse", "0", FAULTS["empty-lse-is-zero"].cause),
    ("empty_lse", "inf", Cause("empty-lse-is-inf", "an empty row has an LSE of inf")),
    ("empty_out", "nan", FAULTS["empty-row-is-nan"].cause),
    ("alibi_zero", "first-key", Cause("alibi-from-first-key", "ALiBi adds slope × j")),
    ("alibi_zero", "first-query", Cause("alibi-from-first-query", "ALiBi is 0 at the first query")),
    (
        "fp8_scale",
        "power-of-two",
        Cause("rounded-scales", "scales are rounded up to a power of two"),
    ),
    ("fp8_scale", "exact", Cause("exact-scales", "scales are not rounded to a power of two")),
    ("slashes", "literal", FAULTS["literal-diagonals"].cause),
    ("slashes", "tiled", Cause("tiled-diagonals", "a diagonal shows whole tiles")),
)
# These predict no values. They only allow more of them.
LENIENT_CONVENTIONS = (
    ("empty_lse", "any", Cause("empty-lse-is-other", "an empty row has some other LSE")),
    ("float32_matmul", "tf32", Cause("tf32", "TF32 matrix products")),
    ("out_of_range", "any", Cause("range-unfilled", "logits outside a row's range are not -inf")),
)
_WALKS = [
    Walk(ascending, tile, backwards)
    for tile in (None, *KEY_TILES)
    for ascending, backwards in ((False, False), (True, False), (True, True))
] + [Walk(tile=tile, joined=True) for tile in KEY_TILES]
_DIVIDING = [
    *(Walk(division=division) for division in DIVISIONS),
    *(
        Walk(tile=tile, division=division)
        for tile in (1, 32, 64, 128)
        for division in DIVISIONS
        if division.startswith("own ")
    ),
]
OWN_SPLITS = range(1, 33)
_SPLITS_OF_A_SMALL_CASE = range(2, 9)
OTHER_KINDS, _IN_PARTS = range(len(KINDS)), 2
_TILE_SIZE = re.compile(r"(tiles? of|multiple of|queries and|wraps at|not at) (\d+|a block of)")


class Suspect(NamedTuple):
    fault: Fault
    walk: Walk = BY_SLOT
    path: str = ""  # what it is confined to; elsewhere the kernel is right
    splits: int = 0  # that the kernel picked, whatever the case says

    @property
    def cause(self) -> Cause:
        return self.fault.cause._replace(path=self.path, own_splits=bool(self.splits))

    @property
    def claim(self) -> tuple[str, ...]:
        """Suspects that differ only in their walks, or their advice, are no rivals."""
        return self.fault.cause.id, self.fault.cause.text, self.path


class Unknown(NamedTuple):
    """A fault with one number left open."""

    text: str
    stage: str
    change: Callable[[Any, float], Any]


UNKNOWNS = {
    "constant-factor": Unknown("the result is {:.3g} times the truth", "results", np.multiply),
    "constant-offset": Unknown("the result is off by {:+.3g}", "results", np.add),
    "fitted-scale": Unknown(
        "the logits are {:.4g} times the right ones: the scale is wrong", "scale", np.multiply
    ),
    "fitted-epsilon": Unknown("{:.3g} is added to the denominator", "total", np.add),
    "fitted-ceiling": Unknown("logits are clipped at {:.3g}", "logits", np.minimum),
}
_SCALED = {f"{value.id}-fitted": value for value in SCALABLE[1:]}
FITTED_IDS = *UNKNOWNS, *_SCALED


def fitted(cause_id: str, value: float) -> Suspect:
    fault = _with_number(cause_id, value)
    return Suspect(fault._replace(cause=fault.cause._replace(fitted=value)))


def _with_number(cause_id: str, value: float) -> Fault:
    if cause_id in _SCALED:
        words = f"is {value:.4g} times the truth"
        return changing(_SCALED[cause_id], "fitted", words, lambda x, problem: x * value)
    text, stage, change = UNKNOWNS[cause_id]
    if stage == "results":
        return on_results(cause_id, text.format(value), lambda x, problem, rows: change(x, value))
    return variant(cause_id, text.format(value), stage, lambda x, at: change(x, value))


def advised(key: str, value: str, cause: Cause) -> Cause:
    return cause._replace(advice=f"if intended: --convention {key}={value}")


def under(key: str, value: str, case: Case, at: None = None) -> Case:
    if getattr(case.conventions, key) == value:
        return case
    return replace(case, conventions=case.conventions.override({key: value}))


@functools.cache
def common_suspects() -> tuple[Suspect, ...]:
    conventions = (
        Fault(cause.id, "conventions", "case", advised(key, value, cause), change, needs=())
        for key, value, cause in _CONVENTIONS
        for change in [functools.partial(under, key, value)]
    )
    return tuple(_walking((*conventions, *FAULTS.values())))


@functools.cache
def other_suspects(kind: int) -> tuple[Suspect, ...]:
    """Of `OTHER_KINDS`, the first assumes the least."""
    return tuple(_walking(KINDS[kind]()))


def plainer_suspects() -> Iterator[Suspect]:
    return itertools.chain(common_suspects(), other_suspects(0))


def every_suspect() -> Iterator[Suspect]:
    return itertools.chain(common_suspects(), *map(other_suspects, OTHER_KINDS))


def suspects_for(cause: Cause) -> list[Suspect]:
    """The models that stand behind a cause."""
    if cause.any_tile:
        return _tilings()[cause.id, cause.text]
    models = _models().get((cause.id, cause.text), [])
    if cause.other_sizes:
        models = _tilings()[cause.id, without_sizes(cause)]
    if cause.fitted is not None:
        models = [fitted(cause.id, cause.fitted)]
    counts = OWN_SPLITS if cause.own_splits else [0]
    return [suspect._replace(path=cause.path, splits=n) for suspect in models for n in counts]


def with_own_splits() -> Iterator[Suspect]:
    """For a kernel that is not told how many splits to make."""
    named = {*RARER, "merged-parts-left-out"}
    in_merges = (s for s in other_suspects(_IN_PARTS) if s.fault.name in named)
    for suspect in itertools.chain(plainer_suspects(), in_merges):
        if "split" in suspect.cause.text:
            yield from (suspect._replace(splits=n) for n in _SPLITS_OF_A_SMALL_CASE)


@functools.cache
def _models() -> dict[tuple[str, ...], list[Suspect]]:
    models = defaultdict(list)
    for suspect in every_suspect():
        models[suspect.claim[:2]].append(suspect)
    return dict(models)


def with_any_tile(suspects: Iterable[Suspect]) -> Iterator[Suspect]:
    """Those that have a tile's size, with it left open in their causes."""
    for suspect in suspects:
        cause = suspect.fault.cause._replace(text=without_sizes(suspect.cause), any_tile=True)
        if (cause.id, cause.text) in _tilings():
            yield suspect._replace(fault=suspect.fault._replace(cause=cause))


@functools.cache
def _tilings() -> dict[tuple[str, str], list[Suspect]]:
    """The suspects that differ only in their tiles."""
    families = defaultdict(list)
    for suspect in every_suspect():
        if suspect.fault.follows_order or _TILE_SIZE.search(suspect.cause.text):
            families[suspect.cause.id, without_sizes(suspect.cause)].append(suspect)
    return dict(families)


def without_sizes(cause: Cause) -> str:
    return _TILE_SIZE.sub(r"\1 n", cause.text)


def _walking(faults: Iterable[Fault]) -> Iterator[Suspect]:
    for fault in faults:
        walks = _WALKS if fault.follows_order else [BY_SLOT]
        walks = _DIVIDING if fault.follows_splits else walks
        yield from (Suspect(fault, walk) for walk in walks)
