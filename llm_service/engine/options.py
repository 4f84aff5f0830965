"""Settings of the engine."""

from dataclasses import dataclass
from typing import Annotated, Literal

from protocol.errors import SetupError


@dataclass(frozen=True)
class EngineOptions:
    tp: Annotated[int, "Tensor-parallel ranks."] = 1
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
    quantization_param_path: Annotated[str | None, "A JSON file of FP8 KV scales, in place of the checkpoint's."] = None
    state_cache_bytes: Annotated[
        int | None, "The part of the cache for recurrent states and their snapshots. Default: half, at most."
    ] = None
    enable_prefix_caching: Annotated[bool, "Reuse the KV pages of prompts seen before."] = True
    overlap_prefill: Annotated[bool, "Start a prefill on the units that have arrived."] = True
    enforce_eager: Annotated[bool, "Do not replay decode steps as CUDA graphs."] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float) and value <= 0:
                raise SetupError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if self.block_size < 4 or self.block_size & (self.block_size - 1):
            raise SetupError(f"--block-size must be a power of two from 4, not {self.block_size}.")
        if self.gpu_memory_utilization > 1:
            raise SetupError("--gpu-memory-utilization is a share: at most 1.")
