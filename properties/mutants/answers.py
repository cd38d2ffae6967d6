"""Whether the causes that findings name are a fault's own."""

from collections.abc import Collection, Iterable
from enum import StrEnum


class Answer(StrEnum):
    RIGHT = "right"
    SILENT = "silent"
    WRONG = "wrong"


def answer(ties: Iterable[Collection[str]], labels: Collection[str]) -> Answer:
    """A tie is one finding's ids, and is right if one of them is. One wrong tie spoils the rest."""
    are_right = [not set(tie).isdisjoint(labels) for tie in ties if tie]
    if not are_right:
        return Answer.SILENT
    return Answer.RIGHT if all(are_right) else Answer.WRONG
