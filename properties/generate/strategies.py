"""Hypothesis strategies for recipes. They draw inside a domain and never filter."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from sparsecheck.properties.generate.conforming import is_in_conflict, settle, with_fitting_lengths
from sparsecheck.properties.generate.drawing import draw_examples
from sparsecheck.properties.generate.lengths import lengths
from sparsecheck.properties.generate.sizes import MIN_BLOCKS, Effort, allowed_block_sizes, at_most
from sparsecheck.properties.generate.specialisations import Specialisation, least, options_of
from sparsecheck.properties.operators import HINTS
from sparsecheck.recipes.domain import KNOB, Domain, knob_keys
from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.kernel import Capabilities
from sparsecheck.recipes.keys import KEYS
from sparsecheck.recipes.operator_domains import has_key
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.operators import OPERATORS

_USUAL_ROWS = (512, 1024, 1024, 2048, 3072)
_SPLURGE_ROWS = 6144
_LONGEST_LIST = 640  # keys; the oracle's time grows with their square


@st.composite
def recipes(
    draw: st.DrawFn,
    capabilities: Capabilities,
    specialisation: Specialisation,
    effort: Effort,
    *,
    gradients: bool,
) -> Recipe:
    """Recipes with the specialisation's values. `gradients` draws from the backward's domain."""
    domain = capabilities.backward if gradients and capabilities.backward else capabilities.forward
    effort, operator = effort.within(domain), OPERATORS[domain.op]
    hints = HINTS[domain.op]

    def pick(key: str, options: Any = None) -> Any:
        if key in specialisation:
            return specialisation[key]
        options = tuple(domain[key] if options is None else options)
        again = tuple(value for value in hints.favourites.get(key, ()) if value in options)
        plain = options[:1] * (KEYS[key].weight if key in KEYS else 0)
        return draw(st.sampled_from(plain + options + again))

    block_size = pick("block_size", allowed_block_sizes(domain))
    # Most faults show at any size, so most cases use only part of the effort.
    part = effort._replace(rows=min(effort.rows, draw(st.sampled_from(_USUAL_ROWS))))
    # Large groups and full lists cannot be had that cheaply.
    ample = effort._replace(rows=min(effort.rows, _SPLURGE_ROWS))
    splurge = draw(st.sampled_from((None,) * 13 + ("group", "lists", "lists")))
    most_heads = part.room(block_size, 1, least("group", specialisation, domain)) // MIN_BLOCKS
    kv_heads = pick("kv_heads", at_most(domain["kv_heads"], max(2, most_heads)))
    rows = ample.rows if splurge == "group" else part.rows
    groups = at_most(
        domain["group"],
        max(3, int(rows * effort.keys_each) // (block_size * kv_heads * MIN_BLOCKS)),
    )
    group = pick("group", groups[len(groups) // 2 :] if splurge == "group" else groups)
    head_dim = pick("head_dim")
    value_dim = pick("value_dim", _half_same(domain))

    keys = (key for key in vars(Encoding()) if has_key(domain.op, key))
    chosen = {key: pick(key) for key in keys}
    features = [key for key in operator.features if key not in operator.options]
    chosen |= {key: pick(key) if len(domain[key]) > 1 else domain[key][0] for key in features}
    settle(chosen, domain, specialisation)

    def pick_freely(key: str) -> Any:
        return pick(key, [value for value in domain[key] if not is_in_conflict(chosen, key, value)])

    encoding = Encoding(**{key: chosen[key] for key in vars(Encoding()) if key in chosen})
    grain = 1 if operator.by_token else block_size
    fills_lists = splurge == "lists" and encoding.width * grain <= _LONGEST_LIST
    filling = -(-encoding.width * grain // block_size) + 1
    wish = filling if fills_lists else draw(st.sampled_from((3, 4, 1, 2, 3, 5, 4, 7)))
    stretch = draw(st.sampled_from(hints.stretches)) if hints.stretches else 1
    wish *= stretch
    room = (ample if fills_lists or stretch > 1 else part).room(block_size, kv_heads, group)
    is_full = pick("selection") == "full" if "full" in domain["selection"] else False
    if is_full:
        widest = int(specialisation.get("width") or domain["width"][-1])
        encoding, wish = replace(encoding, width=widest), min(wish, widest)
    relations = tuple(r for r in domain["queries"] if not is_in_conflict(chosen, "queries", r))
    shape = (
        encoding.layout,
        block_size,
        wish,
        room,
        relations,
        chosen.get("cache", "none") != "none",
    )
    pairs = draw(lengths(domain, specialisation, *shape))
    # Fewer picks than blocks make the selection matter; as many as slots fill the lists.
    blocks = -(-max(k_len for _, k_len in pairs) // grain)
    if chosen.get("filled") and "width" not in specialisation:  # or short ones would grow too long
        encoding = replace(
            encoding, width=at_most(domain["width"], min(encoding.width, blocks))[-1]
        )
    picks = draw(st.sampled_from((encoding.width, blocks - 1, encoding.width, 2, 1, 3, 0)))
    picks = (
        encoding.width if fills_lists or is_full else picks or draw(st.integers(1, encoding.width))
    )
    scales = list(options_of(domain, "scale"))
    recipe = Recipe(
        op=domain.op,
        dtype=pick("dtype"),
        head_dim=head_dim,
        value_dim=head_dim if value_dim == "same" else value_dim,
        group=group,
        kv_heads=kv_heads,
        block_size=block_size,
        q_lens=tuple(q_len for q_len, _ in pairs),
        k_lens=tuple(k_len for _, k_len in pairs),
        causal=pick("causal"),
        scale=pick("scale", scales[:1] * 3 + scales),
        pattern=pick("pattern"),
        picks=min(picks, encoding.width),
        varied_picks=draw(st.booleans()) and not is_full and operator.selects != "all",
        future_blocks=pick("future_blocks"),
        duplicates=pick_freely("duplicates"),
        empty_rows=pick_freely("empty_rows") and not is_full,
        values=pick("values"),
        grad_values=pick("grad_values") if gradients else None,
        seed=draw(st.integers(0, 2**31 - 1)),
        encoding=encoding,
        conventions=capabilities.conventions,
        knobs=tuple((key.removeprefix(KNOB), pick(key)) for key in knob_keys(domain)),
        options=tuple((key, pick(key)) for key in operator.options)
        + tuple((key, chosen[key]) for key in features),
    )
    return with_fitting_lengths(recipe, domain)


def draw_recipes(
    capabilities: Capabilities,
    specialisation: Specialisation,
    effort: Effort,
    count: int,
    random_seed: int,
) -> list[Recipe]:
    """Up to `count` distinct recipes, the plainest first, with gradients wherever claimed."""
    strategy = _with_gradients_where_claimed(capabilities, specialisation, effort)
    return draw_examples(strategy, count, random_seed)


def _with_gradients_where_claimed(
    capabilities: Capabilities, specialisation: Specialisation, effort: Effort
) -> st.SearchStrategy[Recipe]:
    forward_only = recipes(capabilities, specialisation, effort, gradients=False)
    backward = capabilities.backward
    if backward is None or any(
        value in capabilities.forward[key] and value not in backward[key]
        for key, value in specialisation.items()
    ):
        return forward_only
    both = recipes(capabilities, specialisation, effort, gradients=True)
    is_narrower = any(
        capabilities.forward[key] != backward[key] for key in KEYS.keys() - specialisation
    )
    return st.one_of(both, forward_only) if is_narrower else both


def _half_same(domain: Domain) -> tuple[Any, ...]:
    options = domain["value_dim"]
    return ("same",) * (len(options) - 2) + options if "same" in options else options
