"""A recipe's inputs beside q, k, v and the selection: gates, lines, ranges, scores and parts."""

import numpy as np

from sparsecheck.recipes.extra_families import GATES, LSES, SCORES
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.recipes.selection_patterns import PATTERNS
from sparsecheck.recipes.values import DEAD_FILL
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.noise import Noise
from sparsecheck.spec.precision import PRECISIONS
from sparsecheck.spec.problem import Inputs
from sparsecheck.spec.span import Span
from sparsecheck.spec.tensors import BRANCHES

_OUTSIDE = {"junk": 3e4, "nan": np.nan}


def build_extras(recipe: Recipe) -> Inputs:
    return _BUILDERS[recipe.op](recipe) if recipe.op in _BUILDERS else {}


def key_ranges(recipe: Recipe, span: Span) -> tuple[Integers, Integers]:
    """[Tq] each: the first key in reach of a query, and the end of those."""
    after = span.positions + 1
    ends = after.clip(0, span.k_len) if recipe.causal else np.full(span.q_len, span.k_len)
    window = recipe.option("window")
    return (after - window).clip(0, ends) if window else np.zeros_like(ends), ends


def _packed_ranges(recipe: Recipe) -> Inputs:
    """starts, ends: [query tokens], counted from the first key of all."""
    ranges = [np.stack(key_ranges(recipe, span)) + span.keys.start for span in recipe.spans()]
    return dict(zip(("starts", "ends"), np.concatenate(ranges, axis=1), strict=True))


def _gates(recipe: Recipe) -> Inputs:
    shape = sum(recipe.q_lens), recipe.kv_heads * recipe.group
    gates = GATES[recipe.option("gates")](Noise(recipe.seed, "gates"), shape)
    rounded = PRECISIONS[recipe.dtype].round(gates)
    present = BRANCHES if recipe.option("window") else BRANCHES[:2]
    return {f"g_{branch}": gate for branch, gate in zip(present, rounded, strict=False)}


def _parts(recipe: Recipe) -> Inputs:
    """An empty part has the LSE that the kernel's own convention gives an empty row."""
    noise = Noise(recipe.seed, "parts")
    shape = sum(recipe.q_lens), recipe.group, recipe.option("parts")
    lse = LSES[recipe.option("lses")](noise.normal(*shape)).astype(np.float32)
    out = PRECISIONS[recipe.dtype].round(noise.normal(*shape, recipe.value_dim))
    if recipe.option("empty_parts"):
        is_empty = noise.uniform(*shape) < 0.4
        lse[is_empty] = np.inf if recipe.conventions.empty_lse == "inf" else -np.inf
        out[is_empty] = DEAD_FILL[recipe.encoding.dead_memory]
    return {"partial_out": out, "partial_lse": lse}


def _lines(recipe: Recipe) -> Inputs:
    """Each is [sequences, Hq, count]. Diagonal 0 is always listed, as MInference forces it."""
    length = max(recipe.k_lens)
    shape = len(recipe.k_lens), recipe.kv_heads * recipe.group, length

    def listed(name: str, own: int, forced: int) -> Integers:
        noise, numbers = Noise(recipe.seed, name), np.arange(length)
        ranks = PATTERNS[recipe.pattern](noise.uniform(*shape), numbers, np.array(own))
        ranks = np.where(numbers < forced, -np.inf, ranks)
        best = np.sort(ranks.argsort(kind="stable")[..., : recipe.option(name)])
        keys = {"ascending": best, "descending": -best, "shuffled": noise.uniform(*best.shape)}
        return np.take_along_axis(best, keys[recipe.encoding.order].argsort(kind="stable"), axis=2)

    return {"columns": listed("columns", length - 1, 0), "diagonals": listed("diagonals", 0, 1)}


def _scoring(recipe: Recipe) -> Inputs:
    """weights: [query tokens, heads]; k_scale: [key tokens], from 2⁻⁸ to 2."""
    noise, keys = Noise(recipe.seed, "indexer"), sum(recipe.k_lens)
    weights = noise.normal(sum(recipe.q_lens), recipe.group)
    k_scale = np.ldexp(1 + noise.uniform(keys), -noise.below(9, keys))
    floats = {"weights": weights.astype(np.float32), "k_scale": k_scale.astype(np.float32)}
    return _packed_ranges(recipe) | floats


def _indexing(recipe: Recipe) -> Inputs:
    """Vectors differ in size by a thousand times, and a few are 0, so each needs its own scale."""
    noise, heads = Noise(recipe.seed, "indexer"), recipe.option("index_heads")

    def vectors(*shape: int) -> Floats:
        sizes = np.ldexp(1.0 * (noise.uniform(*shape, 1) > 0.02), noise.below(11, *shape, 1) - 7)
        values = noise.normal(*shape, recipe.option("index_dim"))
        return PRECISIONS[recipe.dtype].round(sizes * values)

    return {
        "index_q": vectors(sum(recipe.q_lens), heads),
        "index_k": vectors(sum(recipe.k_lens), 1),
        "index_weights": noise.normal(sum(recipe.q_lens), heads).astype(np.float32),
    }


def _scores(recipe: Recipe) -> Inputs:
    """scores: [query tokens, key tokens]. Those outside a range are dead memory."""
    ranges, columns = _packed_ranges(recipe), np.arange(sum(recipe.k_lens))
    normal = Noise(recipe.seed, "scores").normal(sum(recipe.q_lens), len(columns))
    scores = SCORES[recipe.option("scores")](normal)
    is_inside = (ranges["starts"][:, None] <= columns) & (columns < ranges["ends"][:, None])
    scores = np.where(is_inside, scores, _OUTSIDE.get(recipe.encoding.dead_memory, scores))
    return ranges | {"scores": PRECISIONS[recipe.dtype].round(scores)}


_BUILDERS = {
    "nsa-full": _gates,
    "merge": _parts,
    "dsa": _indexing,
    "vertical-slash": _lines,
    "indexer": _scoring,
    "topk": _scores,
}
