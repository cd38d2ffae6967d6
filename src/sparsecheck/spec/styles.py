"""The ways in which right kernels form their logits. The list is closed, so no fault is a style.

In a name, `round` is to the case's dtype, and everything else is float32.
"""

import math
import re
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from sparsecheck.spec.errors import invalid, one_of, require_choice


class Style(NamedTuple):
    scaled: str = ""  # the operands that take the scale and are rounded again: "q", "k" or "qk"
    in_base_2: bool = False  # the scale has taken log2(e) first
    narrows: Literal["", "scale", "divisor"] = ""  # the scale, or its inverse, is itself rounded
    rounds_terms: bool = False  # of q · k, before they are summed
    rounds_product: bool = False  # q · k, before any scale that is left
    rounds_logits: bool = False
    tf32: Literal["", "cut", "nearest"] = ""  # how tensor cores take both float32 operands

    @property
    def coarseness(self) -> int:
        """By how far the logits lie from the true ones."""
        if self.rounds_product or self.rounds_logits:
            return 3
        return 2 if self.scaled or self.rounds_terms or self.tf32 else int(bool(self.narrows))


_FOLDED = {
    "q*scale": Style("q"),
    "q*scale*log2e": Style("q", in_base_2=True),
    "k*scale": Style("k"),
    "k*scale*log2e": Style("k", in_base_2=True),
}
# Plainest first, since that wins a tie.
HALF_STYLES = {
    "float32": Style(),
    "round(scale)": Style(narrows="scale"),
    "round(scale*log2e)": Style(in_base_2=True, narrows="scale"),
    **{f"round({operand})": style for operand, style in _FOLDED.items()},
    "round(q*round(scale))": Style("q", narrows="scale"),
    "round(q*round(scale*log2e))": Style("q", in_base_2=True, narrows="scale"),
    "round(q*sqrt(scale)).round(k*sqrt(scale))": Style("qk"),
    "sum(round(q*k))": Style(rounds_terms=True),
    "round(q.k)": Style(rounds_product=True),
    "round(round(q.k)*scale)": Style(rounds_product=True, rounds_logits=True),
    "round(round(q.k)/round(1/scale))": Style(
        narrows="divisor", rounds_product=True, rounds_logits=True
    ),
    "round(q.k*scale)": Style(rounds_logits=True),
    "round(round(q*scale).k)": Style("q", rounds_logits=True),
    "round(q.round(k*scale))": Style("k", rounds_logits=True),
    "round(round(q*sqrt(scale)).round(k*sqrt(scale)))": Style("qk", rounds_logits=True),
}
TF32_STYLES = {"float32": Style()} | {
    f"tf32-{mode}({operand})": style._replace(tf32=mode)
    for mode in ("cut", "nearest")
    for operand, style in ({"q.k": Style()} | _FOLDED).items()
}
STYLES = HALF_STYLES | TF32_STYLES
# Every rounding at once, as noise. Only TF32 is judged so, where a library picks a style by size.
ANY = "any"
BRANCH_PATHS = "cmp", "swa"  # of full NSA, whose selection has the main style
_SHORT = re.compile(r"tq<=([1-9]\d{0,8})")


class Rounding(NamedTuple):
    """A kernel's style, and those of its paths that have another, as in "tq<=1: float32"."""

    style: str = "float32"
    paths: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return "; ".join([self.style, *(f"{path}: {style}" for path, style in self.paths)])

    @classmethod
    def parse(cls, text: object) -> "Rounding":
        style, *others = "".join(str(text).lower().split()).split(";")
        paths = tuple((path, name) for path, _, name in (other.partition(":") for other in others))
        for name in (style, *(name for _, name in paths)):
            if name not in STYLES and name != ANY:
                raise invalid("rounding", name, one_of(STYLES, name))
        for path, _ in paths:
            if not _SHORT.fullmatch(path):
                require_choice("a path of rounding", path, (*BRANCH_PATHS, "tq<=N"))
        return cls(style, paths)

    @property
    def coarseness(self) -> int:
        names = self.style, *(name for _, name in self.paths)
        return max(STYLES[name].coarseness if name in STYLES else 4 for name in names)

    def style_for(self, q_len: int) -> Style | None:
        """Of a sequence with so many queries. None is any."""
        for path, name in self.paths:
            if (short := _SHORT.fullmatch(path)) and q_len <= int(short[1]):
                return STYLES.get(name)
        return STYLES.get(self.style)

    def of_branch(self, branch: str) -> "Rounding":
        if branch in dict(self.paths):
            return Rounding(dict(self.paths)[branch])
        return Rounding(self.style, tuple(path for path in self.paths if _SHORT.match(path[0])))


PLAIN = Rounding()


def tells_styles_apart(scale: float) -> bool:
    """A power of two multiplies exactly, so several styles then give the same logits."""
    return abs(math.frexp(scale)[0]) != 0.5


class StyleTally:
    """The styles of a kernel's cases, without those that another style would have looked like."""

    def __init__(self) -> None:
        self._by_clarity: dict[tuple[bool, bool], Counter[str]] = defaultdict(Counter)

    def add(self, rounding: str, scale: float, is_fallback: bool) -> None:
        if rounding:
            self._by_clarity[not is_fallback, tells_styles_apart(scale)][rounding] += 1

    def __str__(self) -> str:
        styles = self._by_clarity[max(self._by_clarity)] if self._by_clarity else Counter()
        if len(styles) == 1:
            return next(iter(styles))
        return ", or ".join(f"{name} ({cases:,})" for name, cases in styles.most_common())
