"""Markdown in which kernel names and error text stay text."""

import html
import re
from collections.abc import Iterable, Sequence

from sparsecheck.reports.printable import printable

# Also what GitHub reads: @ and # call people and link issues, and : makes links and emoji.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//|[\w+-]+:)")


def text(words: str) -> str:
    """On one line."""
    return _SPECIAL.sub(lambda match: f"\\{match[0]}", " ".join(printable(words).split()))


def code(words: str) -> str:
    words = " ".join(printable(words).split())
    ticks = "`" * (_longest_run(words) + 1)
    return f"{ticks} {words} {ticks}" if len(ticks) > 1 else f"`{words}`"


def block(words: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run(words) + 1)
    return f"{fence}{language}\n{printable(words)}\n{fence}"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(text, headers), ["---"] * len(headers), *(map(text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def folded(title: str, body: str) -> str:
    return f"<details><summary>{html.escape(title)}</summary>\n\n{body}\n\n</details>"


def _longest_run(words: str) -> int:
    return max(map(len, re.findall("`+", words)), default=0)
