"""Model folders at the published sizes, for `--load-format dummy`.

Each is a tiny test checkpoint's configs and tokenizer with the sizes changed, and as many decoder layers as asked for.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent.parent / "tests" / "data"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def mimo(folder: Path, num_layers: int) -> Path:
    """MiMo-V2.5. Layer 0 is dense, with full attention; of the others, all with experts, every sixth is full too."""
    _copy(DATA / "mimo-v2.5-tiny" / "checkpoint", folder)
    _change(
        folder / "config.json",
        num_hidden_layers=num_layers,
        hybrid_layer_pattern=[int(i > 0 and i % 6 != 5) for i in range(num_layers)],
        moe_layer_freq=[int(i > 0) for i in range(num_layers)],
        hidden_size=4096,
        vocab_size=152576,
        max_position_embeddings=1048576,
        intermediate_size=16384,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        num_attention_heads=64,
        num_key_value_heads=4,
        head_dim=192,
        v_head_dim=128,
        swa_num_attention_heads=64,
        swa_num_key_value_heads=8,
        swa_head_dim=192,
        swa_v_head_dim=128,
        sliding_window=128,
        sliding_window_size=128,
        attention_projection_layout="fused_qkv",
        quantization_config=BLOCK_FP8,
        vision_config={
            "depth": 28,
            "hidden_size": 1280,
            "intermediate_size": 4608,
            "num_heads": 32,
            "num_key_value_heads": 8,
            "out_hidden_size": 4096,
            "visual_token_window_size": 64,
            "fullatt_block_indexes": [0, 9, 18, 27],
            "vit_window_attn_types": [-1, 0, 0, 0, 0, 1, 1, 1, 1] * 3 + [-1],
        },
        audio_config={
            "audio_channels": 20,
            "audio_segment_size": 6000,
            "input_local_attn_heads": 16,
            "input_local_dim": 1024,
            "input_local_head_dim": 64,
            "input_local_intermediate_size": 4096,
            "input_local_layers": 6,
            "out_hidden_size": 4096,
            "speech_vocab_size": "1280",
        },
        processor_config={
            "audio_channels": 20,
            "audio_segment_size": 6000,
            "image_max_pixels": 8388608,
            "max_frames": 3600,
            "video_max_pixels": 8388608,
            "video_total_max_pixels": 268435456,
        },
    )
    _change(
        folder / "audio_tokenizer" / "config.json",
        d_model=1024,
        encoder_layers=24,
        encoder_attention_heads=16,
        encoder_ffn_dim=4096,
        encoder_attn_window_size=[128, 0],
        num_quantizers=20,
        codebook_size=[1024, 1024, 256] + [128] * 17,
    )
    return folder


def kimi(folder: Path, num_layers: int) -> Path:
    """Kimi K2.5. Layer 0 is dense, and the others have INT4 experts."""
    _copy(DATA / "kimi-k2.5-tiny", folder)
    _change(
        folder / "config.json",
        text_config={
            "num_hidden_layers": num_layers,
            "hidden_size": 7168,
            "vocab_size": 163840,
            "max_position_embeddings": 262144,
            "intermediate_size": 18432,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 384,
            "num_experts_per_tok": 8,
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
        },
        vision_config={
            "init_pos_emb_height": 64,
            "init_pos_emb_width": 64,
            "mm_hidden_size": 1152,
            "text_hidden_size": 7168,
            "vt_hidden_size": 1152,
            "vt_intermediate_size": 4304,
            "vt_num_attention_heads": 16,
            "vt_num_hidden_layers": 27,
        },
    )
    limits = {"in_patch_limit": 16384, "in_patch_limit_each_frame": 4096, "patch_limit_on_one_side": 512}
    _change(folder / "preprocessor_config.json", media_proc_cfg=limits)
    return folder


def one_rank(name: str, folder: Path, num_layers: int, vocab_parts: int = 8) -> Path:
    """One rank's share of MiMo or Kimi under `--tp 8`, as a model of its own."""
    config = MODELS[name](folder, num_layers) / "config.json"
    if name == "mimo":
        heads = {"num_attention_heads": 8, "num_key_value_heads": 1}
        heads |= {f"swa_{key}": value for key, value in heads.items()}
        _change(config, **heads, intermediate_size=2048, moe_intermediate_size=256, vocab_size=152576 // vocab_parts)
    else:
        text = {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 163840 // vocab_parts}
        _change(config, text_config=text | {"intermediate_size": 2304, "moe_intermediate_size": 256})
    return folder


def minimax_m2(folder: Path, num_layers: int) -> Path:
    """MiniMax-M2. Every layer has full attention and FP8 experts."""
    return _minimax(
        folder,
        architectures=["MiniMaxM2ForCausalLM"],
        num_hidden_layers=num_layers,
        hidden_size=3072,
        max_position_embeddings=196608,
        intermediate_size=1536,
        num_local_experts=256,
        num_experts_per_tok=8,
        num_attention_heads=48,
        rms_norm_eps=1e-6,
        rope_theta=5e6,
        quantization_config=BLOCK_FP8,
    )


def minimax_text(folder: Path, num_layers: int) -> Path:
    """MiniMax-Text-01, in bfloat16. Every eighth layer, and here also the last, has softmax attention."""
    return _minimax(
        folder,
        architectures=["MiniMaxText01ForCausalLM"],
        num_hidden_layers=num_layers,
        attn_type_list=[int(i % 8 == 7 or i == num_layers - 1) for i in range(num_layers)],
        hidden_size=6144,
        max_position_embeddings=10240000,
        intermediate_size=9216,
        num_local_experts=32,
        num_experts_per_tok=2,
        num_attention_heads=64,
        rms_norm_eps=1e-5,
        rope_theta=1e7,
        postnorm=True,
        **{f"layernorm_{part}_alpha": 160**0.25 for part in ("full_attention", "linear_attention", "mlp")},
    )


def eagle3(folder: Path, hidden: int) -> Path:
    """A draft for a model this wide, in a Llama's proportions. These sizes are assumed, not a published draft's."""
    folder.mkdir(exist_ok=True)
    config = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 32000}
    config |= {"hidden_size": hidden, "intermediate_size": 3 * hidden, "rms_norm_eps": 1e-5}
    config |= {"num_attention_heads": hidden // 128, "num_key_value_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


MODELS: dict[str, Callable[[Path, int], Path]] = {
    "mimo": mimo,
    "kimi": kimi,
    "minimax-m2": minimax_m2,
    "minimax-text-01": minimax_text,
}


def _minimax(folder: Path, **config: Any) -> Path:
    """No test checkpoint of theirs is in the repository, so they borrow MiMo's tokenizer."""
    folder.mkdir(exist_ok=True)
    for file in (DATA / "mimo-v2.5-tiny" / "checkpoint").glob("tokenizer*"):
        shutil.copy(file, folder)
    shared = {"vocab_size": 200064, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": 64}
    (folder / "config.json").write_text(json.dumps(shared | config))
    return folder


def _copy(source: Path, folder: Path) -> None:
    shutil.copytree(
        source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*", "*.png", "*.mp4")
    )


def _change(path: Path, **changes: Any) -> None:
    config = json.loads(path.read_text())
    for key, value in changes.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(config))
