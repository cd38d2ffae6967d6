"""K, V, MLA's rope channels and a merge's two parts each have lines of their own to err in."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.tensor_variants import ENDS

_ADDRESSING = "places", "key_start", "read_keys", "kv_head"
_BY_PART = "lses", "outs", "terms", "weights", "summed", "normalised"  # on their third axis
Mix = Callable[[HeadModel, Any, Any], Any]  # of a faulty model, and the right K and V


def _rope(wrong: HeadModel, k: Any, v: Any) -> Any:
    return np.hstack([v, wrong.k[:, v.shape[1] :]]), v


def _values(wrong: HeadModel, k: Any, v: Any) -> Any:
    return np.hstack([wrong.v, k[:, v.shape[1] :]]), wrong.v


# With the traits that each needs.
_OPERANDS: dict[str, tuple[Mix, tuple[str, ...]]] = {
    "K": (lambda wrong, k, v: (wrong.k, v), ()),
    "V": (lambda wrong, k, v: (k, wrong.v), ()),
    "the rope channels": (_rope, ("latent",)),
    "the value channels": (_values, ("latent",)),
}


def for_one_operand(faults: Iterable[Fault]) -> Iterator[Fault]:
    addressing = (fault for fault in faults if fault.stage in _ADDRESSING)
    for fault, (noun, (mix, traits)) in itertools.product(addressing, _OPERANDS.items()):
        words, change = f"for {noun} alone, {fault.cause.text}", partial(_mixed, fault, mix)
        alone = variant(fault.cause.id, words, "kv", change, (*fault.needs, *traits))
        yield alone._replace(follows_splits=fault.follows_splits)


def _mixed(fault: Fault, mix: Mix, read: Any, at: HeadModel) -> Any:
    return list(mix(HeadModel(at.case, at.span, at.number, fault, at.walk, eager=False), *read))


def for_one_part(faults: Iterable[Fault]) -> Iterator[Fault]:
    merging = (fault for fault in faults if fault.stage in _BY_PART and "merging" in fault.needs)
    for fault, (word, part) in itertools.product(merging, ENDS):
        words, change = f"for the {word} part alone, {fault.cause.text}", partial(_in, part, fault)
        yield variant(fault.cause.id, words, fault.stage, change, fault.needs)


def _in(part: int, fault: Fault, values: Any, at: Any) -> Any:
    mixed = values.copy()
    mixed[:, :, part] = fault.change(values, at)[:, :, part]
    return mixed
