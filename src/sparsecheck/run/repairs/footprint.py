"""Which lines a kernel runs, and which of its integers and flags take more than one value."""

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from sparsecheck.run.repairs.edit import Edit
from sparsecheck.run.repairs.values import Kind, value_of
from sparsecheck.spec.sites import Line

_Variable = tuple[str, str]  # a function's name, and its own


@dataclass
class Footprint:
    lines: set[Line] = field(default_factory=set)
    values: dict[_Variable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))

    def add(self, other: "Footprint") -> None:
        self.lines |= other.lines
        for variable, contents in other.values.items():
            self.values[variable] |= contents

    def keeps_the_lines_of(self, unedited: "Footprint", edit: Edit) -> bool:
        own = {(edit.routine.file, line) for line in range(edit.span.line, edit.span.end_line + 1)}
        return unedited.lines - own <= self.lines

    def keeps_the_variety_of(self, unedited: "Footprint") -> bool:
        varied = (variable for variable, contents in unedited.values.items() if len(contents) > 1)
        return all(len(self.values[variable]) > 1 for variable in varied)


@contextmanager
def footprint_in(files: Sequence[str]) -> Iterator[Footprint]:
    footprint, latest, settled = Footprint(), dict[_Variable, Any](), set[_Variable]()

    def note(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code.co_filename not in files:
            return None
        if event == "line":
            footprint.lines.add((frame.f_code.co_filename, frame.f_lineno))
        for name, held in frame.f_locals.items():
            variable = frame.f_code.co_name, name
            if variable not in settled and latest.get(variable) is not held:
                latest[variable], value = held, value_of(held)
                if is_counted := value.kind in (Kind.INTEGER, Kind.FLAG):
                    footprint.values[variable] |= {value.content, *["mixed"] * value.is_mixed}
                if not is_counted or len(footprint.values[variable]) > 1:
                    settled.add(variable)
        return note

    earlier = sys.gettrace()
    sys.settrace(note if files else earlier)
    try:
        yield footprint
    finally:
        sys.settrace(earlier)
