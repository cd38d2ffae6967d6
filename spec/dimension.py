"""One key of a domain, and how its values are read and written."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sparsecheck.spec.errors import invalid, one_of
from sparsecheck.spec.precision import PRECISIONS, canonical_dtype

Options = tuple[Any, ...]
LARGEST = 2**17
_FLAG_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_RANGE = re.compile(r"(\d+)\.\.(\d+)(?::([1-9]\d*))?")


@dataclass(frozen=True)
class Dimension:
    meaning: str
    default: Options
    words: Options = ()  # the legal values that are not sizes, simplest first
    sizes: bool = False

    def read(self, key: str, given: Any) -> Options:
        """Accept one value, a collection, or text such as "16,32" and "16..128:16"."""
        if isinstance(given, str):
            given = [part for part in given.split(",") if part.strip()]
        items = list(given) if isinstance(given, Iterable) else [given]
        values = {value for item in items for value in self._read_item(key, item)}
        if not values and key != "static":
            raise invalid(key, given, "at least one value")
        words = [word for word in self.words if word in values]
        return (*words, *sorted(values.difference(words)))

    def read_one(self, key: str, given: Any) -> Any:
        first, *others = self.read(key, [given])
        if others:
            raise invalid(key, given, "one value")
        return first

    def _read_item(self, key: str, item: Any) -> Iterable[Any]:
        text = str(item).strip().lower()
        if key == "dtype":
            return [canonical_dtype(item, allowed=PRECISIONS)]
        if set(self.words) == {False, True}:
            if text not in _FLAG_WORDS:
                raise invalid(key, item, "true or false")
            return [_FLAG_WORDS[text]]
        if text in self.words:
            return [text]
        if not self.sizes:
            raise invalid(key, item, one_of(self.words, text))
        bounds = _RANGE.fullmatch(f"{text}..{text}" if text.isdecimal() else text)
        if not bounds or not 1 <= int(bounds[1]) <= int(bounds[2]) <= LARGEST:
            words = "".join(f"{word}, " for word in self.words)
            raise invalid(key, item, f"{words}a size from 1 to {LARGEST} or a range like 16..128")
        return range(int(bounds[1]), int(bounds[2]) + 1, int(bounds[3] or 1))


def sizes(meaning: str, default: Iterable[Any], *names: str) -> Dimension:
    return Dimension(meaning, (*names, *default), names, sizes=True)


def words(meaning: str, names: Iterable[Any], default: Options | None = None) -> Dimension:
    names = tuple(names)
    return Dimension(meaning, default or names, names)


def read_knob(key: str, given: Any) -> Options:
    """Numbers, flags or words, in the order given. The first is the plainest."""
    if isinstance(given, str):
        given = [_literal(part.strip()) for part in given.split(",") if part.strip()]
    options = tuple(given) if isinstance(given, Iterable) else (given,)
    if not options or not all(isinstance(option, int | float | str) for option in options):
        raise invalid(key, given, "numbers, true or false, or words")
    return options


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def format_options(options: Options) -> str:
    """The text that `Dimension.read` would read back."""
    sizes = [option for option in options if type(option) is int]
    parts = [str(option).lower() for option in options if type(option) is not int]
    step = sizes[1] - sizes[0] if len(sizes) > 3 else 0
    if step and sizes == list(range(sizes[0], sizes[-1] + 1, step)):
        return ",".join([*parts, f"{sizes[0]}..{sizes[-1]}" + (f":{step}" if step > 1 else "")])
    return ",".join([*parts, *map(str, sizes)])
