"""The best columns in each row's range. The scores are given, so nothing is rounded."""

import numpy as np

from sparsecheck.oracle.ranking import Ranking
from sparsecheck.oracle.truth import Truth
from sparsecheck.spec.problem import TopK


def evaluate_topk(problem: TopK) -> Truth:
    is_inside = problem.in_range()
    scores = np.where(is_inside, problem.scores.astype(np.float64), np.nan)[:, None]
    ranking = Ranking(scores, np.zeros_like(scores))
    best = ranking.best(problem.top_k)
    top_scores = np.where(best < 0, -np.inf, ranking.scores_of(best))
    return Truth(
        {"indices": best.astype(np.float64), "top_scores": top_scores},
        {"indices": np.full(best.shape, np.inf), "top_scores": np.zeros(best.shape)},
        most_keys=int(is_inside.sum(axis=1).max(initial=0)),
        ranking=ranking,
    )
