"""A recipe in one line, with only what sets it apart."""

from collections.abc import Iterator

from sparsecheck.recipes.domain import STORED_KEYS
from sparsecheck.recipes.key import format_options
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import DOMAINS
from sparsecheck.recipes.recipe import Recipe

_LISTED = 6


def describe_recipe(recipe: Recipe) -> str:
    encoding = recipe.encoding
    lengths = f"T={_lengths(recipe.k_lens)}"
    if recipe.q_lens != recipe.k_lens:
        lengths = f"Tq={_lengths(recipe.q_lens)} Tk={_lengths(recipe.k_lens)}"
    parts = [recipe.dtype, _cache(recipe) or f"{encoding.layout} {lengths}", *_sizes(recipe)]
    shown = ((name, value) for name, value in recipe.options if value != "none")
    parts += [
        name if value is True else f"{name}={format_options((value,))}"
        for name, value in shown
        if name in recipe.operator.options or recipe.heeds(name)
    ]
    if recipe.tensors is not None:
        return ", ".join([*parts, "stored tensors"])
    spares_tokens = recipe.grad_tokens is not None and recipe.grad_tokens < sum(recipe.q_lens)
    has_sparse_gradient = spares_tokens and recipe.grad_values is not None
    notable = {
        f"scale {recipe.scale}": recipe.scale is not None,
        f"dO {recipe.grad_values}": recipe.grad_values is not None,
        f"dO at {recipe.grad_tokens} tokens and the boundaries": has_sparse_gradient,
        **dict.fromkeys(_phrases(recipe), True),
        f"copied {recipe.copies:,} times": recipe.copies > 1,
        **{f"{name}={value}": True for name, value in recipe.knobs},
    }
    return ", ".join(parts + [text for text, applies in notable.items() if applies])


def _phrases(recipe: Recipe) -> Iterator[str]:
    for name in STORED_KEYS:
        key, value = KEYS[name], recipe.value_of(name)
        is_notable = key.phrase and value != (key.words or key.default)[0]
        if is_notable and recipe.heeds(name) and name not in DOMAINS[recipe.op].fixed:
            yield key.phrase.format(format_options((value,)))


def _sizes(recipe: Recipe) -> list[str]:
    operator, encoding = recipe.operator, recipe.encoding
    dims = f"D={recipe.head_dim}"
    if recipe.op == "merge":
        return [f"{recipe.group} heads", f"Dv={recipe.value_dim}"]
    if operator.has_ranges:
        return [] if "head_dim" in DOMAINS[recipe.op].fixed else [f"{recipe.group} heads", dims]
    if recipe.value_dim != recipe.head_dim:
        dims += f" Dv={recipe.value_dim}"
    picks = f"1 to {recipe.picks}" if recipe.varied_picks and recipe.picks > 1 else recipe.picks
    many, slots = "s" * (recipe.picks > 1), "slot" + "s" * (encoding.width > 1)
    chosen = f"key{many}" if operator.by_token else f"block{many} of {recipe.block_size}"
    selection = f"{picks} {recipe.pattern} {chosen}"
    selection += f" in {encoding.width} {slots}" if recipe.has_lists else " in a mask"
    if recipe.tensors is not None or operator.selects == "all":
        selection = f"blocks of {recipe.block_size}"
    return [f"{recipe.group * recipe.kv_heads}/{recipe.kv_heads} heads", dims, selection]


def _cache(recipe: Recipe) -> str:
    if (cache := recipe.cache) is None:
        return ""
    place = f"a {cache.kind}-padded cache" + ("" if recipe.tensors else f" of {cache.capacity}")
    if cache.kind == "paged":
        place = f"{'' if cache.page_seed is None else 'shuffled '}pages of {cache.page_size}"
    is_one_token = recipe.operator.is_cached and set(recipe.q_lens) == {1}
    queries = "" if is_one_token else f"Tq={_lengths(recipe.q_lens)} "
    layout = "" if recipe.operator.is_cached else f"{recipe.encoding.layout} "
    return f"{layout}{queries}Tk={_lengths(recipe.k_lens)} in {place}"


def _lengths(lengths: tuple[int, ...]) -> str:
    if len(lengths) > 1 and len(set(lengths)) == 1:
        return f"{len(lengths)}×{lengths[0]}"
    return "+".join(map(str, lengths[:_LISTED])) + ("+..." if len(lengths) > _LISTED else "")
