"""A recipe in one line, with only what sets it apart."""

from sparsecheck.spec.recipe import Recipe

_LISTED = 6


def describe_recipe(recipe: Recipe) -> str:
    encoding = recipe.encoding
    lengths = f"T={_lengths(recipe.k_lens)}"
    if recipe.q_lens != recipe.k_lens:
        lengths = f"Tq={_lengths(recipe.q_lens)} Tk={_lengths(recipe.k_lens)}"
    dims = f"D={recipe.head_dim}"
    if recipe.value_dim != recipe.head_dim:
        dims += f" Dv={recipe.value_dim}"
    picks = f"1 to {recipe.picks}" if recipe.varied_picks and recipe.picks > 1 else recipe.picks
    blocks, slots = "block" + "s" * (recipe.picks > 1), "slot" + "s" * (encoding.width > 1)
    parts = [
        recipe.dtype,
        f"{encoding.layout} {lengths}",
        f"{recipe.group * recipe.kv_heads}/{recipe.kv_heads} heads",
        dims,
        f"{picks} {recipe.pattern} {blocks} of {recipe.block_size} in {encoding.width} {slots}",
    ]
    if recipe.tensors is not None:
        return ", ".join([*parts[:-1], f"blocks of {recipe.block_size}", "stored tensors"])
    notable = {
        "not causal": not recipe.causal,
        f"scale {recipe.scale}": recipe.scale is not None,
        f"{recipe.values} values": recipe.values != "normal",
        f"dO {recipe.grad_values}": recipe.grad_values is not None,
        f"counts as {encoding.counts}": encoding.counts != "none",
        f"pad {encoding.pad}": encoding.pad != "-1",
        f"{encoding.order} order": encoding.order != "ascending",
        "holes": encoding.holes,
        "future blocks": recipe.future_blocks,
        "duplicates": recipe.duplicates,
        "empty rows": recipe.empty_rows,
        f"{encoding.dead_memory} in dead memory": encoding.dead_memory != "plain",
        "strided": encoding.strided,
        f"copied {recipe.copies:,} times": recipe.copies > 1,
        **{f"{name}={value}": True for name, value in recipe.knobs},
    }
    return ", ".join(parts + [text for text, applies in notable.items() if applies])


def _lengths(lengths: tuple[int, ...]) -> str:
    if len(lengths) > 1 and len(set(lengths)) == 1:
        return f"{len(lengths)}×{lengths[0]}"
    return "+".join(map(str, lengths[:_LISTED])) + ("+..." if len(lengths) > _LISTED else "")
