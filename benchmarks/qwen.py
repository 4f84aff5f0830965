"""Qwen3-VL-8B and Qwen3.5-9B, whole, with random weights in bfloat16, against their floors and transformers.

python -m benchmarks.qwen [qwen3-vl-8b] [qwen3.5-9b] [tower] [--no-transformers] [--profile]

The floors are those of `benchmarks.decoder` and `benchmarks.towers`.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import towers
from benchmarks.driver import Driver, free_memory, show_kernels
from benchmarks.floors import BF16, Config, Layer, Model, Rates, measure_rates
from benchmarks.transformers_peer import Peer
from encoder_service.towers.base import load_towers
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions

VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 4096,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
TEXT = {"hidden_size": 4096, "intermediate_size": 12288, "max_position_embeddings": 262144, "rms_norm_eps": 1e-6}
ROPE = {"rope_type": "default", "mrope_interleaved": True}
QWEN3_VL = {
    "num_hidden_layers": 36,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": ROPE | {"rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
QWEN3_5 = {
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": ROPE | {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
}
CONFIGS: dict[str, Config] = {
    "qwen3-vl-8b": {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "text_config": TEXT | QWEN3_VL,
        "vision_config": VISION | {"deepstack_visual_indexes": [8, 16, 24]},
    },
    "qwen3.5-9b": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": TEXT | QWEN3_5,
        "vision_config": VISION,
    },
}
PREPROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 65536, "max_pixels": 16777216}
CACHE_BYTES = 28 << 30
TOWER_GRID = (64, 64)


class Work(NamedTuple):
    kind: str  # "decode" or "prefill"
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.kind}, {self.batch} × {self.length:,}"


WORKS = {
    "qwen3-vl-8b": [Work("decode", 1, 1024), Work("decode", 64, 2048), Work("prefill", 1, 8192)],
    "qwen3.5-9b": [Work("decode", 1, 1024), Work("decode", 32, 1024), Work("prefill", 1, 8192)],
}


class QwenPeer(Peer):
    def __init__(self, config: Config, device: torch.device) -> None:
        kind = getattr(transformers, config["architectures"][0])
        described = kind.config_class(text_config=config["text_config"], vision_config=config["vision_config"])
        described.vocab_size = described.text_config.vocab_size
        with device:
            self._model = kind._from_config(described, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def decode(self, batch: int, length: int) -> float:
        cache = self._forward(1, length).past_key_values
        cache.reorder_cache(torch.zeros(batch, dtype=torch.long))
        return self._seconds(8, batch, 1, cache)


def describe(text: Config) -> Model:
    kinds = text.get("layer_types") or ["full_attention"] * text["num_hidden_layers"]
    return Model([describe_layer(text, kind) for kind in kinds], head=text["vocab_size"] * text["hidden_size"])


def describe_layer(text: Config, kind: str) -> Layer:
    hidden = text["hidden_size"]
    mlp = 3 * hidden * text["intermediate_size"]
    if kind == "linear_attention":
        keys = text["linear_num_key_heads"] * text["linear_key_head_dim"]
        values = text["linear_num_value_heads"] * text["linear_value_head_dim"]
        mixer = hidden * (2 * keys + 3 * values + 2 * text["linear_num_value_heads"])
        return Layer([(mixer + mlp, BF16)], state=values * text["linear_key_head_dim"])
    queries = text["num_attention_heads"] * text["head_dim"]
    kv = 2 * text["num_key_value_heads"] * text["head_dim"]
    gates = queries if "linear_num_key_heads" in text else 0
    return Layer([(hidden * (2 * queries + kv + gates) + mlp, BF16)], cached=BF16 * kv, attended=2 * queries)


def write(name: str, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def measure(driver: Driver, model: Model, rates: Rates, work: Work) -> tuple[float, float]:
    """Seconds, and their floor."""
    if work.kind == "decode":
        seconds, _, lengths = driver.time_decode(work.batch, work.length)
        return seconds, rates.floor(model.bytes_read(lengths, 0))
    seconds, _ = driver.time_prefill(work.batch, work.length)
    return seconds, rates.floor(model.bytes_read([], 0), work.batch * model.prefill_flops(work.length))


def show(title: str, ms: float, floor_ms: float) -> None:
    print(f"| {title} | {ms:.2f} | {floor_ms:.2f} | {ms / floor_ms:.2f} |", flush=True)


def profile(driver: Driver, work: Work) -> None:
    if work.kind == "prefill":
        show_kernels(str(work), lambda: driver.prefill(driver.prompts(work.batch, work.length)), repeats=1)
        return
    with driver.decoding([work.length] * work.batch):
        show_kernels(str(work), driver.step, repeats=4)


def run_decoder(name: str, folder: Path, device: torch.device, rates: Rates, arguments: argparse.Namespace) -> None:
    works = WORKS[name]
    driver = Driver(
        write(name, folder),
        device,
        max_num_seqs=max(work.batch for work in works),
        max_model_len=max(work.length for work in works) + 1024,
        kv_cache_memory_bytes=CACHE_BYTES,
    )
    model = describe(CONFIGS[name]["text_config"])
    floors = {}
    for work in works:
        seconds, floors[work] = measure(driver, model, rates, work)
        show(f"{name}, {work}", seconds * 1e3, floors[work] * 1e3)
    for work in works if arguments.profile else ():
        profile(driver, work)
    del driver
    free_memory()
    if arguments.transformers:
        peer = QwenPeer(CONFIGS[name], device)
        for work, floor in floors.items():
            seconds = getattr(peer, work.kind)(work.batch, work.length)
            show(f"{name}, {work}, transformers", seconds * 1e3, floor * 1e3)


@torch.inference_mode()
def run_tower(folder: Path, device: torch.device, arguments: argparse.Namespace) -> None:
    """Qwen3-VL-8B's, with its three DeepStack mergers. transformers starts from ready patches."""
    checkpoint = Checkpoint(ModelOptions(str(write("qwen3-vl-8b", folder)), load_format="dummy"))
    tower: Any = load_towers(checkpoint, device, torch.bfloat16)["vision"]
    run = partial(tower, towers.pictures([TOWER_GRID], tower.patcher.size))
    num_patches = TOWER_GRID[0] * TOWER_GRID[1]
    ms = towers.gpu_ms(run, 300)
    floor_ms = towers.floor_ms([block for stack in tower.stacks for block in stack.blocks], (num_patches,))
    title = f"qwen3-vl-8b, tower, {num_patches:,} patches"
    show(title, ms, floor_ms)
    if arguments.profile:
        show_kernels("tower", run, repeats=2)
    if arguments.transformers:
        described = transformers.Qwen3VLConfig(vision_config=CONFIGS["qwen3-vl-8b"]["vision_config"]).vision_config
        with device:
            peer = transformers.Qwen3VLVisionModel._from_config(described, dtype=torch.bfloat16)
        patches = towers.random(num_patches, tower.embed.matrix.num_inputs)
        peer_ms = towers.gpu_ms(partial(peer, patches, torch.tensor([(1, *TOWER_GRID)], device=device)))
        show(f"{title}, transformers", peer_ms, floor_ms)


def run(device: torch.device, arguments: argparse.Namespace) -> None:
    rates = measure_rates(device)
    print(f"{rates}\n| Work | ms | Floor, ms | Ratio |")
    for name in arguments.names or [*CONFIGS, "tower"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "tower":
                run_tower(Path(folder), device, arguments)
            else:
                run_decoder(name, Path(folder), device, rates, arguments)
        free_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CONFIGS)}, tower; all by default")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*CONFIGS, "tower"}:
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(torch.cuda.get_device_name())
    run(torch.device("cuda:0"), arguments)


if __name__ == "__main__":
    main()
