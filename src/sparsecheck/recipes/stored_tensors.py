"""A case made of someone's own tensors, as a recipe that carries them. Nothing is pickled."""

import base64
import io
import zipfile
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from sparsecheck.recipes.encoding import Encoding
from sparsecheck.recipes.recipe import Recipe
from sparsecheck.spec.case import Case
from sparsecheck.spec.errors import InputError, invalid
from sparsecheck.spec.memory import memory_shortfall
from sparsecheck.spec.selection import Selection
from sparsecheck.spec.styles import Rounding


def recipe_holding(case: Case) -> Recipe:
    arrays: dict[str, Any] = {"q": case.q, "k": case.k, "v": case.v, "grad_out": case.grad_out}
    arrays |= {"block_indices": case.selection.indices, "block_counts": case.selection.counts}
    arrays |= case.extras
    archive = io.BytesIO()
    np.savez_compressed(archive, **{name: a for name, a in arrays.items() if a is not None})
    recipe = recipe_describing(case)
    if recipe.cache != case.cache:
        raise invalid("the case's cache", case.cache, "none: a case file cannot hold a given one")
    return replace(recipe, tensors=base64.b64encode(archive.getvalue()).decode())


def recipe_describing(case: Case) -> Recipe:
    """All but its tensors."""
    counts = case.selection.counts
    kind = "none" if counts is None else "tensor" if isinstance(counts, np.ndarray) else "int"
    options = {name: value for name, value in case.options.items() if value is not None}
    if "sinks" in case.extras:
        options.setdefault("sinks", "normal")
    if case.operator.is_latent:
        options["rope_dim"] = case.head_dim - case.value_dim or "none"
    return Recipe(
        op=case.op,
        dtype=case.dtype,
        head_dim=case.head_dim,
        value_dim=case.value_dim,
        group=case.group,
        kv_heads=case.kv_heads,
        block_size=int(case.selection.block_size),
        q_lens=case.q_lens,
        k_lens=case.k_lens,
        causal=case.causal,
        scale=case.scale,
        grad_values=None if case.grad_out is None else "normal",
        encoding=Encoding(
            layout=case.layout, width=max(1, case.width), counts=kind, strided=case.strided
        ),
        conventions=case.conventions,
        knobs=tuple(case.knobs.items()),
        options=tuple(options.items()),
        rounding=str(case.rounding),
    )


def case_held_by(recipe: Recipe) -> Case:
    try:
        with np.load(
            io.BytesIO(base64.b64decode(recipe.tensors or "")), allow_pickle=False
        ) as file:
            unpacked = sum(member.file_size for member in file.zip.infolist())
            if shortfall := memory_shortfall("the case", 16 * unpacked):
                raise MemoryError(shortfall)
            q, k, v, indices = (file[name] for name in ("q", "k", "v", "block_indices"))
            grad_out = file["grad_out"] if recipe.grad_values else None
            counts = file.get("block_counts")
            extras = {name: file[name] for name in recipe.operator.inputs if name in file}
    except MemoryError as error:
        raise InputError(str(error)) from None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"tensors is damaged ({error}); expected a base64 .npz archive") from None
    if counts is not None and counts.ndim == 0:
        counts = int(counts)
    return Case(
        q=q,
        k=k,
        v=v,
        grad_out=grad_out,
        selection=Selection(indices, recipe.block_size, counts),
        q_lens=recipe.q_lens,
        k_lens=recipe.k_lens,
        dtype=recipe.dtype,
        scale=recipe.effective_scale,
        causal=recipe.causal,
        conventions=recipe.conventions,
        op=recipe.op,
        extras=extras,
        options={name: recipe.option(name) for name in recipe.operator.options},
        cache=recipe.cache,
        layout=recipe.encoding.layout,
        strided=recipe.encoding.strided,
        knobs=dict(recipe.knobs),
        rounding=Rounding.parse(recipe.rounding),
    )
