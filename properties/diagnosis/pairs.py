"""A small case as dense arrays over every query row and key, with the sequences end to end."""

import functools

import numpy as np

from sparsecheck.oracle.tiling import tiles
from sparsecheck.spec.arrays import Floats
from sparsecheck.spec.attention import Attention


class Pairs:
    """due, logits, p: [Tq, Hq, Tk]; q: [Tq, Hq, D]; k: [Tk, Hq, D]; v: [Tk, Hq, Dv]."""

    def __init__(self, problem: Attention) -> None:
        self.problem, self.q = problem, problem.q.astype(np.float64)
        self.k, self.v = (
            np.nan_to_num(tensor.astype(np.float64)).repeat(problem.group, axis=1)
            for tensor in (problem.k, problem.v)
        )
        due = np.zeros((len(problem.q), problem.heads, len(problem.k)))
        for span in problem.sequences():
            for kv_head in range(problem.kv_heads):
                for tile in tiles(problem, span, kv_head):
                    heads = kv_head * problem.group + np.arange(problem.group)[tile.heads]
                    rows, keys = span.queries.start + tile.tokens, span.keys.start + tile.keys
                    due[np.ix_(rows, heads, keys)] = tile.copies[:, None]
        self.due = due  # how often a row should attend a key

    @functools.cached_property
    def logits(self) -> Floats:
        return self.logits_over(slice(None))

    @functools.cached_property
    def p(self) -> Floats:
        return self.softmax(self.logits)

    def logits_over(self, channels: slice) -> Floats:
        q, k = self.q[..., channels].swapaxes(0, 1), self.k[..., channels].transpose(1, 2, 0)
        return self.problem.scale * (q @ k).swapaxes(0, 1)

    def softmax(self, logits: Floats) -> Floats:
        logits = np.where(self.due > 0, logits, -np.inf)
        weights = self.due * np.exp(logits - logits.max(axis=2, keepdims=True, initial=-1e300))
        return np.asarray(weights / np.maximum(weights.sum(axis=2, keepdims=True), 1))


def weigh(weights: Floats, vectors: Floats) -> Floats:
    """[Tq, Hq, Tk] × [Tk, Hq, channels] → [Tq, Hq, channels]"""
    return (weights.swapaxes(0, 1) @ vectors.swapaxes(0, 1)).swapaxes(0, 1)
