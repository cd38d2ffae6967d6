"""The stages of the model kernel that turn plain logits [G, Tq, K] into those of the softmax."""

from typing import Any

import numpy as np

from sparsecheck.properties.faults.mask_model import MaskModel
from sparsecheck.spec.arrays import Floats, Integers
from sparsecheck.spec.features import Alibi, Bias, Score, ScoreFn, SoftCap
from sparsecheck.spec.masks import MaskFn


class ScoreModel(MaskModel):
    """slope: of the scores, by the plain logits; hidden: what a bias or a function masks."""

    heads: Integers  # [G]

    def scored(self, plain: Floats) -> Floats:
        logits = self.plain = plain
        self.slope: Any = 1.0
        for score in self.stage("scores", self.problem.scores):
            logits = self._apply(score, logits).astype(np.float32)
        self.hidden = (logits == -np.inf) & bool(self.problem.scores)
        if mask := self.problem.mask(MaskFn):
            from sparsecheck.oracle.mods import shown_by  # here, since it imports torch

            shown = shown_by(mask.mod, self.stage("mask_mod_at", self._pairs()))
            self.hidden |= ~shown.reshape(plain.shape)
        return logits

    def _apply(self, score: Score, logits: Floats) -> Any:
        match score:
            case SoftCap(cap):
                self.cap, self.tanh = cap, np.tanh(self.stage("cap_input", logits / cap))
                self.slope = self.slope * self.stage("cap_slope", 1 - self.tanh**2)
                return self.stage("capped", cap * self.tanh)
            case ScoreFn(mod):
                from sparsecheck.oracle.mods import scored_by

                pairs = self.stage("score_mod_at", self._pairs())
                by_row = self.stage("mod_logits", logits).reshape(-1, len(self.keys))
                found = scored_by(mod, pairs, by_row.astype(np.float64), derivatives=1)
                values, slope = (each.reshape(logits.shape) for each in found)
                self.slope = self.slope * self.stage("mod_slope", np.nan_to_num(slope))
                return values
            case Alibi(slopes):
                by_sequence = np.broadcast_to(slopes, (len(self.problem.q_lens), slopes.shape[-1]))
                own = by_sequence[self.stage("slopes_at", (self.span.number, self.heads))]
                return logits - self.stage("slopes", own)[:, None, None] * self._distances()
            case Bias(table):
                rows = table[self.span.queries][:, self.stage("bias_heads", self.heads)]
                columns = self.stage("bias_columns", self.keys).clip(0, self.span.k_len - 1)
                self.bias = self.stage("bias", rows[..., columns].swapaxes(0, 1))
                return logits + self.bias

    def _distances(self) -> Any:
        zero = {"first-key": 0, "first-query": self.span.shift}.get(self.problem.alibi_zero)
        behind = self.stage("behind", self.position[:, None] - self.stage("alibi_keys", self.keys))
        return self.stage("distances", abs(behind)) if zero is None else zero - self.keys

    def _pairs(self) -> tuple[int, Integers, Integers, Integers]:
        """The keys that only fill the last block are not shown to a user's function."""
        queries = np.tile(np.arange(self.span.q_len), len(self.heads))
        keys = np.minimum(self.keys, self.span.k_len - 1)
        return self.span.number, self.heads.repeat(self.span.q_len), queries, keys
