"""Draw examples from a Hypothesis strategy, ahead of any launch and by the seed alone.

Hypothesis's own backend suits cheap tests: it repeats parts of earlier examples, and mixes in
constants from whichever modules are imported. Here each example costs a launch and a seed must
mean the same cases everywhere, so every choice is independent and uniform.
"""

import random
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider
from hypothesis.strategies import SearchStrategy

Example = TypeVar("Example")
_source: ContextVar[random.Random] = ContextVar("source")


class UniformProvider(PrimitiveProvider):
    def draw_boolean(self, p: float = 0.5) -> bool:
        return _source.get().random() < p

    def draw_integer(
        self, min_value: int | None = None, max_value: int | None = None, **hints: Any
    ) -> int:
        if min_value is None or max_value is None:
            self._unsupported()
        return min_value + int(_source.get().random() * (max_value - min_value + 1))

    def _unsupported(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("recipes are made of booleans and bounded integers")

    draw_float = draw_string = draw_bytes = _unsupported


AVAILABLE_PROVIDERS["sparsecheck"] = f"{__name__}.UniformProvider"


def draw_examples(strategy: SearchStrategy[Example], count: int, seed: int) -> list[Example]:
    """Up to `count` distinct examples, the simplest first."""
    drawn: dict[Example, None] = {}

    @settings(
        backend="sparsecheck",
        max_examples=count,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def keep(example: Example) -> None:
        drawn[example] = None

    token = _source.set(random.Random(seed))
    try:
        keep()
    finally:
        _source.reset(token)
    return list(drawn)
