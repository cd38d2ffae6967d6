"""Find the functions of an interpreted Triton kernel, and run them with other code for a while."""

import ast
import functools
import gc
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import FrameSummary
from types import CodeType, FunctionType

from sparsecheck.run.repairs.edit import Routine, Span
from sparsecheck.spec.places import is_library


def kernel_files() -> list[str]:
    """Those of the Triton functions that have run in this process."""
    from triton.runtime.interpreter import InterpretedFunction

    files = {function.__code__.co_filename for function in InterpretedFunction.rewritten_fn}
    return sorted(filter(_is_editable, files))


@functools.cache
def _is_editable(file: str) -> bool:
    return not is_library(FrameSummary(file, 0, ""))


@functools.cache
def functions_of(file: str) -> dict[Routine, FunctionType]:
    """But for closures. For a kernel it is the function that the interpreter has made of it."""
    from triton.runtime.interpreter import InterpretedFunction

    alive = gc.get_objects()
    plain = {
        each.__code__.co_firstlineno: each
        for each in alive
        if type(each) is FunctionType
        and each.__code__.co_filename == file
        and not each.__code__.co_freevars
        and "<" not in each.__code__.co_qualname
    }
    kernels = {
        each.fn.__code__.co_firstlineno: each.rewrite()
        for each in alive
        if type(each) is InterpretedFunction and each.fn.__code__.co_filename == file
    }
    functions = {}
    for node in _definitions(ast.parse("".join(linecache.getlines(file)))):
        # Its code is known by the line of its first decorator.
        top = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        if function := kernels.get(top) or plain.get(top):
            functions[Routine(file, Span.of(node), top in kernels)] = function
    return functions


def _definitions(tree: ast.AST) -> Iterator[ast.FunctionDef]:
    for node in ast.iter_child_nodes(tree):
        yield from [node] if isinstance(node, ast.FunctionDef) else _definitions(node)


@contextmanager
def swapped(routine: Routine, tree: ast.FunctionDef) -> Iterator[None]:
    from triton.runtime.interpreter import FunctionRewriter

    module = ast.Module([tree], [])
    if routine.is_kernel:
        module = FunctionRewriter.ast_transformer.visit(module)
    constants = compile(ast.fix_missing_locations(module), routine.file, "exec").co_consts
    code = next(c for c in constants if isinstance(c, CodeType) and c.co_name == tree.name)
    function = functions_of(routine.file)[routine]
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original
