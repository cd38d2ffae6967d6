"""Where Triton's interpreter reads a kernel otherwise than its compiler does."""

import ast
from collections.abc import Callable
from typing import Any, TypeVar

from sparsecheck.impls.emulation.provenance import INTERPRETER, note_fallback

Node = TypeVar("Node", bound=ast.AST)


def follow_the_compiler() -> None:
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    def by_element(is_and: bool, left: Any, right: Callable[[], Any]) -> Any:
        """The interpreter takes any block for true."""
        if isinstance(left, tl.tensor) and left.handle.data.size > 1:
            return left & right() if is_and else left | right()
        return (left and right()) if is_and else (left or right())

    def cast(self: Any, values: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if dtype.scalar.is_bf16():
            note_fallback(INTERPRETER)
            dtype = tl.float32
        return cast_as_asked(self, values, dtype, *args, **kwargs)

    cast_as_asked, TritonSemantic.cast = TritonSemantic.cast, cast
    interpreter.sparsecheck_by_element = by_element  # a kernel sees that module's names
    transformer = interpreter.ASTTransformer
    transformer.visit_Module = lambda self, node: self.generic_visit(_AsCompiled().visit(node))


class _AsCompiled(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        text, *others = map(ast.unparse, node.values)
        is_and = isinstance(node.op, ast.And)
        for other in others:
            text = f"sparsecheck_by_element({is_and}, ({text}), lambda: ({other}))"
        return _in_place_of(node, ast.parse(text, mode="eval").body)

    def visit_For(self, node: ast.For) -> ast.AST:
        """Its variable is a tensor, which the interpreter makes of whatever is assigned."""
        self.generic_visit(node)
        if isinstance(node.target, ast.Name) and "static_range" not in ast.unparse(node.iter):
            (assignment,) = ast.parse(f"{node.target.id} = {node.target.id}").body
            node.body.insert(0, _in_place_of(node.target, assignment))
        return node


def _in_place_of(old: ast.AST, new: Node) -> Node:
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
