"""Every fault that the diagnosis tries where no common one matches."""

import functools
from collections.abc import Callable, Iterable, Iterator

from sparsecheck.properties.faults.appending import of_appending
from sparsecheck.properties.faults.dead_memory import of_dead_memory
from sparsecheck.properties.faults.finite_masks import of_finite_masks, of_finite_starts
from sparsecheck.properties.faults.loop_variants import of_loops
from sparsecheck.properties.faults.mask_reads import of_mask_reads
from sparsecheck.properties.faults.one_operand import for_one_operand, for_one_part
from sparsecheck.properties.faults.padded_rows import of_padded_rows
from sparsecheck.properties.faults.pair_variants import of_one_sided_pairs, of_pairs
from sparsecheck.properties.faults.parts import in_parts
from sparsecheck.properties.faults.range_reads import of_range_reads
from sparsecheck.properties.faults.rarer_keys import of_keys_and_features
from sparsecheck.properties.faults.rarer_latent import of_latents
from sparsecheck.properties.faults.rarer_operators import of_other_operators
from sparsecheck.properties.faults.rarer_softmax import (
    of_lses,
    of_overflows,
    of_recurrences,
    of_surviving_starts,
)
from sparsecheck.properties.faults.rarer_splits import in_each_split, of_splits
from sparsecheck.properties.faults.registry import FAULTS, RARER, SPLITS, Fault
from sparsecheck.properties.faults.saved_variants import (
    in_the_forward_alone,
    in_the_saved_lse,
    of_saved_tensors,
)
from sparsecheck.properties.faults.shared_tiles import of_shared_tiles
from sparsecheck.properties.faults.stage_variants import (
    of_bare_causal_masks,
    of_live_slots,
    of_mixups,
    of_numbers,
)
from sparsecheck.properties.faults.tensor_variants import (
    of_input_values,
    of_inputs,
    of_result_values,
    of_results,
    of_rope_channels,
    of_single_parts,
)
from sparsecheck.properties.faults.tile_bounds import (
    of_loop_bounds,
    of_masked_first_tiles,
    of_masks_inside_the_loop,
)
from sparsecheck.properties.faults.value_variants import of_distortions, of_factors

_OF_ANY_SOFTMAX = (
    *(f"{n}-{how}" for n in ("output", "total") for how in ("not-rescaled", "overwritten")),
    *(f"{n}-rescaled-{how}" for n in ("output", "total") for how in ("twice", "late")),
    *("nothing-rescaled", "own-maxima", "decay-in-base-two", "maximum-starts-at-zero"),
    *("not-normalised", "normalised-twice", "total-starts-at-one", "epsilon-in-total"),
    *("lse-without-maximum", "lse-sum-in-base-two", "empty-lse-is-zero", "shifted-by-first"),
    *("shifted-by-last", "lse-without-sum", "lse-in-base-two"),
)


@functools.cache
def variants() -> tuple[Fault, ...]:
    rarer = (
        *of_keys_and_features(),
        *of_splits(),
        *of_lses(),
        *of_surviving_starts(),
        *of_finite_masks(),
        *of_overflows(),
        *of_finite_starts(),
        *of_dead_memory(),
        *of_latents(),
        *of_other_operators(),
        *of_padded_rows(),
    )
    in_a_model = (
        *RARER.values(),
        *rarer,
        *of_pairs(),
        *of_loop_bounds(),
        *of_masked_first_tiles(),
        *of_numbers(),
        *of_mask_reads(),
        *of_factors(),
        *of_loops(),
        *map(in_each_split, _of_any_softmax()),
    )
    elsewhere = (
        *_without_selection(),
        *_in_merges(_of_any_softmax()),
        *in_the_saved_lse((*FAULTS.values(), *in_a_model)),
        *in_the_forward_alone(of_roundings()),
    )
    return (*in_a_model, *of_inputs(), *of_results(), *elsewhere)


@functools.cache
def remoter_variants() -> tuple[Fault, ...]:
    """Many compute what a plainer fault does, and so they are tried later."""
    in_a_model = (
        *of_shared_tiles(),
        *of_range_reads(),
        *of_masks_inside_the_loop(),
        *of_recurrences(),
        *of_distortions(),
        *of_mixups(),
        *of_one_sided_pairs(),
        *of_live_slots(),
        *of_bare_causal_masks(),
        *for_one_operand((*FAULTS.values(), *variants())),
    )
    in_a_split = map(in_each_split, (*of_recurrences(), *_of_sums()))
    in_a_tensor = (
        *of_saved_tensors(),
        *of_appending(),
        *of_input_values(),
        *of_result_values(),
        *of_single_parts(),
        *of_rope_channels(),
        *for_one_part((*FAULTS.values(), *RARER.values(), *of_factors(), *of_distortions())),
    )
    return (*in_a_model, *in_a_tensor, *_in_merges(of_recurrences()), *in_a_split)


# In the order in which they are tried.
KINDS: tuple[Callable[[], Iterable[Fault]], ...] = (
    lambda: (*variants(), *in_parts(FAULTS.values())),
    remoter_variants,
    lambda: in_parts(variants()),
    lambda: in_parts(remoter_variants()),
)


def _without_selection() -> Iterator[Fault]:
    for fault in FAULTS.values():
        if fault.kind == SPLITS and "splits" not in fault.needs:
            yield fault._replace(needs=("splits",))


def _of_sums() -> Iterator[Fault]:
    for fault in of_distortions():
        if fault.stage in ("terms", "weights", "summed", "total", "divisor") and fault.is_common:
            yield fault


def of_roundings() -> Iterator[Fault]:
    yield from (FAULTS[name] for name in ("product-in-half", "weights-in-bfloat16"))
    for fault in of_distortions():
        if "is rounded" in fault.cause.text and fault.stage in ("products", "terms", "total"):
            yield from [fault] * fault.is_common


def _of_any_softmax() -> tuple[Fault, ...]:
    known = FAULTS | RARER
    return (
        *(known[name] for name in _OF_ANY_SOFTMAX),
        *of_lses(),
        *of_surviving_starts(),
        *(fault for fault in of_finite_starts() if not fault.beside),
    )


def _in_merges(faults: Iterable[Fault]) -> Iterator[Fault]:
    """A merge is an online softmax, in which each part is a block of one key."""
    for fault in faults:
        cause = fault.cause._replace(text=fault.cause.text.replace("block", "part"))
        yield fault._replace(cause=cause, follows_order=False, needs=("merging",))
