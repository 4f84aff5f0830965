"""SmolVLM2's language model, a Llama."""

from functools import cached_property

from torch import Tensor

from llm_service.models.decoder import Block, Decoder, rope_settings
from llm_service.models.layers.attention import Attention, Heads, read_out, read_qkv
from llm_service.models.layers.feed_forward import Mlp
from llm_service.parallel.shard import Sizes
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.rotary import frequencies


def _heads(text: Config) -> Heads:
    count = text.get("num_attention_heads", 32)  # configs leave out what equals transformers' default
    width = text.get("head_dim") or text["hidden_size"] // count
    return Heads(count, text.get("num_key_value_heads") or count, width, width)


class SmolVlmDecoder(Decoder):
    owns = r"(?!model\.(vision_model|connector)\.)"

    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        text = config["text_config"]
        heads = _heads(text)
        return Sizes(
            num_layers=text.get("num_hidden_layers", 32),
            hidden=text["hidden_size"],
            vocab=text["vocab_size"],
            context=text["max_position_embeddings"],
            heads=(heads.num_queries,),
            kv_heads=(heads.num_kv,),
            widths=(text["intermediate_size"],),
        )

    def locate(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        body = weights / "model" / "text_model"
        return body, body / "layers", weights / "lm_head"

    @cached_property
    def frequencies(self) -> Tensor:
        theta = rope_settings(self.config).get("rope_theta", 1e4)
        return frequencies(_heads(self.config).key_width, theta, self.device)

    def read_block(self, weights: Weights, index: int) -> Block:
        shard = self.shard
        hidden = self.sizes.hidden
        heads = _heads(self.config)
        qkv = read_qkv(weights / "self_attn", shard, heads, hidden)
        out = read_out(weights / "self_attn", shard, heads, hidden)
        mlp = Mlp(weights / "mlp", shard, hidden, self.config["intermediate_size"])
        return Block(weights, self, Attention(shard, heads, qkv, out, self.frequencies), mlp)
