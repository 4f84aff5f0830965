"""Whisper, which turns speech into text for a model that has no audio tower. A unit is one window of sound."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp, read_qkv, run_blocks
from encoder_service.towers.convolution import Convolution
from encoder_service.towers.dense import dense
from encoder_service.towers.hearing import find_loop, is_silent, is_steady
from encoder_service.towers.mel import Mel, mel_filters
from encoder_service.towers.patches import upload
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.weights import Weights, open_weights
from modeling.norms import LayerNorm
from processors.inputs import Samples
from protocol.errors import SetupError
from protocol.units import MediaError

_EPS = 1e-5
_FASTEST_SPEECH = 14  # tokens a second. Text that comes faster and repeats itself is a loop


def read_block(
    weights: Weights, width: int, inner: int, num_heads: int, before: int | None = None, after: int | None = None
) -> Block:
    qkv = read_qkv(weights / "self_attn", width, width, key_bias=False)
    out = Linear.read(weights / "self_attn.out_proj", width, width, bias=True)
    return Block(
        LayerNorm(weights / "self_attn_layer_norm", width, _EPS),
        Attention(qkv, out, num_heads, before, after),
        LayerNorm(weights / "final_layer_norm", width, _EPS),
        Mlp.read(weights, width, inner, F.gelu),
    )


@dataclass
class _Cache:
    """One decoder layer's keys and values, each [2, 1, heads, positions, size]."""

    sound: Tensor
    text: Tensor


class _DecoderLayer:
    def __init__(self, weights: Weights, width: int, inner: int, num_heads: int) -> None:
        self.block = read_block(weights, width, inner, num_heads)
        self.num_heads = num_heads
        self.head_size = width // num_heads
        cross = weights / "encoder_attn"
        self.norm = LayerNorm(weights / "encoder_attn_layer_norm", width, _EPS)
        self.q, self.out = (Linear.read(cross / name, width, width, bias=True) for name in ("q_proj", "out_proj"))
        self.kv = Linear.join([Linear.read(cross / f"{name}_proj", width, width, bias=name == "v") for name in "kv"])

    def start(self, sound: Tensor, max_tokens: int) -> _Cache:
        text = sound.new_empty(2, 1, self.num_heads, max_tokens, self.head_size)
        return _Cache(self._heads(self.kv(sound)).contiguous(), text)

    def step(self, x: Tensor, position: int, cache: _Cache) -> Tensor:
        """One token, [1, width]."""
        block = self.block
        qkv = self._heads(dense(block.norm1(x), block.attention.qkv))
        cache.text[..., position : position + 1, :] = qkv[1:]
        x = x + block.attention.out(_attend(qkv[0], cache.text[..., : position + 1, :]))
        x = x + self.out(_attend(self._heads(self.q(self.norm(x)))[0], cache.sound))
        return x + block.mlp(block.norm2(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, 1, self.num_heads, self.head_size).permute(1, 2, 3, 0, 4)


def _attend(q: Tensor, kv: Tensor) -> Tensor:
    # Plain products: on a GPU the fused call would plan anew for every length of text.
    scores = (q @ kv[0].mT).float() * q.shape[-1] ** -0.5
    return (scores.softmax(-1).to(q.dtype) @ kv[1]).reshape(1, -1)


class Whisper:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = checkpoint.config
        sound = checkpoint.json("preprocessor_config.json")
        if config.get("model_type") != "whisper":
            raise SetupError(f"--speech-to-text needs a Whisper model, and {checkpoint.name} is not one.")
        self.generation = config | checkpoint.json("generation_config.json", optional=True)
        self.tokenizer = Tokenizer.from_file(str(checkpoint.file("tokenizer.json")))
        self.no_speech = self.tokenizer.token_to_id("<|nospeech|>") or self.tokenizer.token_to_id("<|nocaptions|>")
        self.no_timestamps = self.tokenizer.get_vocab()["<|notimestamps|>"]
        self.rate: int = sound["sampling_rate"]
        self.num_samples = sound["chunk_length"] * self.rate
        width = config["d_model"]
        bands = config["num_mel_bins"]
        points = sound["n_fft"]
        filters = mel_filters(sound["sampling_rate"], points, bands, 0, sound["sampling_rate"] / 2, slaney=True)
        self.mel = Mel(device, points, sound["hop_length"], points, filters)
        with open_weights(checkpoint, device, dtype) as weights:
            encoder = weights / "model.encoder"
            decoder = weights / "model.decoder"
            self.conv1 = Convolution(encoder / "conv1", (width, bands, 3), 1, 1)
            self.conv2 = Convolution(encoder / "conv2", (width, width, 3), 2, 1)
            self.sound_positions = encoder.read("embed_positions.weight", [config["max_source_positions"], width])
            self.blocks = [
                read_block(encoder / "layers" / i, width, config["encoder_ffn_dim"], config["encoder_attention_heads"])
                for i in range(config["encoder_layers"])
            ]
            self.sound_norm = LayerNorm(encoder / "layer_norm", width, _EPS)
            self.embed = decoder.read("embed_tokens.weight", [config["vocab_size"], width])
            self.text_positions = decoder.read("embed_positions.weight", [config["max_target_positions"], width])
            sizes = width, config["decoder_ffn_dim"], config["decoder_attention_heads"]
            self.layers = [_DecoderLayer(decoder / "layers" / i, *sizes) for i in range(config["decoder_layers"])]
            self.text_norm = LayerNorm(decoder / "layer_norm", width, _EPS)
            weights.skip(r"proj_out\.")  # the head is the embedding; some files hold it twice

    def warm_up(self) -> None:
        self.generate(self.listen(Samples(np.zeros(self.num_samples, np.float32))))

    def __call__(self, batch: Sequence[Samples]) -> list[str]:
        return [self._transcribe(samples) for samples in batch]

    def _transcribe(self, samples: Samples) -> str:
        if is_steady(np.asarray(samples.values), self.rate):
            return ""
        tokens = self.generate(self.listen(samples), samples.language, seconds=len(samples.values) / self.rate)
        return self.tokenizer.decode(tokens).strip()

    def listen(self, samples: Samples) -> Tensor:
        """The encoder's [positions, width] for a window, which is first filled up with silence."""
        values = upload(samples.values, self.embed.device)
        mel = self.mel(F.pad(values, (0, self.num_samples - len(values))), power=2, center=True)[:, :-1]
        mel = mel.clamp(min=1e-10).log10()
        mel = (mel.maximum(mel.max() - 8) + 4) / 4
        x = F.gelu(self.conv2(F.gelu(self.conv1(mel.T.to(self.embed.dtype))))) + self.sound_positions
        return self.sound_norm(run_blocks(self.blocks, x, Packing.of([len(x)], x.device)))

    def generate(self, sound: Tensor, language: str | None = None, seconds: float = 30.0) -> list[int]:
        """The greedy text tokens, in `language` or the one that is heard; none for silence."""
        caches = [layer.start(sound, len(self.text_positions)) for layer in self.layers]
        logits = self._step(self.generation["decoder_start_token_id"], 0, caches)
        no_speech = float(logits.softmax(-1)[self.no_speech])
        prompt = self._prompt(logits, language)
        for position, token in enumerate(prompt, 1):
            logits = self._step(token, position, caches)
        tokens, logprob = self._write(logits, len(prompt) + 1, caches, int(_FASTEST_SPEECH * max(1, seconds)))
        return [] if is_silent(no_speech, logprob / (len(tokens) + 1)) else tokens

    def check_language(self, language: str | None) -> None:
        known = self.generation.get("lang_to_id") or ["<|en|>"]
        if language and f"<|{language}|>" not in known:
            raise MediaError(f"The speech-to-text model does not know the language {language[:20]!r}.")

    def _prompt(self, logits: Tensor, language: str | None) -> list[int]:
        """`logits` follow the start token, and say which language is heard."""
        languages = self.generation.get("lang_to_id")
        if not languages:  # an English-only model
            return [self.no_timestamps]
        choices = [languages[f"<|{language}|>"]] if language else list(languages.values())
        return [choices[int(logits[choices].argmax())], self.generation["task_to_id"]["transcribe"], self.no_timestamps]

    def _write(self, logits: Tensor, start: int, caches: list[_Cache], most_spoken: int) -> tuple[list[int], float]:
        """The text from position `start`, and its logprob. A loop is cut where the model came nearest to ending it."""
        settings = self.generation
        end = settings["eos_token_id"]
        suppressed = torch.zeros_like(logits)
        suppressed[settings.get("suppress_tokens") or []] = -torch.inf
        suppressed[end + 1 :] = -torch.inf  # control tokens and timestamps
        logits[settings.get("begin_suppress_tokens") or []] = -torch.inf
        tokens: list[int] = []
        total = 0.0
        endings = []  # for each number of tokens, the logprob of a text that ends there
        for position in range(start, len(self.text_positions)):
            logprobs = (logits + suppressed).log_softmax(-1)
            token = int(logprobs.argmax())
            best, ending = logprobs[[token, end]].tolist()
            endings.append(total + ending)
            if len(tokens) > most_spoken and (loop := find_loop(tokens)) is not None:
                length = max(range(loop + 1, len(endings)), key=endings.__getitem__)
                return tokens[:length], endings[length]
            total += best
            if token == end:
                break
            tokens.append(token)
            logits = self._step(token, position, caches)
        return tokens, total

    def _step(self, token: int, position: int, caches: list[_Cache]) -> Tensor:
        x = (self.embed[token] + self.text_positions[position])[None]
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer.step(x, position, cache)
        return F.linear(self.text_norm(x), self.embed)[0].float()
