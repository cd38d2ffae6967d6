"""The expressions that an edit may replace, and what can be told of one without running it."""

import ast
import functools
import linecache
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from sparsecheck.run.repairs.edit import Routine

_VALUED = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.IfExp),
)
_COMPUTES_NOTHING = ast.Assert, ast.Raise, ast.JoinedStr, ast.pattern, ast.arguments, ast.ClassDef
_HINTS = "static_assert", "device_assert", "assume", "num_warps", "num_stages", "device"
_LITERAL = re.compile(r"\(-?(\d[\d.e+-]*|float\('.*'\)|True|False|None)\)")


@dataclass(frozen=True, eq=False)
class Body:
    routine: Routine
    tree: ast.FunctionDef

    @functools.cached_property
    def reads(self) -> Counter[str]:
        """Of each of its own variables."""
        names = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        reads = Counter(dict.fromkeys(own | {arg.arg for arg in self.tree.args.args}, 0))
        reads.update(n.id for n in names if n.id in reads and isinstance(n.ctx, ast.Load))
        return reads

    @functools.cached_property
    def unused(self) -> list[str]:
        return sorted(name for name, count in self.reads.items() if not count)

    @functools.cached_property
    def comparisons(self) -> list[str]:
        found = (text(node) for node in ast.walk(self.tree) if isinstance(node, ast.Compare))
        return list(dict.fromkeys(found))


@dataclass(frozen=True, eq=False)
class Site:
    body: Body
    node: ast.expr
    parent: ast.AST

    @property
    def in_kernel(self) -> bool:
        return self.body.routine.is_kernel

    @property
    def text(self) -> str:
        return text(self.node)

    @functools.cached_property
    def words(self) -> Counter[str]:
        return words_in(self.text)

    @property
    def is_literal(self) -> bool:
        """A whole one, and not the 1 of -1."""
        return is_literal(self.node) and not is_literal(self.parent)

    @property
    def is_a_stride(self) -> bool:
        return is_a_stride(self.text) and not isinstance(self.node, ast.BinOp)

    @property
    def is_a_whole_sum(self) -> bool:
        """Adding to one term of a sum is adding to the sum. Nor can a tile's size be added to."""
        is_fixed = name_called(self.parent) in ("arange", "program_id")
        is_a_part = isinstance(self.parent, ast.Attribute | ast.UnaryOp)
        return not (self.is_under(ast.Add, ast.Sub) or is_fixed or is_a_part or self.is_a_stride)

    @property
    def is_on_the_right(self) -> bool:
        return self.node is not getattr(self.parent, "left", self.node)

    @property
    def name(self) -> str:
        """Of the variable or the parameter that it is given to, or else its own."""
        match self.node, self.parent:
            case ast.Name(own), _:
                return own
            case _, ast.Assign([ast.Name(name)]) | ast.keyword(str(name)):
                return name
        return ""

    def is_under(self, *operators: type) -> bool:
        return isinstance(self.parent, ast.BinOp) and isinstance(self.parent.op, operators)


def sites_of(routine: Routine) -> Iterator[Site]:
    body = Body(routine, routine.parse())
    fields = "annotation", "returns", *["slice"] * routine.is_kernel

    def under(parent: ast.AST) -> Iterator[Site]:
        for node in ast.iter_child_nodes(parent):
            is_a_hint = name_called(node) in _HINTS or getattr(node, "arg", None) in _HINTS
            is_a_field = any(node is getattr(parent, field, None) for field in fields)
            if isinstance(node, _COMPUTES_NOTHING) or is_a_hint or is_a_field:
                continue
            is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if isinstance(node, _VALUED) and is_read and node is not getattr(parent, "func", None):
                yield Site(body, node, parent)
            yield from under(node)

    return under(body.tree)


@functools.cache
def products_in(file: str) -> list[tuple[str, str]]:
    """Of two variables, as in `batch * stride_qb`."""
    found = re.findall(r"\b([A-Za-z_]\w*) \* ([A-Za-z_]\w*)", "".join(linecache.getlines(file)))
    return list(dict.fromkeys(found))


@functools.cache
def text(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def words_in(source: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", source))


def name_called(node: ast.AST) -> str:
    """It is "exp" for `tl.exp(x)`, `x.exp()` and `exp(x)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def is_literal(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and bool(_LITERAL.fullmatch(text(node)))


def is_a_stride(source: str) -> bool:
    return "stride" in source.lower()
