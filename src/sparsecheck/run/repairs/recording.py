"""Record the value of each expression in a kernel's files, and of the variables beside it."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from sparsecheck.run.repairs.edit import Routine, Span
from sparsecheck.run.repairs.sites import sites_of
from sparsecheck.run.repairs.swapping import swapped
from sparsecheck.run.repairs.values import Kind, Value, value_of

_NAME = "sparsecheck_recorder"


class Visit(NamedTuple):
    value: Value
    scope: dict[str, Value]  # at the start of the statement


Record = dict[ast.AST, list[Visit]]  # of one launch, by the site's node


class Recorder:
    def __init__(self, routines: list[Routine]) -> None:
        self._routines = routines
        self.sites = [site for routine in routines for site in sites_of(routine)]
        self._record: Record = defaultdict(list)
        self._held: dict[int, dict[str, Any]] = defaultdict(dict)
        self._scopes: dict[int, dict[str, Value]] = defaultdict(dict)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patch.object(builtins, _NAME, self, create=True))
            for number, routine in enumerate(self._routines):
                own = {
                    (type(site.node), Span.of(site.node)): place
                    for place, site in enumerate(self.sites)
                    if site.body.routine is routine
                }
                tree = routine.parse()
                _Reporting(number, own).generic_visit(tree)
                stack.enter_context(swapped(routine, tree))
            yield

    def take(self) -> Record:
        record, self._record = self._record, defaultdict(list)
        return dict(record)

    def statement(self, routine: int, variables: dict[str, Any]) -> None:
        saved = getattr(variables.get("ctx"), "__dict__", {})  # by an autograd function
        variables = variables | {f"ctx.{name}": each for name, each in saved.items()}
        held, known = self._held[routine], self._scopes[routine]
        self._held[routine] = variables
        self._scopes[routine] = {
            name: known[name] if name in held and held[name] is each else value_of(each)
            for name, each in variables.items()
        }

    def expression(self, routine: int, site: int, result: Any) -> Any:
        node, scope = self.sites[site].node, self._scopes[routine]
        value = (isinstance(node, ast.Name) and scope.get(node.id)) or value_of(result)
        if value.kind is not Kind.OTHER:
            self._record[node].append(Visit(value, scope))
        return result


class _Reporting(ast.NodeTransformer):
    """Makes each statement report its variables, and each site its value."""

    def __init__(self, routine: int, sites: dict[Any, int]) -> None:
        self._routine, self._sites = routine, sites

    def visit(self, node: ast.AST) -> Any:
        site = self._sites.get((type(node), Span.of(node))) if isinstance(node, ast.expr) else None
        self.generic_visit(node)
        if isinstance(node, ast.stmt):
            variables = ast.Call(ast.Name("locals", ast.Load()), [], [])
            return [ast.Expr(self._call("statement", variables)), node]
        if isinstance(node, ast.expr) and site is not None:
            return self._call("expression", ast.Constant(site), node)
        return node

    def _call(self, method: str, *arguments: ast.expr) -> ast.Call:
        function = ast.Attribute(ast.Name(_NAME, ast.Load()), method, ast.Load())
        return ast.Call(function, [ast.Constant(self._routine), *arguments], [])
