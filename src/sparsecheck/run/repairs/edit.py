"""One changed expression in a kernel's source. The file itself is never written."""

import ast
import linecache
from pathlib import Path
from typing import NamedTuple

from sparsecheck.properties.faults import Cause

_MOST_SHOWN = 70  # characters, unless the changed expression alone has more


class Span(NamedTuple):
    """As `ast` counts: lines from 1, and columns in bytes from 0."""

    line: int
    column: int
    end_line: int
    end_column: int

    @classmethod
    def of(cls, node: ast.expr | ast.stmt) -> "Span":
        return cls(node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)


class Routine(NamedTuple):
    """A function or a method."""

    file: str
    span: Span  # from its `def`
    is_kernel: bool

    def parse(self, edit: "Edit | None" = None) -> ast.FunctionDef:
        """Every node keeps its line."""
        lines = [line.encode() for line in linecache.getlines(self.file)[: self.span.end_line]]
        if edit and not edit.is_everywhere:
            first, column, last, end_column = edit.span
            new = f"({edit.new}{chr(10) * (last - first)})".encode()
            lines[first - 1 : last] = [lines[first - 1][:column], new, lines[last - 1][end_column:]]
        opening = b"if 1:" if self.span.column else b""  # a method is indented
        tree = ast.parse(
            b"".join([opening, b"\n" * (self.span.line - 1), *lines[self.span.line - 1 :]])
        )
        if edit and edit.is_everywhere:
            _Replacing(edit).visit(tree)
        return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


class Edit(NamedTuple):
    routine: Routine
    span: Span
    new: str
    variable: str = ""  # that it does away with, if the span is one
    is_everywhere: bool = False  # at every read of that variable

    @property
    def place(self) -> str:
        first, last = self.span.line, self.span.end_line
        return f"{Path(self.routine.file).name}:{first}{f'-{last}' * (last > first)}"

    @property
    def cause(self) -> Cause:
        old, new = _shown(self.routine.parse(), self.routine.parse(self))
        return Cause(self.place, f"{self.place} has `{old}`, and passes with `{new}`")


class _Replacing(ast.NodeTransformer):
    def __init__(self, edit: Edit) -> None:
        self._edit = edit

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = node.id == self._edit.variable and isinstance(node.ctx, ast.Load)
        return ast.parse(self._edit.new, mode="eval").body if is_read else node


def _shown(old: ast.AST, new: ast.AST) -> tuple[str, str]:
    """The widest part round the change that is short enough to quote."""
    texts = ast.unparse(old), ast.unparse(new)
    if len(texts[0]) <= _MOST_SHOWN and "\n" not in texts[0]:
        return texts
    olds, news = (list(ast.iter_child_nodes(node)) for node in (old, new))
    if type(old) is not type(new) or len(olds) != len(news):
        return texts
    changed = [(a, b) for a, b in zip(olds, news, strict=True) if ast.dump(a) != ast.dump(b)]
    is_inside = len(changed) == 1 and not isinstance(changed[0][0], ast.operator | ast.cmpop)
    return _shown(*changed[0]) if is_inside else texts
