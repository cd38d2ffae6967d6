"""libdevice, and the simplest inline PTX, in Triton's interpreter, which has neither."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparsecheck.impls.emulation.provenance import INTERPRETER
from sparsecheck.spec.errors import UnavailableError

_NAMED_ALIKE = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow sin cos tan sinh cosh tanh asin acos atan "
    "atan2 erf erfc floor ceil trunc abs fmod copysign isnan isinf signbit add sub mul div"
)
# By their names in libdevice and in PTX. Each is worked out in float64, and rounded once.
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_ALIKE.split()},
    **dict.fromkeys(("rint", "llrint", "nearbyint"), torch.round),
    **dict.fromkeys(("finite", "isfinite"), torch.isfinite),
    "divide": torch.div,
    "ex2": torch.exp2,
    "exp10": lambda x: 10**x,
    "fma": lambda x, y, z: x * y + z,
    "lg2": torch.log2,
    "mov": torch.clone,
    "rcp": torch.reciprocal,
    "round": lambda x: (x + x.sign() / 2).trunc(),
}
_SYMBOL = re.compile(rf"__nv_(?:fast_)?[fd]??({'|'.join(_FUNCTIONS)})[fd]?(?:_rn)?")
_INSTRUCTION = re.compile(rf"({'|'.join(_FUNCTIONS)})(?:\.approx|\.ftz)*\.f32\s+\$0,\s*\$1;")


def supply_externs() -> None:
    from triton.language import core
    from triton.language.extra import cuda, libdevice
    from triton.runtime import interpreter

    def evaluated(match: re.Match[str] | None, what: str, handles: Any, dtype: Any) -> Any:
        if match is None:
            raise UnavailableError(f"the {INTERPRETER} has no {what}")
        operands = (torch.from_numpy(handle.data.astype(np.float64)) for handle in handles)
        values = _FUNCTIONS[match[1]](*operands).numpy().astype(interpreter._get_np_dtype(dtype))
        return interpreter.TensorHandle(values, dtype.scalar)

    def extern(
        _: Any, name: str, path: str, symbol: str, handles: Any, dtype: Any, *_1: Any
    ) -> Any:
        return evaluated(_SYMBOL.fullmatch(symbol), f"{symbol} of libdevice", handles, dtype)

    def inline(_: Any, ptx: str, constraints: str, handles: Any, dtypes: Any, *_1: Any) -> Any:
        what = f"inline PTX such as {ptx.strip().splitlines()[0]!r}"
        return _Results([evaluated(_INSTRUCTION.fullmatch(ptx.strip()), what, handles, dtypes[0])])

    builder = interpreter.InterpreterBuilder
    builder.create_extern_elementwise, builder.create_inline_asm = extern, inline
    # The compiler takes the bodies of `libdevice` from its back end.
    for name, function in inspect.getmembers(cuda.libdevice, core.is_builtin):
        interpreted = functools.partial(function, _semantic=interpreter.interpreter_semantic)
        for module in (libdevice, cuda.libdevice):
            setattr(module, name, interpreted)
    # Launches here never overlap. Triton makes two modules of this one name.
    for module in (cuda, importlib.import_module(cuda.__name__), cuda.gdc):
        vars(module).update(gdc_wait=lambda: None, gdc_launch_dependents=lambda: None)


class _Results(list[Any]):
    get_result = list.__getitem__
