"""Save the attention inputs and dO of every layer of two trained models.

    pip install transformers==5.17.0
    python ci/save_activations.py activations.npz
    SPARSECHECK_ACTIVATIONS=activations.npz pytest -n auto -m activations

Each layer keeps the KV head with the largest logit, since sharp attention is the hardest to judge.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TOKENS = 320
LOSS_SCALE = 2.0**14  # as training in float16 has it


def layers_of(name: str, text: str) -> list[dict[str, torch.Tensor]]:
    """q and grad_out: [T, group, D]; k and v: [T, 1, D]."""
    calls = []

    def attend(
        module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        attention = torch.nn.functional.scaled_dot_product_attention
        out = attention(q, k, v, is_causal=True, enable_gqa=True)
        out.retain_grad()
        calls.append((q, k, v, out))
        return out.transpose(1, 2), None

    AttentionInterface.register("recorded", attend)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="recorded").float()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS]
    (LOSS_SCALE * model(ids, labels=ids).loss).backward()
    layers = []
    for q, k, v, out in calls:
        q, grad_out = (x[0].detach().unflatten(0, (k.shape[1], -1)) for x in (q, out.grad))
        k, v = (x[0, :, None].detach() for x in (k, v))
        head = (q @ k.mT).tril().abs().flatten(1).amax(1).argmax()
        tensors = {"q": q, "k": k, "v": v, "grad_out": grad_out}
        layers.append({key: x[head].transpose(0, 1) for key, x in tensors.items()})
    return layers


if __name__ == "__main__":
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")[:3000]
    arrays = {
        f"{name.partition('/')[2]}.{number}.{key}": tensor.half().numpy()
        for name in MODELS
        for number, layer in enumerate(layers_of(name, readme))
        for key, tensor in layer.items()
    }
    np.savez_compressed(sys.argv[1], **arrays)
