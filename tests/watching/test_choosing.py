"""The cap, on a clock of our own."""

from collections import Counter
from types import SimpleNamespace

import pytest

from sparsecheck.watching import choosing

LAYERS, STEP, COST = 12, 1.0, 0.3


@pytest.fixture
def train(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(choosing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run(steps, shape_at):
        """A call is judged only after the backward. Gives the share added, and what was chosen."""
        chooser, chosen = choosing.Chooser(1, 0.05, 0.0), []
        for step in range(steps):
            layers = [n for n in range(LAYERS) if chooser.chooses(n, shape_at(step), step)]
            clock.now += STEP + COST * len(layers)
            for layer in layers:
                chooser.spent += COST
                chooser.settle(COST)
                chosen.append((step, layer))
        return chooser.spent / (STEP * steps), chosen

    return run


def test_the_layers_take_turns_under_the_cap(train):
    added, chosen = train(1000, lambda step: 0)
    times = Counter(layer for _, layer in chosen)
    assert chosen[:LAYERS] == [(0, layer) for layer in range(LAYERS)]
    assert 0.02 < added <= 0.05
    assert min(times.values()) >= max(times.values()) - 1 > 4


def test_a_new_shape_finds_time_left_for_it(train):
    _, chosen = train(1000, lambda step: step if step % 50 == 49 else 0)
    assert {step for step, _ in chosen} >= set(range(49, 1000, 50))


def test_ever_new_shapes_stay_under_the_cap_and_reach_every_layer(train):
    added, chosen = train(1000, lambda step: step)
    assert 0.04 < added <= 0.05
    assert {layer for step, layer in chosen if step > 500} == set(range(LAYERS))
