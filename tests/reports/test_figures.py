"""The figures in a report mean what it says."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsecheck.oracle import evaluate
from sparsecheck.properties.diagnosis.pictures import EXTRA, MISSED, error_map, mask_picture
from sparsecheck.properties.judge.closeness import ClosenessTally
from sparsecheck.properties.judge.errors import errors_of
from sparsecheck.properties.mutants.catalogue import ModelRunner
from sparsecheck.properties.search.trial import run_trial
from sparsecheck.recipes.build import build_case
from sparsecheck.reports.page import round_up
from sparsecheck.reports.writing import report_on_folders
from support.runs import RECIPE, Noisy, faulty, record_run


def report_of(path):
    return report_on_folders([Path(path)], None, Path(path))


def test_the_tolerances_pass_assert_close_and_a_tenth_less_does_not():
    record_run(Path("out"), Noisy(5e-4), seeds=[3])
    tight = report_of("out").tally.groups["mine", "nsa", "float16"].ordinary
    case = build_case(replace(RECIPE, seed=3))
    got, truth = Noisy(5e-4).launch(case).outcome.tensors, evaluate(case).values

    def passes(atol, rtol):
        pairs = ((torch.tensor(got[name]).double(), torch.tensor(truth[name])) for name in got)
        return all(torch.allclose(a, b, atol=atol, rtol=rtol) for a, b in pairs)

    both = max(tight.equal.values())
    for tolerance, rtol in ((both, None), (tight.atol, 1e-3), (tight.atol_alone, 0.0)):
        shown = float(round_up(tolerance))
        assert passes(shown, shown if rtol is None else rtol)
        assert not passes(0.9 * shown, 0.9 * shown if rtol is None else rtol)


def test_a_failing_case_loosens_no_tolerance():
    record_run(Path("out"), faulty())
    assert report_of("out").tally.groups["mine", "nsa", "float16"].every.cases == 0


def test_closeness_by_hand():
    got, expected = np.array([[3.5, 4.0, np.nan]]), np.array([[3.0, 4.0, 7.0]])
    tally = ClosenessTally("bfloat16")
    tally.add(np.arange(1), errors_of(got, expected, np.ones((1, 3)), largest=np.inf))
    close = tally.closeness()
    assert (close.absolute, close.relative, close.atol_and_rtol) == (0.5, 0.1, 0.125)
    assert close.atol == pytest.approx(0.5 - 0.016 * 3)


def test_the_distance_between_kernels_is_near_the_true_one():
    seeds, true = range(21), []
    record_run(Path("out"), ModelRunner(None), "a", seeds)
    record_run(Path("out"), ModelRunner(None), "twin", seeds)
    record_run(Path("out"), Noisy(5e-4), "b", seeds)
    noisy = Noisy(5e-4)
    for case in (build_case(replace(RECIPE, seed=seed)) for seed in seeds):
        a, b = (runner.launch(case).outcome.tensors["out"] for runner in (ModelRunner(None), noisy))
        true.append(np.sqrt(np.mean(((a - b) / (5 * evaluate(case).sigmas["out"])) ** 2)))
    distances = report_of("out").tally.distances
    assert np.median(distances["a", "b"]["out"]) == pytest.approx(np.median(true), rel=0.2)
    assert max(distances["a", "twin"]["out"]) == max(distances["a", "b"]["dq"]) == 0


def test_a_case_s_keys_logits_and_triggers_are_read_off_its_tensors():
    recipe = replace(RECIPE.stored(width=3), group=1, picks=3)
    verdict, case = run_trial(ModelRunner(None), recipe).verdict, build_case(recipe)
    logits = np.where(
        np.tri(40), case.attention.scale * case.attention.q[:, 0] @ case.attention.k[:, 0].T, np.nan
    )
    assert verdict.most_keys == 40
    assert verdict.logit_range == pytest.approx((np.nanmax(logits, 1) - np.nanmin(logits, 1)).max())
    assert "ragged tail" in verdict.triggers
    assert "decode" not in verdict.triggers


def test_the_error_map_shows_where_and_the_mask_which_keys():
    picture = error_map(run_trial(faulty("drops-ragged-block"), RECIPE))
    over = np.array([list(map(int, row)) for row in picture.rows]) > 2
    assert over.shape == (4, 40)
    assert (over[:, :32].any(), over[:, 32:].any()) == (False, True)

    (finding,) = report_of(record_run(Path("out"), faulty("one-key-ahead"))).findings
    queries, keys = np.nonzero([[d == str(EXTRA) for d in row] for row in finding.mask.rows])
    assert set(keys - queries) == {1}


def test_one_wrong_pair_survives_in_a_small_picture_of_a_large_mask():
    due = np.ones((1000, 3000), dtype=bool)
    attended = due.copy()
    attended[501, 1777] = False
    picture = mask_picture("", due, attended)
    assert (len(picture.rows), "".join(picture.rows).count(str(MISSED))) == (96, 1)
