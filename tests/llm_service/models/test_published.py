"""The publishers' configs on the meta device, against listings of the real files. Every number here is theirs."""

import math
import re

import pytest
import torch

from encoder_service.towers.base import load_towers
from llm_service.models.drafts.mtp import load_mtp
from llm_service.models.layers.state import PagedState, RecurrentState
from llm_service.models.load import load_decoder
from llm_service.parallel.group import Group
from llm_service.parallel.ranks import Ranks
from modeling.loading.outline import Outline
from modeling.options import ModelOptions

META = torch.device("meta")
CONFIGS = {
    "flash": "mimo-v2-flash/config.json",
    "v2.5": "mimo-v2.5/config.json",
    "pro": "mimo-v2.5-pro/config.json",
    "m2": "minimax-m2/config.json",
    "m1": "minimax-text-01/sibling_m1_config.json",
    "kimi": "kimi-k2.5/config.json",
    "nvfp4": "kimi-k2.5/nvfp4_config.json",
}


def under(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def plain(rows, columns):
    return {"weight": (rows, columns)}


def fp8(rows, columns, scale_rows=None):
    return plain(rows, columns) | {"weight_scale_inv": (scale_rows or rows // 128, columns // 128)}


def int4(rows, columns):
    return {"weight_packed": (rows, columns // 8), "weight_scale": (rows, columns // 32), "weight_shape": (2,)}


def nvfp4(rows, columns):
    return {"weight": (rows, columns // 2), "weight_scale": (rows, columns // 16), "weight_scale_2": ()}


def mlp(kind, hidden, width, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = names
    return under(gate, kind(width, hidden)) | under(up, kind(width, hidden)) | under(down, kind(hidden, width))


def experts(count, hidden, one):
    each = {f"experts.{expert}.{name}": shape for expert in range(count) for name, shape in one.items()}
    return each | {"gate.weight": (count, hidden)}


def matrices(prefix, **kinds):
    return {f"{prefix}.{name}.{part}": shape for name, parts in kinds.items() for part, shape in parts.items()}


def frame(vocab, hidden, layers):
    tensors = {"model.embed_tokens.weight": (vocab, hidden), "lm_head.weight": (vocab, hidden)}
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for index, layer in enumerate(layers):
        tensors |= under(f"model.layers.{index}", layer | norms)
    return tensors | {"model.norm.weight": (hidden,)}


def mimo(name):
    hidden, heads, count = (6144, 128, 384) if name == "pro" else (4096, 64, 256)
    full = [0, 7, 15, 23, 31, 39, 47, 55, 62, 69] if name == "pro" else [0, 5, 11, 17, 23, 29, 35, 41, 47]
    routed = experts(count, hidden, mlp(fp8, hidden, 2048)) | {"gate.e_score_correction_bias": (count,)}
    projections = {  # of a full layer, and of a sliding one
        "pro": [{"qkv_proj": fp8(27136, 6144, 216)}] * 2,
        "v2.5": [{"qkv_proj": fp8(13568, 4096, 108)}, {"qkv_proj": fp8(14848, 4096, 116)}],
        "flash": [
            {"q_proj": fp8(12288, 4096, 96), "k_proj": fp8(768, 4096, 8), "v_proj": fp8(512, 4096, 4)},
            {"q_proj": fp8(12288, 4096, 96), "k_proj": fp8(1536, 4096, 12), "v_proj": fp8(1024, 4096, 8)},
        ],
    }[name]
    layers = [
        matrices("self_attn", **projections[index not in full], o_proj=plain(hidden, 128 * heads))
        | ({} if index in full else {"self_attn.attention_sink_bias": (heads,)})
        | under("mlp", routed if index else mlp(fp8, hidden, 16384))
        for index in range(full[-1] + 1)
    ]
    draft = {key: shape for key, shape in layers[1].items() if key.startswith("self_attn")}
    draft |= under("mlp", mlp(fp8, hidden, 16384)) | {"eh_proj.weight": (hidden, 2 * hidden)}
    norms = ("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm")
    draft |= {f"{norm}.weight": (hidden,) for norm in norms}
    drafts = {f"{index}.{key}": shape for index in range(3) for key, shape in draft.items()}
    return frame(152_576, hidden, layers) | under("model.mtp.layers", drafts)


def m2(name):
    kv = fp8(1024, 3072)
    layer = matrices("self_attn", q_proj=fp8(6144, 3072), k_proj=kv, v_proj=kv, o_proj=fp8(3072, 6144))
    layer |= {"self_attn.q_norm.weight": (6144,), "self_attn.k_norm.weight": (1024,)}
    routed = experts(256, 3072, mlp(fp8, 3072, 1536, ("w1", "w3", "w2"))) | {"e_score_correction_bias": (256,)}
    return frame(200_064, 3072, [layer | under("block_sparse_moe", routed)] * 62)


def m1(name):
    inner, out, kv = plain(8192, 6144), plain(6144, 8192), plain(1024, 6144)
    lightning = matrices("self_attn", qkv_proj=plain(24576, 6144), output_gate=inner, out_proj=out)
    lightning["self_attn.norm.weight"] = (8192,)
    softmax = matrices("self_attn", q_proj=inner, k_proj=kv, v_proj=kv, o_proj=out)
    routed = under("block_sparse_moe", experts(32, 6144, mlp(plain, 6144, 9216, ("w1", "w3", "w2"))))
    return frame(200_064, 6144, [(softmax if index % 8 == 7 else lightning) | routed for index in range(80)])


def kimi(name):
    packed, other = (nvfp4, nvfp4) if name == "nvfp4" else (int4, plain)
    attention = matrices("self_attn", q_a_proj=plain(1536, 7168), q_b_proj=plain(12288, 1536), o_proj=plain(7168, 8192))
    attention |= matrices("self_attn", kv_a_proj_with_mqa=plain(576, 7168), kv_b_proj=plain(16384, 512))
    attention |= {"self_attn.q_a_layernorm.weight": (1536,), "self_attn.kv_a_layernorm.weight": (512,)}
    routed = experts(384, 7168, mlp(packed, 7168, 2048)) | {"gate.e_score_correction_bias": (384,)}
    routed |= under("shared_experts", mlp(other, 7168, 2048))
    layers = [attention | under("mlp", mlp(other, 7168, 18432)), *[attention | under("mlp", routed)] * 60]
    return under("language_model", frame(163_840, 7168, layers))


TENSORS = {"flash": mimo, "v2.5": mimo, "pro": mimo, "m2": m2, "m1": m1, "kimi": kimi, "nvfp4": kimi}
# In bfloat16: a token in the full layers, a token in the sliding ones, and a request's recurrent state.
CACHE_BYTES = dict.fromkeys(["flash", "v2.5"], (23_040, 199_680, 0)) | dict.fromkeys(["kimi", "nvfp4"], (70_272, 0, 0))
CACHE_BYTES |= {"pro": (51_200, 307_200, 0), "m2": (253_952, 0, 0), "m1": (40_960, 0, 280 << 20)}


@pytest.fixture
def outline(name, reference, tmp_path):
    config = reference / "models/published" / CONFIGS[name]
    for file in config.parent.iterdir():
        if file.name != "config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").symlink_to(config)
    return Outline(ModelOptions(str(tmp_path)))


def build(outline, rank=0, tp=1):
    model = load_decoder(outline, Ranks(META, tp=Group(rank, tp)), torch.bfloat16)
    if outline.family.name == "mimo":
        load_mtp(outline, model, 3)
    return model, outline.take_listing(model.sizes.num_experts)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_decoder_expects_the_published_tensors(outline, name):
    expected = TENSORS[name](name)
    for tp in (8, 4, 1):
        model, listing = build(outline, tp - 1, tp)
        assert not listing.shapes.items() ^ expected.items()
    paged = [state for state in model.states if isinstance(state, PagedState)]
    found = [sum(state.bytes_per_token(torch.bfloat16) for state in paged if state.window == w) for w in (None, 128)]
    found.append(sum(state.bytes_per_slot for state in model.states if isinstance(state, RecurrentState)))
    assert tuple(found) == CACHE_BYTES[name]
    if name == "pro":
        assert (len(listing.shapes), listing.num_elements) == (159_581, 1_023_244_718_976)
    if name == "m2":
        assert (len(listing.shapes), listing.num_elements) == (96_103, 228_703_644_928)
    if name == "m1":
        assert listing.num_elements == 456_089_655_296
    if name == "kimi":
        load_towers(outline, META, torch.bfloat16)
        assert len(listing.shapes) + len(outline.take_listing().shapes) == 208_550


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("pro", {}),
        ("kimi", {"vision_tower": 417, "mm_projector": 54}),
        (
            "v2.5",
            {
                "visual": 729,
                "audio_encoder": 235,
                "speech_embeddings": 26,
                r"encoder\.(?!quant)": 308,
                "encoder.quant": 5,
            },
        ),
    ],
)
def test_the_towers_have_the_published_parameters(outline, name, millions):
    load_towers(outline, META, torch.bfloat16)
    shapes = outline.take_listing().shapes
    parts = {start: [shapes.pop(key) for key in list(shapes) if re.match(start, key)] for start in millions}
    assert {start: round(sum(map(math.prod, part)) / 1e6) for start, part in parts.items()} == millions
    assert not shapes
