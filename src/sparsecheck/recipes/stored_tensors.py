"""A case made of someone's own tensors, as a recipe that carries them. Nothing is pickled."""

import base64
import io
import zipfile
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.operator_domains import has_key
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.axes import PARAMETERS
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, require_choice
from sparsecheck.spec.lay_out import keys_of, lay_out
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.mods import Mod, name_of
from sparsecheck.spec.quantized import FP8
from sparsecheck.spec.styles import Rounding

_UNNAMED = "unnamed:function"


def arguments_of(case: Case) -> dict[str, Any]:
    """For `Case.of`, without a batch axis where the operator can do without."""
    return lay_out(case.laid_out(tokens="packed") if _may_be_packed(case.op) else case)


def recipe_holding(case: Case) -> Recipe:
    """The recipe has the case's settings, and an archive has its tensors, without a batch axis."""
    arguments = arguments_of(case)
    for mod in (each for each in arguments.values() if isinstance(each, Mod)):
        name_of(mod.argument, mod.given)  # a file cannot hold a function that has none
    tensors = {name: a for name, a in arguments.items() if name in PARAMETERS[case.op].tensors}
    np.savez_compressed(archive := io.BytesIO(), **tensors)
    return replace(recipe_describing(case), tensors=base64.b64encode(archive.getvalue()).decode())


def recipe_describing(case: Case) -> Recipe:
    """All but its tensors."""
    problem, layout, keys, blocks = case.problem, case.layout, keys_of(case), case.visited_blocks()
    counts = blocks.counts
    kind = "none" if counts is None else "tensor" if isinstance(counts, np.ndarray) else "int"
    encoding = Encoding(
        layout=layout.tokens, width=max(1, blocks.width), counts=kind, strided=layout.strided
    )
    if has_key(case.op, "cache"):
        encoding = replace(
            encoding,
            cache=layout.cache.kind if layout.cache else "none",
            blocks_as="mask" if layout.as_mask else "indices",
            splits=layout.splits,
            page_size=layout.cache.page_size if layout.cache else encoding.page_size,
        )
    values = {name: keys.pop(name) for name in case.operator.keys}
    values |= {name: x.name or _UNNAMED for name, x in values.items() if isinstance(x, Mod)}
    options = tuple((name, value) for name, value in values.items() if value is not None)
    if not case.operator.has_logits:
        keys["scale"] = None
    return Recipe(
        **keys,
        op=case.op,
        dtype=problem.dtype,
        q_lens=problem.q_lens,
        k_lens=problem.k_lens,
        grad_values="normal" if case.has_gradients else None,
        encoding=encoding,
        conventions=case.conventions,
        knobs=tuple(case.knobs.items()),
        options=options,
        rounding=str(case.rounding),
    )


def case_held_by(recipe: Recipe) -> Case:
    parameters, encoding = PARAMETERS[recipe.op], recipe.encoding
    fp8 = recipe.option("fp8")
    settings = {
        **{name: recipe.option(name) for name in recipe.operator.keys},
        **{name: getattr(recipe, name) for name in ("dtype", "block_size", "value_dim", "causal")},
        "scale": recipe.effective_scale,
        "lookahead": None if recipe.causal else recipe.option("lookahead"),
        "cu_seqlens": np.cumsum([0, *recipe.q_lens]),
        "cu_seqlens_k": None if recipe.has_cache else np.cumsum([0, *recipe.k_lens]),
        "kv_dtype": FP8 if fp8 else None,
        "scale_group": fp8 if isinstance(fp8, int) else None,
        "query_block": recipe.block_size if recipe.operator.per_query_block else 1,
        "left_padded": encoding.cache == "left",
        "num_splits": encoding.splits,
    }
    arguments = {n: settings[n] for n in parameters.names if n not in parameters.tensors}
    for name, array in _unpacked(recipe.tensors or "").items():
        require_choice("a stored tensor", name, parameters.tensors)
        arguments[name] = array
    if not recipe.grad_values:
        arguments |= dict.fromkeys(arguments.keys() & {"grad_out", "grad_lse"})
    case = Case.of(recipe.op, conventions=recipe.conventions, **arguments)
    case = case.laid_out(tokens=encoding.layout, strided=encoding.strided)
    return replace(case, knobs=dict(recipe.knobs), rounding=Rounding.parse(recipe.rounding))


def _may_be_packed(op: str) -> bool:
    return "cu_seqlens" in PARAMETERS[op].optional


def _unpacked(text: str) -> dict[str, Any]:
    try:
        with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as file:
            size = sum(member.file_size for member in file.zip.infolist())
            if shortfall := memory_shortfall("the case", 16 * size):
                raise MemoryError(shortfall)
            return {name: array if array.ndim else array.item() for name, array in file.items()}
    except MemoryError as error:
        raise InputError(str(error)) from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"tensors is damaged ({error}); expected a base64 .npz archive") from None
