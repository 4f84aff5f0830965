"""Settings of the engine."""

from dataclasses import dataclass
from typing import Annotated, Literal

from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError


@dataclass(frozen=True)
class EngineOptions(ParallelLayout):
    max_model_len: Annotated[int | None, "Prompt plus output tokens. Default: the model's limit, or what fits."] = None
    max_num_seqs: Annotated[int, "Requests that run at once."] = 256
    max_num_batched_tokens: Annotated[int | None, "Tokens a step. Default: 8192 on a GPU, 256 on a CPU."] = None
    max_queued_requests: Annotated[int, "Requests in progress beyond which the answer is 429."] = 2048
    max_queued_bytes: Annotated[int, "Their bodies and media, in bytes, beyond which the answer is 429."] = 4 << 30
    request_timeout: Annotated[float, "Seconds from a request's arrival after which it ends with 504."] = 3600.0
    max_embedding_bytes: Annotated[int, "Embeddings asked for ahead of their prefill."] = 2 << 30
    block_size: Annotated[int, "Tokens a KV page: a power of two from 4."] = 16
    gpu_memory_utilization: Annotated[float, "The KV cache grows until this share of a GPU is in use."] = 0.9
    kv_cache_memory_bytes: Annotated[int | None, "The KV cache of each rank. Default on a CPU: 2 GiB."] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], "auto is the model's dtype; fp8 holds twice the tokens."] = "auto"
    quantization: Annotated[Literal["int8"] | None, "int8 rounds the decoder's weights, for speed on a CPU."] = None
    quantization_param_path: Annotated[str | None, "A JSON file of FP8 KV scales, in place of the checkpoint's."] = None
    state_cache_bytes: Annotated[
        int | None, "The part of the cache for recurrent states and their snapshots. Default: half, at most."
    ] = None
    enable_prefix_caching: Annotated[bool, "Reuse the KV pages of prompts seen before."] = True
    overlap_prefill: Annotated[bool, "Start a prefill on the units that have arrived."] = True
    enforce_eager: Annotated[bool, "Do not replay steps as CUDA graphs."] = False
    speculative: Annotated[
        Literal["mtp", "eagle3", "dflash"] | None,
        "Draft tokens ahead, with the MTP layers of MiMo or Qwen3.5, or with a --draft-model. Lossless.",
    ] = None
    num_speculative_tokens: Annotated[
        int | None, "Draft tokens a step. Default: 1, and for dflash as many as the draft was trained for."
    ] = None
    draft_model: Annotated[str | None, "The EAGLE3 or DFlash draft, as a hub name or a folder."] = None
    mtp_state: Annotated[Literal["after_norm", "before_norm"], "Which last state MTP layers read."] = "after_norm"
    fp8_activations: Annotated[
        bool,
        "Round activations to FP8 before block-FP8 weights, as their publishers serve them. "
        "Faster prefill; changes answers slightly.",
    ] = False
    max_token_gap_ms: Annotated[
        float | None,
        "Prefills are cut so that running streams get a token at least this often. "
        "0 is no bound. Default: 85 on a GPU, none on a CPU.",
    ] = None
    step_timeout: Annotated[float, "Seconds with no finished step after which the engine counts as frozen."] = 60.0

    _may_be_zero = frozenset({"max_token_gap_ms"})

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.speculative in ("eagle3", "dflash")) != bool(self.draft_model):
            raise SetupError("--speculative eagle3 or dflash and --draft-model go together.")
        if self.speculative and self.pp > 1:
            raise SetupError("--speculative works with --tp, --ep and --dp-attention, but not with --pp.")
        if self.speculative != "dflash" and (self.num_speculative_tokens or 0) > 8:
            raise SetupError("--num-speculative-tokens must be at most 8, except with --speculative dflash.")
        if self.block_size < 4 or self.block_size & (self.block_size - 1):
            raise SetupError(f"--block-size must be a power of two from 4, not {self.block_size}.")
        if self.max_token_gap_ms is not None and not self.max_token_gap_ms >= 0:
            raise SetupError(f"--max-token-gap-ms must be at least 0, not {self.max_token_gap_ms}.")
        if self.gpu_memory_utilization > 1:
            raise SetupError("--gpu-memory-utilization is a share: at most 1.")
