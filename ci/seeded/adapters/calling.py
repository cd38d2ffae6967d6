"""Ways to call public code that expects its own folder, or a GPU."""

import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.overrides import TorchFunctionMode

import sparsecheck


def deepseek_example(name: str) -> ModuleType:
    """TileLang's examples import their neighbours, so they need their folder on the path."""
    spec = importlib.util.find_spec(f"examples.deepseek_v32.{name}")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"examples.deepseek_v32.{name}")
    return sparsecheck.import_file(spec.origin)


class Replacing(TorchFunctionMode):
    """Replaces one value of a keyword in every call of a torch function."""

    def __init__(self, keyword: str, old: object, new: object) -> None:
        super().__init__()
        self.keyword, self.old, self.new = keyword, old, new

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get(self.keyword) == self.old:
            kwargs = kwargs | {self.keyword: self.new}
        return func(*args, **kwargs)
