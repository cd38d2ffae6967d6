"""The oracle against eager FlexAttention, under attention-gym's masks and mods as they are."""

import pytest
import torch
from attn_gym import masks, mods
from attn_gym.masks.document_mask import length_to_offsets
from attn_gym.masks.vsa import generate_vsa_padding_mask_mod
from torch.nn.attention import flex_attention as flex

from sparsecheck import Case, assert_correct

BATCH, HEADS, KV_HEADS, TOKENS, DIM = 2, 4, 2, 64, 16
RANDOM = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=RANDOM)


def below(limit, *shape):
    return torch.randint(limit, shape, generator=RANDOM)


Q, K, V = (normal(BATCH, TOKENS, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
DOCUMENTS = length_to_offsets([20, 1, 30, 13], "cpu")
EDGES = below(16, BATCH, TOKENS, TOKENS) == 0
TREE = masks.build_tree_ancestor_matrix([-1, *(node // 2 for node in range(TOKENS - 1))], "cpu")
TILE_SIZES = 1 + below(8, 8)

MASKS = {
    "causal": masks.causal_mask,
    "window": masks.generate_sliding_window(9),
    "dilated window": masks.generate_dilated_sliding_window(12, 3),
    "global window": masks.generate_global_sliding_window(4, below(8, TOKENS) == 0),
    "prefix": masks.generate_prefix_lm_mask(21),
    "batchified": masks.batchify_mask_mod(masks.causal_mask, 24),
    "block diffusion": masks.generate_block_diffusion_mask(32, 4),
    "documents": masks.generate_doc_mask_mod(masks.generate_sliding_window(9), DOCUMENTS),
    "causal documents": masks.generate_packed_causal_doc_mask_mod(DOCUMENTS),
    "shared prefix": masks.generate_shared_prefix_mask_mod(DOCUMENTS, torch.tensor([0, 0, 0, 3])),
    "flamingo": masks.generate_vision_cross_attention_mask_mod(
        torch.tensor([[5, 30], [25, 60]]), 32
    ),
    "tree": masks.generate_jetspec_tree_causal_mask_mod(0, TREE),
    "draft blocks": masks.generate_jetspec_training_mask_mod(16, 8),
    "natten": masks.generate_natten(8, 8, 3, 5),
    "tiled natten": masks.generate_tiled_natten(8, 8, 3, 3, 4, 2),
    "morton natten": masks.generate_morton_natten(8, 8, 3, 3),
    "sliding tiles 2d": masks.generate_sta_mask_mod_2d((6, 10), (6, 6), (2, 2), 4),
    "sliding tiles 3d": masks.generate_sta_mask_mod_3d((4, 4, 4), (2, 2, 4), (2, 2, 2)),
    "spatial head": masks.generate_spatial_head_mask_mod(4, 6, 10, attn_sink=True, round_width=8),
    "temporal head": masks.generate_temporal_head_mask_mod(4, 6, 10),
    "top tiles": masks.generate_vsa_mask_mod(below(8, BATCH, HEADS, 8, 3), 8, TILE_SIZES),
    "padded tiles": generate_vsa_padding_mask_mod(TILE_SIZES, 8),
}
MODS = {
    "alibi": mods.generate_alibi_bias(HEADS),
    "softcap": mods.generate_tanh_softcap(2),
    "approximate softcap": mods.generate_tanh_softcap(2, approx=True),
    "activation": mods.generate_activation_score_mod(),
    "sandwich": mods.generate_sandwich_bias(HEADS, TOKENS),
    "rope": mods.generate_mla_rope_score_mod(
        normal(BATCH, HEADS, TOKENS, 8), normal(BATCH, 1, TOKENS, 8), HEADS, scale=0.3
    ),
    "graph distances": mods.generate_graphormer_spatial_bias(
        normal(HEADS, 5), mods.shortest_path_distances(EDGES, 3)
    ),
    "graph edges": mods.generate_graphormer_edge_bias(
        normal(HEADS, 3, 4), *mods.shortest_path_edge_types(EDGES, below(4, *EDGES.shape), 3)
    ),
}
THEIRS = {name: {"mask_mod": mask} for name, mask in MASKS.items()}
THEIRS |= {name: {"score_mod": mod} for name, mod in MODS.items()}
THEIRS["rope in documents"] = THEIRS["rope"] | THEIRS["documents"]

# For each: our own arguments, and the mods that mean the same. Their window leaves the query out.
SLOPES = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)
TWINS = {
    "causal": ({"causal": True}, THEIRS["causal"]),
    "window": ({"causal": True, "window": 10}, THEIRS["window"]),
    "chunk": ({"causal": True, "chunk": 24}, THEIRS["batchified"]),
    "tree": ({"tree_mask": TREE.expand(BATCH, -1, -1)}, THEIRS["tree"]),
    "variable blocks": (
        {"block_lengths": TILE_SIZES.expand(BATCH, -1), "block_size": 8},
        THEIRS["padded tiles"],
    ),
    "softcap": ({"softcap": 2}, THEIRS["softcap"]),
    "alibi": ({"causal": True, "alibi_slopes": SLOPES}, THEIRS["alibi"] | THEIRS["causal"]),
}


@pytest.fixture(autouse=True)
def without_tracing(monkeypatch):
    """Even eager flex traces each new mod first, which takes far longer than running it."""
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def by_flex(mask_mod=None, score_mod=None):
    mask = mask_mod and flex.create_block_mask(mask_mod, BATCH, HEADS, TOKENS, TOKENS, "cpu")
    inputs = (tensor.transpose(1, 2) for tensor in (Q, K, V))
    out, more = flex.flex_attention(
        *inputs, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
    )
    return {"out": out.transpose(1, 2), "lse": more.lse.transpose(1, 2)}


def case_with(causal=False, **features):
    return Case.of("attention", q=Q, k=K, v=V, causal=causal, **features)


def assert_refused(case, results):
    for name, tensor in results.items():
        with pytest.raises(AssertionError, match="disagrees with the float64 oracle"):
            assert_correct(case, **{name: tensor})


@pytest.mark.parametrize("name", THEIRS)
def test_flex_is_right_with_the_mod_and_wrong_without(name):
    case = case_with(**THEIRS[name])
    assert_correct(case, **by_flex(**THEIRS[name]))
    assert_refused(case, by_flex())


@pytest.mark.parametrize("name", TWINS)
def test_our_own_feature_means_what_theirs_does(name):
    ours, theirs = TWINS[name]
    assert_correct(case_with(**ours), **by_flex(**theirs))


@pytest.mark.parametrize(
    ("name", "near_miss"),
    [
        ("window", {"window": 9}),
        ("softcap", {"softcap": 2.01}),
        ("alibi", {"alibi_slopes": 1.01 * SLOPES}),
    ],
)
def test_a_slightly_different_setting_is_refused(name, near_miss):
    ours, theirs = TWINS[name]
    assert_refused(case_with(**ours | near_miss), by_flex(**theirs))


def test_one_pair_too_few_is_refused():
    def but_one(b, h, q_idx, kv_idx):
        is_lost = (b == 1) & (h == 3) & (q_idx == 50) & (kv_idx == 45)
        return MASKS["documents"](b, h, q_idx, kv_idx) & ~is_lost

    assert_refused(case_with(**THEIRS["documents"]), by_flex(but_one))
