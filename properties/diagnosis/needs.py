"""Find what a failure needs of its lists and sizes, by making one thing ordinary at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from sparsecheck.properties.diagnosis.experiments import Experiments
from sparsecheck.properties.search.trial import Trial
from sparsecheck.recipes.key import format_options
from sparsecheck.recipes.operator_domains import OPTIONS
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.verdict import Status

PAD, EMPTY_ROWS, UNEQUAL = "padding other than -1", "empty rows", "Tq unlike Tk"
NEGATIVE_SCALE, SEVERAL_BLOCKS = "a negative scale", "several blocks in a list"
SHUFFLED_PAGES, PAGED, LEFT_PADDED = "shuffled pages", "a paged cache", "a left-padded cache"
SPLITS, MASK = "several splits", "a mask in place of indices"
SCALE, ODD_DIM = "this scale", "a D that is no power of two"


def needed_shapes(experiments: Experiments, failure: Trial) -> list[str]:
    """The traits of the lists and sizes without which the case passes."""
    needs = []
    for text, recipe in _ordinary(failure.recipe):
        trial = experiments.trial(recipe, failure.relation) if recipe != failure.recipe else None
        if trial and trial.verdict.status is Status.PASS:
            needs.append(text)
    return [text for text in needs if text != SCALE or NEGATIVE_SCALE not in needs]


def _ordinary(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    yield SHUFFLED_PAGES, recipe.stored(page_order="ascending")
    yield PAGED if recipe.encoding.cache == "paged" else LEFT_PADDED, recipe.stored(cache="right")
    yield SPLITS, recipe.stored(splits=1)
    yield MASK, recipe.stored(blocks_as="indices")
    yield "a cache longer than its keys", recipe.stored(slack=False)
    yield PAD, recipe.stored(pad="-1")
    yield "holes in a list", recipe.stored(holes=False)
    yield "unsorted lists", recipe.stored(order="ascending")
    yield "block counts", recipe.stored(counts="none")
    yield "a repeated block", replace(recipe, duplicates=False)
    yield "listed future blocks", replace(recipe, future_blocks=False)
    yield EMPTY_ROWS, replace(recipe, empty_rows=False)
    yield "no causal mask", replace(recipe, causal=True)
    if recipe.effective_scale < 0:
        yield NEGATIVE_SCALE, replace(recipe, scale=-recipe.effective_scale)
    yield SCALE, replace(recipe, scale=None)
    yield SEVERAL_BLOCKS, replace(recipe, picks=1)
    for key, value in recipe.options:
        if key != "sinks":  # the study has tried without them
            yield (
                f"{key}={format_options((value,))}",
                recipe.opting(**{key: OPTIONS[key].default[0]}),
            )

    q_len, k_len = max(zip(recipe.q_lens, recipe.k_lens, strict=True), key=min)
    yield "several sequences", replace(recipe, q_lens=(q_len,), k_lens=(k_len,))
    filled = (tuple(max(1, n) for n in lengths) for lengths in (recipe.q_lens, recipe.k_lens))
    yield "an empty sequence", replace(recipe, q_lens=next(filled), k_lens=next(filled))
    longer = tuple(map(max, recipe.q_lens, recipe.k_lens))
    yield UNEQUAL, replace(recipe, q_lens=longer, k_lens=longer)
    yield "a ragged tail", lengthened(recipe, lambda k_len: -k_len % recipe.block_size)
    yield "several KV heads", replace(recipe, kv_heads=1)
    yield f"a group of {recipe.group}", replace(recipe, group=1)
    yield "Dv unlike D", replace(recipe, value_dim=recipe.head_dim)
    dim = _power_of_two(recipe.head_dim)
    value_dim = dim if recipe.value_dim == recipe.head_dim else recipe.value_dim
    yield ODD_DIM, replace(recipe, head_dim=dim, value_dim=value_dim)
    size = _power_of_two(recipe.block_size)
    yield "a block size that is no power of two", replace(recipe, block_size=size)


def lengthened(recipe: Recipe, extra: Callable[[int], int], *, queries: bool = True) -> Recipe:
    """`extra` gives the tokens to add to a sequence of so many keys. An empty one stays empty."""
    added = [extra(k_len) if k_len else 0 for k_len in recipe.k_lens]
    return replace(
        recipe,
        q_lens=tuple(n + more * queries for n, more in zip(recipe.q_lens, added, strict=True)),
        k_lens=tuple(n + more for n, more in zip(recipe.k_lens, added, strict=True)),
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
