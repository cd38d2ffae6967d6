"""Where Triton's interpreter reads a kernel otherwise than its compiler does."""

import ast
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from sparsecheck.impls.emulation.provenance import INTERPRETER, note_fallback

Node = TypeVar("Node", bound=ast.AST)
_FLOATS = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def follow_the_compiler() -> None:
    from triton.runtime import interpreter

    _follow_its_syntax(interpreter)
    _follow_its_types(interpreter)
    _follow_its_arithmetic(interpreter)


def _follow_its_syntax(interpreter: Any) -> None:
    """The interpreter leaves these to Python, which takes any block for true."""
    import triton.language as tl

    def is_block(value: Any) -> bool:
        return isinstance(value, tl.tensor) and value.handle.data.size > 1

    def both(left: Any, right: Callable[[], Any]) -> Any:
        return left & right() if is_block(left) else left and right()

    def either(left: Any, right: Callable[[], Any]) -> Any:
        return left | right() if is_block(left) else left or right()

    def extreme(function: Callable[..., Any], /, *values: Any, **options: Any) -> Any:
        """In Triton's own library, `min` and `max` are its reductions."""
        if function in (min, max) and any(isinstance(value, tl.tensor) for value in values):
            function = functools.partial(getattr(tl, f"{function.__name__}imum"), **options)
            return functools.reduce(function, values)
        return function(*values, **options)

    interpreter.as_compiled = SimpleNamespace(  # a kernel sees that module's names
        And=both,
        Or=either,
        Not=lambda value: value == 0 if is_block(value) else not value,
        extreme=extreme,
    )
    transformer = interpreter.ASTTransformer
    transformer.visit_Module = lambda self, node: self.generic_visit(_AsCompiled().visit(node))


def _follow_its_types(interpreter: Any) -> None:
    import triton.language as tl
    from triton.language.semantic import TritonSemantic

    def cast(self: Any, values: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """A float32 block stands in for one of bfloat16, with its rounding."""
        if not dtype.scalar.is_bf16():
            return cast_as_asked(self, values, dtype, *args, **kwargs)
        note_fallback(INTERPRETER)
        wide = cast_as_asked(self, values, tl.float32, *args, **kwargs)
        rounded = torch.tensor(wide.handle.data).bfloat16().float().numpy()
        return tl.tensor(interpreter.TensorHandle(rounded, tl.float32), wide.type)

    def argument(value: Any) -> Any:
        """A float is a float32 scalar: it has `.to`, and widens what it multiplies."""
        for kind, stored, dtype in ((float, np.float32, tl.float32), (bool, np.bool_, tl.int1)):
            if isinstance(value, kind):
                return tl.tensor(interpreter.TensorHandle(np.array([value], stored), dtype), dtype)
        return other_argument(value)

    cast_as_asked, TritonSemantic.cast = TritonSemantic.cast, cast
    other_argument, interpreter._implicit_cvt = interpreter._implicit_cvt, argument


def _follow_its_arithmetic(interpreter: Any) -> None:
    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        """The interpreter's own loses the carry when it rounds up, and reads an fp8 NaN as 480."""
        if {source.name, target.name} - _FLOATS.keys() or "RTZ" in str(rounding):
            return convert_by_bits(values, source, target, rounding)
        wide = torch.from_numpy(np.array(values)).view(_FLOATS[source.name]).float()
        largest = torch.finfo(_FLOATS[target.name]).max
        saturated = wide.clamp(-largest, largest) if target.is_fp8() else wide
        bits = getattr(torch, f"uint{target.primitive_bitwidth}")
        return saturated.to(_FLOATS[target.name]).view(bits).numpy()

    def all_ones(self: Any, dtype: Any) -> Any:
        """For `~`. The interpreter's own is -1, which numpy refuses as an unsigned number."""
        return interpreter.TensorHandle(~self.get_null_value(dtype).data, dtype.scalar)

    convert_by_bits, interpreter._convert_float = interpreter._convert_float, convert
    builder = interpreter.InterpreterBuilder
    builder.get_all_ones_value = all_ones
    # On a GPU, tl.maximum and tl.minimum drop a NaN unless they are asked to keep it.
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)


class _AsCompiled(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        text, *others = map(ast.unparse, node.values)
        for other in others:
            text = f"as_compiled.{type(node.op).__name__}(({text}), lambda: ({other}))"
        return _expression(text, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Not):
            return _expression(f"as_compiled.Not(({ast.unparse(node.operand)}))", node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.args.insert(0, node.func)
            node.func = _expression("as_compiled.extreme", node.func)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        """Its variable is a tensor, which the interpreter makes of whatever is assigned."""
        self.generic_visit(node)
        if isinstance(node.target, ast.Name) and "static_range" not in ast.unparse(node.iter):
            (assignment,) = ast.parse(f"{node.target.id} = {node.target.id}").body
            node.body.insert(0, _in_place_of(node.target, assignment))
        return node


def _expression(text: str, old: ast.AST) -> ast.expr:
    return _in_place_of(old, ast.parse(text, mode="eval").body)


def _in_place_of(old: ast.AST, new: Node) -> Node:
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
