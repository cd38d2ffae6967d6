"""Watch a whole process, from when it imports the function's module until it exits.

A launcher or a data loader runs this too, so nothing heavy is imported before the first call.
"""

import atexit
import importlib.util
import json
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from sparsecheck.run.runs import FINISHED
from sparsecheck.spec.errors import InputError
from sparsecheck.watching.orders import Orders

if TYPE_CHECKING:
    from sparsecheck.watching.interception import Ending
    from sparsecheck.watching.watcher import Watcher

_ORDERS = "SPARSECHECK_WATCH"


def environment_for(orders: Orders) -> dict[str, str]:
    """In it, every Python process follows the orders."""
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), _ORDERS: json.dumps(asdict(orders))}
    return dict(os.environ) | own


def install() -> None:
    if _ORDERS in os.environ:
        sys.meta_path.insert(0, _Finder(Orders(**json.loads(os.environ[_ORDERS]))))


class _Finder:
    """It leaves finding to the others, and waits for the module and its packages to have run."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._is_file = orders, orders.source.endswith(".py")
        self._module: ModuleType | None = None
        self._running, self._asking = 0, set[str]()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self._orders.source
        if self._is_file:
            may_be_it = name.rpartition(".")[2] in (Path(source).stem, Path(source).parent.name)
        else:
            may_be_it = f"{source}.".startswith(f"{name}.")
        if not may_be_it or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking.remove(name)
        if spec and spec.loader and not isinstance(spec.loader, type):  # a class serves many
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_watch(module: ModuleType) -> None:
            del loader.exec_module
            self._running += 1
            try:
                execute(module)
            finally:
                self._running -= 1
            file = Path(getattr(module, "__file__", None) or "").resolve()
            if self._orders.source in (module.__name__, str(file)):
                self._module = module
            if self._module and not self._running and self in sys.meta_path:
                sys.meta_path.remove(self)
                _Process(self._orders, self._module)

        loader.exec_module = execute_then_watch


class _Process:
    def __init__(self, orders: Orders, module: ModuleType) -> None:
        from sparsecheck.watching.interception import Interception

        self._orders, self._lock = orders, threading.Lock()
        self._watcher: Watcher | None = None
        self._is_over = False
        try:
            self._interception = Interception(module, orders.name, self._observe)
        except InputError as error:
            self._give_up(error)
            return
        self._function = getattr(module, orders.name)
        atexit.register(self._close)

    def _observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Ending | None":
        watcher = self._watcher or self._begin()
        return watcher.observe(args, kwargs) if watcher else None

    def _begin(self) -> "Watcher | None":
        with self._lock:
            if self._watcher is None and not self._is_over:
                began = time.perf_counter()
                from sparsecheck.watching.watcher import Watcher

                try:
                    self._watcher = Watcher(self._orders, self._function, began)
                    self._watcher.start()
                except InputError as error:
                    self._give_up(error)
                # A child that multiprocessing forked exits without running atexit.
                multiprocessing.util.Finalize(None, self._close, exitpriority=0)
            return self._watcher

    def _close(self) -> None:
        watcher = self._begin() if self._interception.traced else self._watcher
        if watcher and not self._is_over:
            self._is_over = True
            watcher.close(FINISHED, self._interception.traced)

    def _give_up(self, error: InputError) -> None:
        """The program goes on unwatched."""
        self._is_over = True
        print(f"sparsecheck: {self._orders.function} is not watched: {error}", file=sys.stderr)
