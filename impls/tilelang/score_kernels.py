"""Which keys a query sees, and with what logit. The forward, dq and dk, dv all ask here.

`plan` explains the tables. The macros work on a tile of queries from `first` on, in one `head`,
and a tile of keys from `key` on. Bit i of `seen[j]` says that query i of the tile sees its key j.
"""

import tilelang.language as T

from sparsecheck.impls.tilelang.config import LOG2_E, LOWEST, TILE, Config

# The columns of the tables Keys and Queries.
FIRST_READER, END_OF_READERS, SEQUENCE, NUMBER, BLOCK, DRAFT = range(6)
POSITION, BLOCK_ROW = range(2)
# What the table Mod is for. `presets.mod_tables` explains it.
NO_SCORE_MOD, RECORD, DERIVATIVES = range(3)


def mask_macro(config: Config, Cells, Keys, Queries, Tree, Blocks, Bias, has_bias, heads):
    _, _, parallel = config.dialect

    @T.macro
    def hide_pairs(seen, j, first, begin, end, head, key):
        """Clears the bits of one key, from `begin` to `end`, that a mask hides."""
        plane = T.truncdiv(head * Blocks.shape[1], heads)
        if Keys[key, BLOCK] >= 0:
            for i in T.serial(begin, end):
                if Blocks[Queries[first + i, BLOCK_ROW], plane, Keys[key, BLOCK]] == 0:
                    seen[j] = seen[j] & ~(1 << i)
        if Keys[key, DRAFT] >= 0:
            for i in T.serial(begin, end):
                if Tree[first + i, Keys[key, DRAFT]] == 0:
                    seen[j] = seen[j] & ~(1 << i)
        if has_bias != 0:
            for i in T.serial(begin, end):
                if Bias[first + i, head, Keys[key, NUMBER]] <= LOWEST:
                    seen[j] = seen[j] & ~(1 << i)

    @T.macro
    def find_seen(seen, wanted, first, rows, head, kv, key, held):
        """Of `rows` queries and `held` keys. `wanted` is 1 if any pair is seen, and otherwise 0."""
        for j in parallel(TILE):
            seen[j] = 0
            if j < held:
                begin = T.max(Keys[key + j, FIRST_READER] - first, 0)
                end = T.min(Keys[key + j, END_OF_READERS] - first, T.min(rows, TILE))
                if begin < end and Cells[key + j, kv] >= 0:
                    seen[j] = _bits_between(begin, end)
                    hide_pairs(seen, j, first, begin, end, head, key + j)
        wanted[0] = 0
        for j in T.serial(TILE):
            if seen[j] != 0:
                wanted[0] = 1

    return find_seen


def score_macros(
    config: Config, Keys, Queries, Slopes, Bias, Mod, scale, softcap, has_bias, mod_use, by_keys
):
    """The fragments have a row for each key if `by_keys`, and otherwise for each query."""
    _, fragment, parallel = config.dialect

    def at(i, j):
        """Between (query, key) and (row, column), either way."""
        return (j, i) if by_keys else (i, j)

    @T.macro
    def scale_and_cap(logits):
        for r, c in parallel(TILE, TILE):
            logits[r, c] *= scale
        if softcap > 0:
            for r, c in parallel(TILE, TILE):
                logits[r, c] = softcap * _tanh(logits[r, c] / softcap)

    @T.macro
    def shift_and_mask(logits, seen, first, head, key):
        slope = Slopes[Keys[key, SEQUENCE], head]
        number = Keys[key, NUMBER]
        if mod_use == DERIVATIVES:  # the bias holds what `score_mod` made of the logits
            T.clear(logits)
        for r, c in parallel(TILE, TILE):
            i, j = at(r, c)
            position = Queries[T.min(first + i, Queries.shape[0] - 1), POSITION]
            distance = _extern("fabsf", T.cast(position - number - j, "float32"))
            # Left to itself, the compiler could fuse the scale's product in one kernel only.
            logits[r, c] = T.if_then_else(
                sees(seen, i, j), _extern("fmaf", -slope, distance, logits[r, c]), LOWEST
            )
        if has_bias != 0:
            for r, c in parallel(TILE, TILE):
                i, j = at(r, c)
                logits[r, c] += T.if_then_else(
                    sees(seen, i, j), Bias[first + i, head, number + j], 0
                )

    @T.macro
    def score(products, seen, first, head, key):
        """Turns q · k into logits, which are LOWEST where hidden."""
        scale_and_cap(products)
        if mod_use == RECORD:
            for i, j in parallel(TILE, TILE):
                if sees(seen, i, j):
                    Mod[first + i, head, Keys[key, NUMBER] + j] = products[i, j]
        shift_and_mask(products, seen, first, head, key)

    @T.macro
    def differentiate(p, grad_p, grad_products, lse, delta, seen, first, head, key):
        """Turns q · k in `p` into probabilities, and their gradient into that of the logits.

        `grad_products` is the gradient from before the cap. It lacks the factor `scale`.
        """
        steepness = fragment((TILE, TILE), "float32")
        scale_and_cap(p)
        for r, c in parallel(TILE, TILE):
            i, j = at(r, c)
            steepness[r, c] = T.if_then_else(
                softcap > 0 and sees(seen, i, j), _steepness(p[r, c], softcap), 1
            )
        if mod_use == DERIVATIVES:
            for r, c in parallel(TILE, TILE):
                i, j = at(r, c)
                steepness[r, c] *= T.if_then_else(
                    sees(seen, i, j), Mod[first + i, head, Keys[key, NUMBER] + j], 0
                )
        shift_and_mask(p, seen, first, head, key)
        for r, c in parallel(TILE, TILE):
            # Each is masked: a key that no query sees may hold NaN.
            i, j = at(r, c)
            is_seen = sees(seen, i, j)
            p[r, c] = T.if_then_else(is_seen, T.exp2((p[r, c] - lse[i]) * LOG2_E), 0)
            grad_p[r, c] = T.if_then_else(is_seen, p[r, c] * (grad_p[r, c] - delta[i]), 0)
            grad_products[r, c] = grad_p[r, c] * steepness[r, c]

    return score, differentiate


def sees(seen, i, j):
    return (seen[j] >> i) & 1 != 0


def _bits_between(begin, end):
    """Through int64, since `end` may be 32."""
    one = T.int64(1)
    return T.cast((one << T.cast(end, "int64")) - (one << T.cast(begin, "int64")), "int32")


def _tanh(x):
    """Fast math leaves float64 alone, whereas its float32 tanh errs by 2^-11."""
    return T.cast(_extern("tanh", T.cast(x, "float64")), "float32")


def _steepness(capped, softcap):
    """The cap's derivative, 1 - tanh², in a form that is exactly 0 where tanh is ±1."""
    return (softcap - capped) / softcap * ((softcap + capped) / softcap)


def _extern(name: str, *arguments):
    """A function of C's maths library, which TileLang's CPU target cannot otherwise name."""
    return T.call_pure_extern(arguments[0].dtype, name, *arguments)
