"""A DFlash draft with random weights, in the published layout, and its oracle from transformers' Qwen3 layers."""

import json

import torch
from safetensors.torch import save_file
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as attend_with_sinks
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.llm_service.drafts import YARN

WIDTH = 16  # of a head
# The keys of the published drafts, at small sizes.
KIMI_STYLE = {
    "block_size": 6,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 0]},
}
QWEN_STYLE = {
    "block_size": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 1]},
}
MIMO_STYLE = {
    "rope_theta": 10,
    "partial_rotary_factor": 0.5,
    "dflash_config": {
        "mask_token_id": 7,
        "target_layer_ids": [0, 2],
        "block_size": 4,
        "num_anchors": 4096,
        "use_swa": True,
        "swa_window_size": 10,
        "backbone_rotary_base": 5000,
        "attention_value_scale": 0.612,
        "attention_sink_bias": True,
    },
}


class DFlash(torch.nn.Module):
    """Its parameters have the names of a checkpoint's tensors."""

    def __init__(self, hidden, style):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": hidden, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"head_dim": WIDTH, "num_hidden_layers": 2, "rms_norm_eps": 1e-6, "max_position_embeddings": 256}
        self.config = sizes | {"architectures": ["DFlashDraftModel"]} | style
        self.own = style["dflash_config"]
        rope = style.get("rope_parameters") or {"rope_theta": self.own.get("backbone_rotary_base", 1e4)}
        rotated = {"head_dim": int(WIDTH * style.get("partial_rotary_factor", 1)), "rope_parameters": dict(rope)}
        self.rotary = qwen3.Qwen3RotaryEmbedding(qwen3.Qwen3Config(**sizes | rotated))
        self.layers = torch.nn.ModuleList(qwen3.Qwen3DecoderLayer(qwen3.Qwen3Config(**sizes), k) for k in range(2))
        self.fc = torch.nn.Linear(len(self.own["target_layer_ids"]) * hidden, hidden, bias=False)
        self.hidden_norm = qwen3.Qwen3RMSNorm(hidden)
        self.norm = qwen3.Qwen3RMSNorm(hidden)
        for layer in self.layers if self.own.get("attention_sink_bias") else ():
            layer.self_attn.attention_sink_bias = torch.nn.Parameter(torch.empty(4))
        for value in self.parameters():
            value.data.normal_(*((0, 1.5 * value.shape[1] ** -0.5) if value.dim() > 1 else (1, 0.4)))
        self.mask = None

    def save(self, folder):
        """Xiaomi's lies inside its main model, with a mask embedding of its own. Returns the engine's options."""
        place, shard = folder, "model.safetensors"
        if self.own.get("use_swa"):
            place, shard = folder / "dflash", "dflash_draft_model.safetensors"
        place.mkdir(parents=True, exist_ok=True)
        if place != folder:
            self.mask = torch.randn(self.config["hidden_size"])
            torch.save({"mask_token_id": 7, "embedding": self.mask}, place / "mask_embedding.pt")
            index = {"weight_map": dict.fromkeys(self.state_dict(), shard)}
            (place / "model.safetensors.index.json").write_text(json.dumps(index))
        (place / "config.json").write_text(json.dumps(self.config))
        save_file(self.state_dict(), place / shard)
        return {"speculative": "dflash", "draft_model": str(folder)}

    @torch.no_grad()
    def logits(self, target, streams, token_id, count):
        """Of the tokens after `token_id`. `streams` are the target's `hidden_states` of all the tokens before that."""
        context = self.hidden_norm(self.fc(torch.cat([streams[k + 1] for k in self.own["target_layer_ids"]], -1)))
        x = target.get_input_embeddings()(torch.tensor([[token_id] + [self.own["mask_token_id"]] * count]))
        if self.mask is not None:
            x[0, 1:] = self.mask
        for index, layer in enumerate(self.layers):
            x = x + self._attend(index, torch.cat((context, layer.input_layernorm(x)), 1))[:, -1 - count :]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return target.lm_head(self.norm(x))[0, 1:]

    def _attend(self, index, x):
        attention, positions = self.layers[index].self_attn, torch.arange(x.shape[1])
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(x).unflatten(2, (-1, WIDTH)).transpose(1, 2) for project in projections)
        q, k = attention.q_norm(q), attention.k_norm(k)
        cos, sin = self.rotary(x, positions[None])
        turned = slice(cos.shape[-1])
        q[..., turned], k[..., turned] = qwen3.apply_rotary_pos_emb(q[..., turned], k[..., turned], cos, sin)
        ages = positions[:, None] - positions
        visible = ages < self.own.get("swa_window_size", torch.inf)
        if self.config.get("layer_types", [None, None])[index] == "sliding_attention":
            visible = (ages >= 0) & (ages < self.config["sliding_window"])
        attention.sinks = getattr(attention, "attention_sink_bias", torch.full((4,), -torch.inf)).data
        v = v * self.own.get("attention_value_scale", 1)
        mixed, _ = attend_with_sinks(attention, q, k, v, visible.float().log()[None, None], attention.scaling)
        return attention.o_proj(mixed.flatten(2))
