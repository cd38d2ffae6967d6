"""Faults in a loop's bounds: a sum or a maximum leaves out some part of its axis."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.slips import Axis, regions
from sparsecheck.spec.arrays import Flags

# A stage, what it runs over, the words round the part that is lost, and the trait that has it.
_LOOPS = (
    ("delta_channels", "channel", "dO · out leaves out {}", "softmax"),
    ("merged_parts", "part", "the merge leaves out {}", "merging"),
    ("range_keys", "key", "it leaves out {} of a range", "ranges"),
    ("row_keys", "key", "it leaves out {} of a row", "ranges"),
    ("listed_columns", "column", "of those that it chooses, it loses {}", "choice"),
    ("sorted_columns", "column", "it leaves out {} of a sorted list", "lines"),
    ("sorted_diagonals", "diagonal", "it leaves out {}, counted from the nearest", "lines"),
    ("pooled_keys", "key", "a block's maximum leaves out {}", "pooling"),
    ("pooled_tokens", "token", "a tile's maximum leaves out {}", "pooling"),
    ("pooled_heads", "head", "the target leaves out {} of a group", "pooling"),
    ("summed_blocks", "block", "the sum that normalises a row leaves out {}", "pooling"),
    ("averaged_keys", "key", "a block's mean leaves out {}", "stages"),
    ("ranking_heads", "head", "a block's importance leaves out {} of a group", "stages"),
    ("measured_channels", "channel", "a vector's largest size leaves out {}", "chain"),
)


def covered(fault: Fault | None, loop: str, axis: Axis) -> Flags:
    """The places along that axis which the loop reaches."""
    every = np.ones(np.broadcast(axis.number, axis.extent).shape, dtype=bool)
    return np.asarray(fault.applied(loop, every, axis)) if fault else every


def of_loops() -> Iterator[Fault]:
    for stage, noun, words, trait in _LOOPS:
        name = f"{stage.replace('_', '-')}-left-out"
        for text, region in regions(noun):
            yield variant(name, words.format(text), stage, partial(_without, region), (trait,))


def _without(region: Callable[[Axis], Flags], reached: Flags, axis: Axis) -> Flags:
    return reached & ~region(axis)
