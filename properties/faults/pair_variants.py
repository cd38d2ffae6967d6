"""Faults in which (query, key) pairs count: one rule says which are lost, doubled or added."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from sparsecheck.properties.faults.caches import key_slots, split_of_keys
from sparsecheck.properties.faults.model import HeadModel
from sparsecheck.properties.faults.registry import Fault, variant
from sparsecheck.properties.faults.shared_tiles import shared
from sparsecheck.properties.faults.slips import KEY_TILES, TILES, Axis, regions
from sparsecheck.properties.faults.tile_bounds import query_tilings
from sparsecheck.spec.masks import Chunks, Lines

Rule = Callable[[HeadModel], Any]  # flags that broadcast to [G, Tq, K]
Region = Callable[[Axis], Any]


def of_pairs() -> Iterator[Fault]:
    for noun, rules in (("keys", _seen_keys()), ("queries", _queries())):
        for text, rule in rules:
            yield variant(
                f"{noun}-left-out", f"it leaves out {text}", "visible", partial(_lose, rule)
            )
            words = f"it counts {text} twice"
            yield variant(f"{noun}-counted-twice", words, "logits", partial(_double, rule))
    for tile in KEY_TILES:
        words = f"the key loop's end lacks the past length, Tk - Tq, with tiles of {tile} queries"
        yield variant("loop-without-past", words, "visible", partial(_lose, partial(_ahead, tile)))
    for text, rule in _unseen_keys():
        yield variant("keys-added", f"it also attends {text}", "copies", partial(_add, rule))
    words, change = "it also attends each split's first block", partial(_add, _starts_a_split)
    yield variant("keys-added", words, "copies", change, ("cache",))._replace(follows_splits=True)
    for tile in KEY_TILES:
        words = f"of the queries that see a block, the first {tile} are read in place of the others"
        yield variant("query-loop-stuck", words, "p", partial(_first_readers_again, tile))


def of_one_sided_pairs() -> Iterator[Fault]:
    """V's load has a mask of its own, and the denominator a sum of its own."""
    for text, rule in _seen_keys():
        change = partial(_unweighted, rule)
        yield variant(
            "values-left-out", f"V is 0 for {text}, which still counts", "weights", change
        )
        yield variant("total-leaves-out", f"the denominator leaves out {text}", "summed", change)
        words = f"the pooled map is 0 for {text}, which still counts"
        yield variant("pooled-keys-left-out", words, "pooled_p", change, ("pooling",))
    for tile in TILES:
        words = f"V is 0 outside the window of the last in a tile of {tile} queries"
        for places in query_tilings(tile):
            change = partial(_unweighted, partial(_before_the_last_window, places))
            yield variant("values-left-out", words, "weights", change, ("window",))


def _before_the_last_window(places: Callable[[HeadModel], Any], at: HeadModel) -> Any:
    last = shared(np.maximum.reduceat, places, at.position, at)
    return at.keys <= last[:, None] - (at.problem.band.behind or np.inf)


def _unweighted(rule: Rule, weights: Any, at: HeadModel) -> Any:
    return weights * ~np.asarray(rule(at))


def _lose(rule: Rule, visible: Any, at: HeadModel) -> Any:
    return visible & ~np.asarray(rule(at))


def _double(rule: Rule, logits: Any, at: HeadModel) -> Any:
    return logits + np.float32(np.log(2)) * rule(at)


def _add(rule: Rule, copies: Any, at: HeadModel) -> Any:
    at.copies = copies  # for the rule to read
    return np.where(copies > 0, copies, rule(at) & at.exists)


def _starts_a_split(at: HeadModel) -> Any:
    split, block = split_of_keys(at)[0], _block(at)
    return block == block[(split == split[:, None]).argmax(axis=1)]


def _first_readers_again(tile: int, p: Any, at: HeadModel) -> Any:
    rank, count = _readers(True, at)
    return p * np.where(rank < tile, -((rank - count) // tile), 0)


def _ahead(tile: int, at: HeadModel) -> Any:
    return (at.keys // tile > _token(at) // tile) & at.problem.causal


def _block(at: HeadModel) -> Any:
    return (at.origin + at.keys) // at.size


def _own_block(at: HeadModel) -> Any:
    return (at.origin + at.position[:, None]) // at.size


def _seen(at: HeadModel, values: Any, extreme: Any, axis: int = 1) -> Any:
    """The least or greatest of the values among a query's keys, or among a key's queries."""
    far = -extreme([-(2**40), 2**40])
    return extreme(np.where(at.copies > 0, values, far), axis=axis, keepdims=True)


def _seen_keys() -> Iterator[tuple[str, Rule]]:
    yield "the key at the query's position", lambda at: at.keys == at.position[:, None]
    yield "the last key that causality and the sequence's end allow", _last_allowed
    yield "keys after the query", lambda at: at.keys > at.position[:, None]
    yield "the query's own block", lambda at: _block(at) == _own_block(at)
    yield "the block before the query's own", lambda at: _block(at) == _own_block(at) - 1
    yield "blocks before the query's own", lambda at: _block(at) < _own_block(at)
    yield "blocks after the query", lambda at: _block(at) > _own_block(at)
    yield "keys from Tq on", lambda at: at.keys >= at.span.q_len
    yield "blocks from Tq on", lambda at: at.keys // at.size * at.size >= at.span.q_len
    yield "the last block, where left padding spreads the keys over one more", _past_own_blocks
    yield "the keys before the queries' own", lambda at: at.keys < at.span.k_len - at.span.q_len
    yield "a key that a column shows", lambda at: getattr(at, "columns", False)
    yield "the columns outside the diagonals' tiles", _only_columns
    yield "a column just after a diagonal's tile", partial(_beside_a_slash, 1)
    yield "a column just before a diagonal's tile", partial(_beside_a_slash, -1)
    for word, extreme in (("first", np.min), ("last", np.max)):
        yield from _outermost(word, extreme)
    for text, region in regions("key"):
        yield text, partial(_over, region, lambda at: (at.keys, at.span.k_len))
        yield (
            f"{text} of each block",
            partial(_over, region, lambda at: (at.keys % at.size, at.size)),
        )
        yield f"{text} that each block holds", partial(_over, region, _places_in_blocks)
        yield f"{text} among the columns outside the diagonals' tiles", partial(_in_columns, region)
    for text, region in regions("block"):
        yield (
            text,
            partial(_over, region, lambda at: (_block(at), _block(at)[at.span.k_len - 1] + 1)),
        )
        yield f"{text} that a query sees", partial(_over, region, _ranks_of_blocks)
    for word, place in (("first", 0), ("last", -1)):
        yield f"the {word} key of each chunk", partial(_in_chunk, place)
    yield "columns in block 0", lambda at: _only_columns(at) & (at.keys < at.size)
    yield "the last key that a query sees of each block", _last_seen_in_block
    for text, region in regions("slot"):
        yield f"{text} of a list", partial(_over, region, lambda at: key_slots(at)[:2])
    for text, region in regions("split"):
        yield text, partial(_over, region, lambda at: (split_of_keys(at), at.case.layout.splits))


def _places_in_blocks(at: HeadModel) -> tuple[Any, Any]:
    first = np.maximum(_block(at) * at.size - at.origin, 0)
    return at.keys - first, np.minimum(
        (_block(at) + 1) * at.size - at.origin, at.span.k_len
    ) - first


def _past_own_blocks(at: HeadModel) -> Any:
    return _block(at) - at.origin // at.size >= -(-at.span.k_len // at.size)


def _in_chunk(place: int, at: HeadModel) -> Any:
    chunks = at.problem.mask(Chunks)
    return at.keys % chunks.size == place % chunks.size if chunks else False


def _only_columns(at: HeadModel) -> Any:
    return at.columns & ~at.slashes if at.problem.mask(Lines) else False


def _in_columns(region: Region, at: HeadModel) -> Any:
    columns = _only_columns(at) & (at.copies > 0)
    so_far = columns.cumsum(axis=1)
    return columns & region(Axis(so_far - 1, so_far[:, -1:], at.problem))


def _last_allowed(at: HeadModel) -> Any:
    return at.keys == np.minimum(at.last_key, at.span.k_len - 1)[:, None]


def _last_seen_in_block(at: HeadModel) -> Any:
    return _last_allowed(at) | ((at.origin + at.keys + 1) % at.size == 0)


def _beside_a_slash(step: int, at: HeadModel) -> Any:
    if not at.problem.mask(Lines):
        return False
    return at.slashes.take(at.keys - step, axis=1, mode="clip") & ~at.slashes


def _outermost(word: str, extreme: Any) -> Iterator[tuple[str, Rule]]:
    def is_outermost(at: HeadModel, values: Any) -> Any:
        return values == _seen(at, values, extreme)

    def of_several(at: HeadModel) -> Any:
        is_one = _seen(at, _block(at), np.min) == _seen(at, _block(at), np.max)
        return is_outermost(at, _block(at)) & ~is_one

    yield f"the {word} key that a query sees", lambda at: is_outermost(at, at.keys)

    def of_selected(at: HeadModel) -> Any:
        rank = np.where(at.selected > 0, _block(at), np.nan)
        first, last = (each.reduce(rank, axis=1, keepdims=True) for each in (np.fmin, np.fmax))
        return (rank == extreme([first, last], axis=0)) & (first != last)

    yield f"the {word} of several blocks that a query sees", of_several
    yield f"the {word} of several selected blocks", of_selected
    yield f"the {word} live slot of a list", lambda at: is_outermost(at, key_slots(at)[0])
    yield f"all but the {word} live slot", lambda at: ~is_outermost(at, key_slots(at)[0])


def _ranks_of_blocks(at: HeadModel) -> tuple[Any, Any]:
    starts = np.flatnonzero(np.diff(_block(at), prepend=-1))
    so_far = np.logical_or.reduceat(at.copies > 0, starts, axis=1).cumsum(axis=1)
    return so_far[:, _block(at) - _block(at)[0]] - 1, so_far[:, -1:]


def _over(region: Region, numbering: Callable[[HeadModel], tuple[Any, Any]], at: HeadModel) -> Any:
    return region(Axis(*numbering(at), at.problem))


def _token(at: HeadModel) -> Any:
    return np.arange(at.span.q_len)[:, None]


def _queries() -> Iterator[tuple[str, Rule]]:
    yield "sequences after the first", lambda at: at.span.number > 0
    yield "the last sequence", lambda at: at.span.number == len(at.problem.q_lens) - 1
    yield "KV heads after the first", lambda at: at.own_head > 0
    yield "queries from Tk on", lambda at: _token(at) >= at.span.k_len
    yield "queries before a key's block", lambda at: _own_block(at) < _block(at)
    yield "queries whose index lies before the key's", lambda at: _token(at) < at.keys
    yield (
        "queries whose index lies before the key's block",
        lambda at: _token(at) < at.keys // at.size * at.size,
    )
    for text, region in regions("token"):
        yield text, partial(_over, region, lambda at: (_token(at), at.span.q_len))
        yield (
            f"{text} of each block",
            partial(_over, region, lambda at: (_token(at) % at.size, at.size)),
        )
        yield f"{text} of those that see a key", partial(_over, region, partial(_readers, False))
        yield f"{text} of those that see a block", partial(_over, region, partial(_readers, True))
    for text, region in regions("head"):
        members = partial(_over, region, lambda at: (at.members[:, None, None], at.problem.group))
        yield f"{text} of a group", members


def _readers(by_block: bool, at: HeadModel) -> tuple[Any, Any]:
    sees = at.copies > 0
    if by_block:
        sees = sees.reshape(len(sees), -1, at.size).any(axis=2).repeat(at.size, axis=1)
    so_far = sees.cumsum(axis=0)
    return so_far - 1, so_far[-1:]


def _unseen_keys() -> Iterator[tuple[str, Rule]]:
    def reachable(at: HeadModel) -> Any:
        return at.keys <= at.last_key[:, None]

    def visited(at: HeadModel) -> Any:
        sees = (at.copies > 0).reshape(at.span.q_len, -1, at.size)
        return sees.any(axis=2).repeat(at.size, axis=1)

    yield "key 0", lambda at: at.keys == 0
    yield "block 0", lambda at: (_block(at) == 0) & reachable(at)
    yield "the query's own block", lambda at: (_block(at) == _own_block(at)) & reachable(at)
    yield "the key at the query's position", lambda at: at.keys == at.position[:, None]
    yield "the masked keys of each block that it sees in part", visited
    yield "the key after each run of keys", lambda at: _moved(at, 1) & reachable(at)
    yield "the key before each run of keys", lambda at: _moved(at, -1)
    yield "the block after each selected one", lambda at: _moved(at, at.size) & reachable(at)
    yield "the block before each selected one", lambda at: _moved(at, -at.size)
    yield "what another head selects", lambda at: _of_any_head(at) & at.is_shown
    yield "keys outside the window", lambda at: (at.selected > 0) & reachable(at)
    for n in KEY_TILES:
        yield (
            f"all of the tile of {n} keys in which the queries' own begin",
            partial(_straddling, n),
        )
    for n in TILES:
        words = f"what another of its tile of {n} queries sees"
        yield words, partial(_of_neighbours, n, reachable)


def _straddling(tile: int, at: HeadModel) -> Any:
    return (at.selected > 0) & (at.keys // tile * tile < at.span.shift)


def _of_any_head(at: HeadModel) -> Any:
    ids = at.blocks.indices[at.span.queries].reshape(at.span.q_len, -1, 1)
    return (ids == _block(at)).any(axis=1)


def _moved(at: HeadModel, steps: int) -> Any:
    source = at.keys - steps
    return (at.copies > 0).take(source, axis=1, mode="clip") & np.isin(source, at.keys)


def _of_neighbours(tile: int, allowed: Rule, at: HeadModel) -> Any:
    tokens = np.arange(at.span.q_len)
    return np.logical_or.reduceat(at.copies > 0, tokens[::tile])[tokens // tile] & allowed(at)
