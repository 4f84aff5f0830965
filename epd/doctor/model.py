"""The checks of a model, from its configs and headers: whether it is served, and fits on the disk and in memory."""

import os
import shutil
from pathlib import Path

import torch
from huggingface_hub import constants

from encoder_service.towers.base import load_towers
from epd.doctor.finding import Finding
from epd.doctor.machine import host_memory, num_host_ranks
from epd.inspection import META, Target, build_rank, fixed_bytes, size_text, token_bytes
from epd.options import HostOptions, LaunchOptions
from epd.settings import Settings
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.models.load import check_layout
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import rank_devices
from modeling.device import choose_device, choose_dtype
from modeling.loading.outline import Outline
from modeling.loading.quantised import FP8
from modeling.options import ModelOptions
from protocol.errors import SetupError

_LEAST_TOKENS = 4096  # a cache that holds fewer is of no use
_ACTIVATIONS_SHARE = 0.05  # of a card; the engine measures them


class ModelChecks:
    """`check_files` comes first."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._options: ModelOptions = settings[ModelOptions]
        self._engine: EngineOptions = settings[EngineOptions]

    def check_files(self) -> Finding:
        self._outline = outline = Outline(self._options)
        self._sizes = check_layout(outline, self._engine)
        if (self._engine.max_model_len or 0) > self._sizes.context:
            raise SetupError(f"--max-model-len is beyond this model's context. Lower it to {self._sizes.context}.")
        if not outline.has_weights and self._options.load_format != "dummy":
            raise SetupError(f"{outline.name} has no safetensors weights. Download them, or give --load-format dummy.")
        build_rank(outline, ParallelLayout(), torch.bfloat16)
        load_towers(outline, META, torch.bfloat16)
        self._shards = outline.take_listing(self._sizes.num_experts).shards
        found = f"{outline.name} is of the {outline.family.name} family, and can be cut as asked."
        return Finding(found + (" Every tensor is in its shard." if outline.has_weights else ""))

    def check_disk(self) -> Finding:
        needed = sum(size for name, size in self._shards.items() if not self._outline.is_local(name))
        if not needed:
            return Finding("There are no weights left to download.")
        cache = Path(constants.HF_HUB_CACHE).absolute()
        existing = next(folder for folder in (cache, *cache.parents) if folder.exists())
        free = shutil.disk_usage(existing).free
        facts = f"{size_text(needed)} of weights are to be downloaded, and {cache} has {size_text(free)} free."
        if not os.access(existing, os.W_OK):
            raise SetupError(f"{facts} It cannot be written: set HF_HOME to a folder that can.")
        if free < needed and self._engine.pp > 1 and self._settings[HostOptions].nnodes > 1:
            return Finding(f"{facts} Each host takes only the shards of its own layers.", is_warning=True)
        if free < needed:
            raise SetupError(f"{facts} Free some, or set HF_HOME to a larger disk.")
        return Finding(facts)

    def check_fit(self) -> Finding:
        """For the rank with the least room. It is an estimate, since only a real step shows the activations."""
        engine = self._engine
        device = choose_device(self._options.device)
        target = Target(choose_dtype(self._options.dtype, device), on_cpu=device.type == "cpu")
        stages = [build_rank(self._outline, engine, target.dtype, stage) for stage in range(engine.pp)]
        cache_dtype = FP8 if engine.kv_cache_dtype == "fp8" else target.dtype
        weights = max(target.held_bytes(model) + fixed_bytes(model.states, cache_dtype) for model in stages)
        a_token = max(token_bytes(model.states, cache_dtype)[None] for model in stages)
        room = self._room(device, towers=target.held_bytes(load_towers(self._outline, META, target.dtype)))
        cache = min(room - weights, engine.kv_cache_memory_bytes or room)
        num_tokens = max(0, cache) // max(1, a_token)

        facts = f"Each rank has {size_text(max(0, room))} for {size_text(weights)} of weights and its KV cache."
        advice = "Use more GPUs (--tp, --pp), free those in use, or take a smaller or quantised checkpoint."
        if target.on_cpu:
            advice = "Try --encoders 0, --dtype bfloat16 or a smaller model."
        if room < weights + (engine.kv_cache_memory_bytes or 0):
            raise SetupError(f"The model does not fit. {facts} {advice}")
        if num_tokens < (engine.max_model_len or min(_LEAST_TOKENS, self._sizes.context)):
            raise SetupError(
                f"{facts} That leaves room for only {num_tokens:,} tokens. "
                f"Lower --max-model-len, or give --kv-cache-dtype fp8. {advice}"
            )
        return Finding(f"{facts} There is room for about {num_tokens:,} tokens.")

    def _room(self, device: torch.device, towers: int) -> int:
        """The bytes that one rank may take, after the towers that stand beside it."""
        counts: LaunchOptions = self._settings[LaunchOptions]
        devices = rank_devices(self._options.device, num_host_ranks(self._settings))
        local_towers = towers * self._settings[PoolOptions].local_encode
        if device.type == "cpu":
            num_ranks = len(devices) * (1 + counts.prefillers)
            return (host_memory() - counts.encoders * towers) // num_ranks - local_towers
        spare_share = 1 - self._engine.gpu_memory_utilization + _ACTIVATIONS_SHARE
        least = min(free - int(total * spare_share) for free, total in map(torch.cuda.mem_get_info, set(devices)))
        if counts.encoders and torch.cuda.device_count() <= len(devices):
            least -= towers
        return least // devices.count(devices[0]) - local_towers
