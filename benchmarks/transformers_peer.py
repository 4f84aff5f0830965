"""transformers' decode step and prefill at the same widths, with random weights in bfloat16."""

import time
from typing import Any

import torch
import transformers

from benchmarks.floors import Config

_WIDTHS = (
    "num_hidden_layers hidden_size vocab_size intermediate_size moe_intermediate_size n_routed_experts "
    "num_local_experts num_experts_per_tok num_attention_heads num_key_value_heads head_dim v_head_dim q_lora_rank "
    "kv_lora_rank qk_nope_head_dim qk_rope_head_dim first_k_dense_replace n_group topk_group"
)
_TYPES = {"mimo": "mimo_v2_flash", "kimi": "deepseek_v3", "minimax-m2": "minimax_m2", "minimax-text-01": "minimax"}
_NUM_STEPS = 8


class Peer:
    def __init__(self, name: str, config: Config, device: torch.device) -> None:
        text = config.get("text_config", config)
        settings: dict[str, Any] = {key: text[key] for key in _WIDTHS.split() if text.get(key) is not None}
        if name == "minimax-text-01":
            settings["layer_types"] = ["full_attention" if k else "linear_attention" for k in text["attn_type_list"]]
        described = transformers.AutoConfig.for_model(_TYPES[name], bos_token_id=0, eos_token_id=0, **settings)
        with device:
            self._model = transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).eval()

    def decode(self, batch: int, length: int) -> float:
        """Seconds a step. The requests share a prompt, whose prefill might not fit otherwise, and then part."""
        cache = self._forward(1, length).past_key_values
        if hasattr(cache, "linear_cache"):  # it is not padded for softmax layers that come last
            cache.linear_cache += [[]] * (len(cache) - len(cache.linear_cache))
        cache.batch_repeat_interleave(batch)
        return self._seconds(_NUM_STEPS, batch, 1, cache)

    def prefill(self, batch: int, length: int) -> float:
        return self._seconds(1, batch, length, None)

    def _seconds(self, repeats: int, *arguments: Any) -> float:
        self._forward(*arguments).logits.argmax(-1).tolist()
        start = time.perf_counter()
        for _ in range(repeats):
            self._forward(*arguments).logits.argmax(-1).tolist()
        return (time.perf_counter() - start) / repeats

    @torch.inference_mode()
    def _forward(self, batch: int, length: int, cache: Any = None) -> Any:
        token_ids = torch.randint(self._model.config.vocab_size, (batch, length), device=self._model.device)
        return self._model(token_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
