"""MiMo-V2.5's audio towers: sound to log-mel, to features, to discrete codes, to embeddings. A unit is a segment."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp, read_qkv, run_blocks
from encoder_service.towers.convolution import Convolution
from encoder_service.towers.graphs import Graphed, Stack
from encoder_service.towers.mel import Mel, mel_filters
from encoder_service.towers.patches import upload
from encoder_service.towers.whisper import read_block
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.weights import Weights, open_weights
from modeling.norms import LayerNorm, RmsNorm
from modeling.rotary import frequencies, turns
from processors.inputs import Samples

_LAYER_NORM_EPS = 1e-5
_RMS_EPS = 1e-6


class MimoAudio:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = checkpoint.config["audio_config"]
        sound = checkpoint.config["processor_config"]
        self.device = device
        self.max_frames = config["audio_segment_size"]
        self.stride = sound["audio_stride_size"]
        self.max_cost = -(-self.max_frames // self.stride)
        rate = sound["audio_sampling_rate"]
        points = sound["audio_nfft"]
        low = sound["audio_fmin"]
        high = sound["audio_fmax"] or rate / 2
        filters = mel_filters(rate, points, sound["audio_n_mels"], low, high, slaney=False)
        self.mel = Mel(device, points, sound["audio_hop_length"], sound["audio_window_size"], filters)
        with open_weights(checkpoint, device, dtype, owns=r"encoder\.", folder="audio_tokenizer/") as weights:
            self.tokenizer = AudioTokenizer(weights / "encoder", checkpoint.json("audio_tokenizer/config.json"))
        with open_weights(checkpoint, device, dtype, owns=r"(audio_encoder|speech_embeddings)\.") as weights:
            self.encoder = AudioEncoder(weights, config)

    def blank(self, cost: int) -> Samples:
        return Samples(np.zeros(self.mel.num_samples(min(cost * self.stride, self.max_frames)), np.float32))

    def __call__(self, batch: Sequence[Samples]) -> Sequence[Tensor]:
        mels = [self.log_mel(samples) for samples in batch]
        features = self.tokenizer.features(mels, [samples.padded_ending for samples in batch])
        return self.encoder(self.tokenizer.quantise(torch.cat(features)).split([len(rows) for rows in features]))

    def log_mel(self, samples: Samples) -> Tensor:
        """float32 [frames, bands]."""
        values = upload(samples.values, self.device)
        num_frames = 1 + (len(values) - self.mel.num_points) // self.mel.hop
        if values.is_cuda:  # cuFFT would plan anew for every length
            values = F.pad(values, (0, self.mel.num_samples(self.max_frames) - len(values)))
        return self.mel(values, power=1, center=False)[:, :num_frames].clamp(min=1e-7).log().T


class AudioTokenizer:
    def __init__(self, weights: Weights, config: Config) -> None:
        width = config["d_model"]
        kernel = config["kernel_size"]
        num_heads = config["encoder_attention_heads"]
        self.dtype = weights.dtype
        skip = config["encoder_skip_layer_id"]
        self.pool = config["avg_pooler"]
        self.conv1 = Convolution(weights / "conv1", (width, config["n_mels"], kernel), 1, 1)
        self.conv2 = Convolution(weights / "conv2", (width, width, kernel), config["stride_size"], 1)
        self.frequencies = frequencies(width // num_heads, config["rope_theta"], weights.device)
        blocks = [
            read_block(weights / "layers" / i, width, config["encoder_ffn_dim"], num_heads, *_reach(config, i))
            for i in range(config["encoder_layers"])
        ]
        self.early = Stack(blocks[:skip], weights.device)
        self.late = Stack(blocks[skip:], weights.device)
        self.norm = LayerNorm(weights / "layer_norm", width, _LAYER_NORM_EPS)
        self.down = Convolution(weights / "down_sample_layer.0", (width, width, self.pool), self.pool, 0, bias=False)
        self.down_norm = LayerNorm(weights / "down_sample_norm", width, _LAYER_NORM_EPS)
        self.codebooks = [
            weights.read(f"quantizer.vq.layers.{i}._codebook.embed", [size, width], dtype=torch.float32)
            for i, size in enumerate(config["codebook_size"])
        ]
        self.squares = [codebook.square().sum(1) for codebook in self.codebooks]
        self._quantise = Graphed(self._write_codes)
        weights.skip(r"quantizer\.vq\.layers\.\d+\._codebook\.(embed_avg|cluster_size|inited)$")  # training state

    def features(self, mels: Sequence[Tensor], padded_endings: Sequence[bool]) -> tuple[Tensor, ...]:
        """Each segment's [rows, width]. A padded ending repeats what the publisher's padded batch does to its end."""
        segments = []
        for mel, padded in zip(mels, padded_endings, strict=True):
            x = F.gelu(self.conv1(F.pad(mel, (0, 0, 0, int(padded))).to(self.dtype)))
            segments.append(F.gelu(self.conv2(x))[: -(-len(mel) // self.conv2.stride)])
        x = torch.cat(segments)
        lengths = [len(segment) for segment in segments]
        packing = Packing.of(lengths, x.device)
        angles = turns(upload(np.concatenate([np.arange(length) for length in lengths]), x.device), self.frequencies)
        early = self.early(x, packing, angles).clone()
        x = self.norm.add(early, self.late(x, packing, angles))

        pieces = []
        for rows, padded in zip(x.split(lengths), padded_endings, strict=True):
            filler = rows[-1] if padded else torch.zeros_like(rows[-1])
            pieces += [rows, filler.expand(-len(rows) % self.pool, -1)]
        x = self.down_norm(F.gelu(self.down(torch.cat(pieces))))
        return x.split([-(-length // self.pool) for length in lengths])

    def quantise(self, features: Tensor) -> Tensor:
        """int64 [rows, codebooks]: each codebook's nearest entry to what the earlier ones left over."""
        return self._quantise(features.new_empty(len(features), len(self.codebooks), dtype=torch.int64), features)

    def _write_codes(self, out: Tensor, features: Tensor) -> None:
        residual = features.float()
        codes = []
        for codebook, squares in zip(self.codebooks, self.squares, strict=True):
            codes.append(torch.addmm(squares, residual, codebook.T, alpha=-2).argmin(1))
            residual = residual - codebook[codes[-1]]
        torch.stack(codes, 1, out=out)


def _reach(config: Config, layer: int) -> tuple[int | None, int | None]:
    """How far back and ahead a tokenizer layer sees."""
    before, after = config["encoder_attn_window_size"]
    if config.get("hybrid_attention") and (layer + 1) % config["swa_per_block"] == 0:
        before = after = -1
    return None if before < 0 else before, 0 if config["encoder_causal"] else None if after < 0 else after


class AudioEncoder:
    """Turns each group of a few code rows into one token, with attention inside the group only."""

    def __init__(self, weights: Weights, config: Config) -> None:
        width = config["input_local_dim"]
        num_channels = config["audio_channels"]
        self.group = config["group_size"]
        sizes = [int(size) for size in str(config["speech_vocab_size"]).split("-")]
        sizes = sizes * num_channels if len(sizes) == 1 else sizes
        self.table = torch.cat([weights.read(f"speech_embeddings.{i}.weight", [n, width]) for i, n in enumerate(sizes)])
        self.offsets = torch.tensor([0, *accumulate(sizes[:-1])], device=weights.device)
        local = weights / "audio_encoder.input_local_transformer"
        self.blocks = [_local_block(local / "layers" / i, config) for i in range(config["input_local_layers"])]
        self.norm = RmsNorm(local / "norm", width, _RMS_EPS) if config.get("add_post_norm", True) else None
        rates = frequencies(config["input_local_head_dim"], config["rope_theta"], weights.device)
        self.turns = turns(torch.arange(self.group, device=weights.device), rates)
        self._run = Graphed(self._run_blocks)
        projection = weights / "audio_encoder.projection.mlp"
        joined = width * self.group
        self.projector = Mlp.read_projector(projection, joined, 4 * joined, config["out_hidden_size"], bias=False)

    def __call__(self, segments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each segment's codes to its [tokens, hidden]. The last row is repeated to fill the last group."""
        pieces = [piece for codes in segments for piece in (codes, codes[-1].expand(-len(codes) % self.group, -1))]
        x = self._run(self.table[torch.cat(pieces)[:, : len(self.offsets)] + self.offsets].sum(1))
        x = x if self.norm is None else self.norm(x)
        counts = [-(-len(codes) // self.group) for codes in segments]
        return self.projector(x.view(sum(counts), -1)).split(counts)

    def _run_blocks(self, x: Tensor) -> None:
        places = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
        packing = Packing((self.group,) * (len(x) // self.group), places[:: self.group].contiguous())
        run_blocks(self.blocks, x, packing, self.turns[places[:-1] % self.group])


def _local_block(weights: Weights, config: Config) -> Block:
    width = config["input_local_dim"]
    num_heads = config["input_local_attn_heads"]
    inner = num_heads * config["input_local_head_dim"]
    qkv = read_qkv(weights / "self_attn", inner, width)
    out = Linear.read(weights / "self_attn.o_proj", width, inner)
    return Block(
        RmsNorm(weights / "input_layernorm", width, _RMS_EPS),
        # The reach behind is the whole group. Stating it gets the kernel's small tiles.
        Attention(qkv, out, num_heads, config["group_size"], None if config.get("input_full_attention", True) else 0),
        RmsNorm(weights / "post_attention_layernorm", width, _RMS_EPS),
        Mlp.read_gated(weights / "mlp", width, config["input_local_intermediate_size"], bias=False),
    )
