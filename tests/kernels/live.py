"""A tiny model, and attention functions for it. As a script, it trains for three steps."""

import os
import sys

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


def ignores_scale(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal)


def eager(query, key, value, is_causal=False, scale=None):
    logits = (scale or query.shape[-1] ** -0.5) * query @ key.mT
    is_later = torch.ones(logits.shape[-2:], dtype=torch.bool, device=query.device).triu(1)
    return logits.masked_fill(is_later & is_causal, -torch.inf).softmax(-1) @ value


def masks_finitely(query, key, value, attn_mask=None, is_causal=False, scale=None):
    added = torch.where(attn_mask, 0.0, -1e30)
    return scaled_dot_product_attention(query, key, value, added, is_causal=is_causal, scale=scale)


def detaches_keys(query, key, value, is_causal=False, scale=None):
    return eager(query, key.detach(), value, is_causal, scale)


def fails_on_large_values(query, key, value, is_causal=False, scale=None):
    """Generated values never show it."""
    return eager(query, key, value.clamp(max=1e4), is_causal, scale)


class Attention(nn.Module):
    def __init__(self, function, scale):
        super().__init__()
        self.function, self.scale, self.qkv = function, scale, nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        out = self.function(q, k, v, is_causal=True, scale=self.scale)
        return x + (out + q * v).transpose(1, 2).flatten(2)  # q and v have another user


class Model(nn.Module):
    """Only layer 1 has a scale of its own."""

    def __init__(self, function=None, call=lambda layer, x: layer(x)):
        super().__init__()
        function = function or scaled_dot_product_attention
        self.layers = nn.ModuleList(Attention(function, scale) for scale in (None, 0.7, None))
        self.call = call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x.float().square().mean()


def train(name):
    """With a function of this file, which is imported as any model's is."""
    import live

    torch.manual_seed(0)
    model = Model(getattr(live, name))
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        model(torch.randn(2, 24, 32)).backward()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1])
