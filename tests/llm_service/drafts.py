"""Draft models with random weights, in the published layouts, and an oracle for EAGLE3 from transformers' layers."""

import json
import shutil

import torch
from safetensors.torch import save_file
from transformers.models.llama import modeling_llama as llama

from tests.llm_service.models.made import tensors_of, write
from tests.paths import MIMO_CHECKPOINT

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}


def mimo_with_mtp(folder):
    """The tiny MiMo and three MTP layers, in a shard that the index does not list."""
    shutil.copytree(MIMO_CHECKPOINT, folder, dirs_exist_ok=True)
    main, tensors, generator = tensors_of(folder), {}, torch.Generator().manual_seed(0)
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    for index in range(3):
        own = {"eh_proj.weight": torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5}
        for norm in ("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm"):
            own[f"{norm}.weight"] = 0.5 + torch.rand(hidden, generator=generator)
        for name, tensor in main.items():
            if name.startswith(("model.layers.1.self_attn", "model.layers.0.mlp")):
                own[name.split(".", 3)[3]] = tensor.roll(index + 1, 0)
        tensors |= {f"model.mtp.layers.{index}.{name}": tensor for name, tensor in own.items()}
    save_file(tensors, folder / "model_mtp.safetensors")
    return folder


class Eagle3(torch.nn.Module):
    """Its parameters have the names of a checkpoint's tensors."""

    def __init__(self, folder, hidden, vocab, **settings):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": hidden, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 256}
        sizes["rope_parameters"] = settings.pop("rope_parameters", YARN)
        config = llama.LlamaConfig(**sizes, attn_implementation="eager")
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn, name, torch.nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False)
            )
        layer.hidden_norm, self.norm = llama.LlamaRMSNorm(hidden), llama.LlamaRMSNorm(hidden)
        self.fc, self.lm_head = torch.nn.Linear(3 * hidden, hidden, False), torch.nn.Linear(hidden, 100, False)
        self.rotary, self.folder = llama.LlamaRotaryEmbedding(config), folder
        for value in self.parameters():
            value.data.normal_(*((0, 1.5 * value.shape[1] ** -0.5) if value.dim() > 1 else (1, 0.2)))
        self.d2t = torch.randperm(vocab)[:100].sort().values - torch.arange(100)
        self.norm_before_residual = settings.get("norm_before_residual")
        named = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": 100}
        write(folder, sizes | named | settings, self.state_dict() | {"d2t": self.d2t, "t2d": torch.ones(vocab) > 0})

    @torch.no_grad()
    def guesses(self, target, token_ids, count):
        """After `token_ids`, with no cache. It reads the inputs of both of the target's layers and of its last norm."""
        streams, body, layer = [], target.model, self.midlayer
        hooks = [
            part.register_forward_pre_hook(lambda _, args: streams.append(args[0]))
            for part in (*body.layers, body.norm)
        ]
        body(torch.tensor([token_ids[:-1]]), use_cache=False)
        for hook in hooks:
            hook.remove()
        g, later = self.fc(torch.cat(streams, -1)), list(token_ids[1:])
        for _ in range(count):
            normed, positions = layer.hidden_norm(g), torch.arange(len(later))
            x = torch.cat((layer.input_layernorm(body.embed_tokens(torch.tensor([later]))), normed), -1)
            mask = (positions[:, None] >= positions).float().log()[None, None]
            y = layer.self_attn(x, self.rotary(x, positions[None]), mask)[0] + (
                normed if self.norm_before_residual else g
            )
            y = y + layer.mlp(layer.post_attention_layernorm(y))
            best = int(self.lm_head(self.norm(y[0, -1])).argmax())
            g, later = torch.cat((g, y[:, -1:]), 1), [*later, best + int(self.d2t[best])]
        return later[-count:]
