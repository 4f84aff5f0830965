"""The time that a decoder's step would take at the machine's measured rates of copying and multiplying.

Weights count as their publisher stores them. Activations, norms and the sampler count as free.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Config = dict[str, Any]

BF16, FLOAT32 = 2, 4  # bytes a weight
FP8 = 1 + 4 / 128**2
INT4 = 1 / 2 + 2 / 32


@dataclass(frozen=True)
class Rates:
    bytes: float
    flops: float

    def floor(self, num_bytes: float, flops: float = 0) -> float:
        return max(num_bytes / self.bytes, flops / self.flops)

    def __str__(self) -> str:
        return f"copy {self.bytes / 1e12:.2f} TB/s, bf16 matmul {self.flops / 1e12:.0f} TFLOP/s"


def measure_rates(device: torch.device) -> Rates:
    """Not from a CUDA graph, in which a copy runs on the slower copy engine."""
    side = 8192 if device.type == "cuda" else 1024
    block = torch.randn(16 * side * side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(block)
    square = block[: side * side].view(side, side)

    def seconds(run: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(10):
                result = run()
            result.view(-1)[0].item()
            times.append((time.perf_counter() - start) / 10)
        return statistics.median(times)

    return Rates(
        2 * block.nbytes / seconds(lambda: target.copy_(block)), 2 * side**3 / seconds(lambda: square @ square)
    )


@dataclass(frozen=True)
class Layer:
    dense: list[tuple[int, float]]  # the weights that every token meets: how many, and the bytes of each
    cached: int = 0  # bytes a position
    attended: int = 0  # multiply-adds of one token with one position
    window: int | None = None
    state: int = 0  # float32 numbers a request
    expert: tuple[int, float] = (0, 0)
    num_experts: int = 0
    top_k: int = 0

    def weight_bytes(self, num_experts: float) -> float:
        return sum(count * size for count, size in self.dense) + num_experts * self.expert[0] * self.expert[1]

    def seen(self, length: float) -> float:
        return min(length, self.window or length)


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    head: int  # weights, in bfloat16

    @property
    def num_bytes(self) -> float:
        return 2 * BF16 * self.head + sum(layer.weight_bytes(layer.num_experts) for layer in self.layers)

    @property
    def num_weights(self) -> int:
        dense = sum(count for layer in self.layers for count, _ in layer.dense)
        return 2 * self.head + dense + sum(layer.num_experts * layer.expert[0] for layer in self.layers)

    def bytes_read(self, lengths: Sequence[float], num_touched: float) -> float:
        """By a step that reads `num_touched` experts a layer, and the cache of requests of these lengths."""
        weights = BF16 * self.head + sum(layer.weight_bytes(num_touched) for layer in self.layers)
        cache = sum(layer.cached * layer.seen(n) + FLOAT32 * layer.state for layer in self.layers for n in lengths)
        return weights + cache

    def prefill_flops(self, length: int) -> float:
        total = float(self.head)
        for layer in self.layers:
            total += length * (sum(count for count, _ in layer.dense) + layer.top_k * layer.expert[0] + 2 * layer.state)
            total += layer.attended * sum(map(layer.seen, range(1, length + 1)))
        return 2 * total


def describe(name: str, config: Config) -> Model:
    text = config.get("text_config", config)
    layer = {"mimo": _mimo, "kimi": _kimi, "minimax-m2": _minimax, "minimax-text-01": _minimax}[name]
    return Model([layer(text, i) for i in range(text["num_hidden_layers"])], text["vocab_size"] * text["hidden_size"])


def _mimo(config: Config, index: int) -> Layer:
    hidden = config["hidden_size"]
    sliding = config["hybrid_layer_pattern"][index]
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    heads, kv_heads, key, value = (config[f"swa_{name}" if sliding else name] for name in names)
    dense = [(hidden * (heads * key + kv_heads * (key + value)), FP8), (hidden * heads * value, BF16)]
    attention = BF16 * kv_heads * (key + value), heads * (key + value), config["sliding_window"] if sliding else None
    if not config["moe_layer_freq"][index]:
        return Layer([*dense, (3 * hidden * config["intermediate_size"], FP8)], *attention)
    count = config["n_routed_experts"]
    expert = (3 * hidden * config["moe_intermediate_size"], FP8)
    return Layer([*dense, (hidden * count, FLOAT32)], *attention, 0, expert, count, config["num_experts_per_tok"])


def _kimi(config: Config, index: int) -> Layer:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    count = config["n_routed_experts"]
    query_rank = config["q_lora_rank"]
    rank = config["kv_lora_rank"]
    plain = config["qk_nope_head_dim"]
    rotary = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    dense = hidden * (query_rank + rank + rotary + heads * value)
    dense += heads * (query_rank * (plain + rotary) + rank * (plain + value))
    attention = BF16 * (rank + rotary), heads * (plain + rotary + value), None
    if index < config["first_k_dense_replace"]:
        return Layer([(dense + 3 * hidden * config["intermediate_size"], BF16)], *attention)
    expert = 3 * hidden * config["moe_intermediate_size"]
    dense += hidden * count + config["n_shared_experts"] * expert
    return Layer([(dense, BF16)], *attention, 0, (expert, INT4), count, config["num_experts_per_tok"])


def _minimax(config: Config, index: int) -> Layer:
    hidden = config["hidden_size"]
    width = config["head_dim"]
    count = config["num_local_experts"]
    inner = config["num_attention_heads"] * width
    kv = 2 * config["num_key_value_heads"] * width
    size, router_size = (FP8, FLOAT32) if "quantization_config" in config else (BF16, BF16)
    experts = (3 * hidden * config["intermediate_size"], size), count, config["num_experts_per_tok"]
    router = hidden * count, router_size
    if "attn_type_list" in config and not config["attn_type_list"][index]:
        return Layer([(5 * hidden * inner, size), router], 0, 0, None, inner * width, *experts)
    return Layer([(hidden * (2 * inner + kv), size), router], BF16 * kv, 2 * inner, None, 0, *experts)
