"""The search and the confidence, which are pure functions."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsecheck.bisect.confidence import Rate, confidence, launches_needed
from sparsecheck.bisect.observation import Observation
from sparsecheck.bisect.repetition import survey, until_failure
from sparsecheck.bisect.search import Edge, Mark, edges, next_to_try

GOOD, BAD, SKIP = Mark
histories = st.lists(st.sampled_from(Mark), min_size=1, max_size=40)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def search(truth, sweep=False):
    marks = [None] * len(truth)
    while positions := next_to_try(marks, sweep=sweep):
        for position in positions:
            assert marks[position] is None
            marks[position] = truth[position]
    return marks


@seeded
@given(histories)
def test_a_bisect_finds_one_true_edge_exactly_when_the_usable_ends_differ(truth):
    usable = [mark for mark in truth if mark is not SKIP]
    found = edges(search(truth))
    assert len(found) == (bool(usable) and usable[0] is not usable[-1])
    for before, after, is_break in found:
        assert (truth[before], truth[after]) == ((GOOD, BAD) if is_break else (BAD, GOOD))
        assert is_break == (usable[-1] is BAD)
        assert set(truth[before + 1 : after]) <= {SKIP}


@seeded
@given(histories)
def test_a_sweep_finds_every_edge(truth):
    marks = search(truth, sweep=True)
    runs = list(itertools.groupby(mark for mark in truth if mark is not SKIP))
    assert marks == truth
    assert [edge.is_break for edge in edges(marks)] == [mark is BAD for mark, _ in runs[1:]]


@seeded
@given(st.integers(1, 300), st.integers(1, 300), st.permutations([GOOD, BAD]))
def test_one_change_takes_the_ends_and_a_logarithm(before, after, order):
    marks = search([order[0]] * before + [order[1]] * after)
    assert edges(marks) == [Edge(before - 1, before, order[1] is BAD)]
    assert len(marks) - marks.count(None) <= 2 + math.ceil(math.log2(before + after - 1))


def test_both_ends_come_first():
    assert next_to_try([None] * 5, sweep=True) == [0, 4]
    assert next_to_try([SKIP, None, None, None, BAD]) == [1]


@seeded
@given(st.integers(2, 20), st.integers(1, 300), st.sampled_from([0.9, 0.99, 0.999]))
def test_the_launches_needed_are_the_fewest_that_reach_the_confidence(failures, passes, wanted):
    rate = Rate(failures + 3, failures + 3 + passes)
    needed = launches_needed(rate, wanted)
    assert confidence(rate, needed) >= wanted > confidence(rate, needed - 1)


def test_the_confidence_by_hand():
    # Both failures that count fall among 4 launches of 6 in 6 ways of 15.
    assert confidence(Rate(3, 5), clean=2) == pytest.approx(1 - 6 / 15)
    assert launches_needed(Rate(30, 30), 0.999) == 1


@pytest.mark.parametrize("chance", [0.15, 0.5])
def test_a_bad_release_is_called_good_no_more_often_than_stated(chance):
    rng, misses, bisects = random.Random(0), 0, 1500

    def attempt():
        fails = rng.random() < chance
        return Observation(symptom="fails" * fails, failures=int(fails), launches=1)

    for _ in range(bisects):
        if (end := survey(attempt)).failures:
            misses += not until_failure(attempt, launches_needed(end.rate, 0.95)).failures
    assert 0.01 < misses / bisects < 0.06
