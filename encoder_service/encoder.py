"""A model's towers behind one call, with no sockets: the encoder service and the local fallback are both this."""

import logging
import os
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from encoder_service.batcher import Batcher, Media, Outcome
from encoder_service.cache import EmbeddingCache
from encoder_service.options import EncoderOptions
from encoder_service.towers.base import Tower, load_towers
from encoder_service.towers.whisper import Whisper
from modeling.checkpoint import Checkpoint
from modeling.device import choose_device, choose_dtype, dtype_name
from modeling.options import DEFAULT_MODEL
from processors.base import load_processor
from processors.options import MediaLimits
from protocol.errors import SetupError, Unavailable
from protocol.units import Encoded, MediaError, Unit

log = logging.getLogger(__name__)

_MIB = 1 << 20
_FALLBACK_THREADS = 2
_FALLBACK_BATCH_COST = 4096
_FALLBACK_SPEECH_BYTES = 1024 * _MIB  # room for a Whisper up to the small one, which is loaded later


class Encoder:
    """A `fallback` encoder shares its machine with the language model, so it takes less and takes it up front."""

    def __init__(
        self, checkpoint: Checkpoint, limits: MediaLimits, options: EncoderOptions, *, fallback: bool = False
    ) -> None:
        self.device = choose_device(checkpoint.options.device)
        self.dtype = choose_dtype(checkpoint.options.dtype, self.device)
        self.processor = load_processor(checkpoint, dtype_name(self.dtype), limits)
        self.fingerprint = self.processor.fingerprint
        self.towers = load_towers(checkpoint, self.device, self.dtype)
        self.cache = EmbeddingCache(options.embedding_cache_mb * _MIB)
        self.fault: str | None = None  # once set, only a new process can encode
        self._model = checkpoint.options
        self._whisper: Whisper | None = None
        self._whisper_lock = threading.Lock()

        on_gpu = self.device.type == "cuda"
        num_threads = options.media_threads or min(16, os.cpu_count() or 1)
        batch_cost = options.encoder_batch_cost or (16384 if on_gpu else 1024)
        if fallback:
            num_threads, batch_cost = min(num_threads, _FALLBACK_THREADS), min(batch_cost, _FALLBACK_BATCH_COST)
        elif self.processor.transcribes and checkpoint.name == DEFAULT_MODEL:
            self._load_whisper()
        if on_gpu:
            self._warm_up(batch_cost, reserve=fallback)
        self._batcher = Batcher(
            self._decode,
            self._encode_and_check,
            self.cache,
            num_threads=num_threads,
            batch_cost=batch_cost,
            max_decoded_bytes=options.decoded_media_mb * _MIB,
        )

    @property
    def queued_cost(self) -> int:
        """The cost of every unit that is submitted and not finished."""
        return self._batcher.queued_cost

    @property
    def decoded_bytes(self) -> int:
        return self._batcher.decoded_bytes

    def lookup(self, key: bytes) -> Encoded | None:
        return None if (data := self.cache.get(key)) is None else Encoded(data, cached=True)

    def submit(self, unit: Unit, source: bytes, owner: str) -> Future[Encoded]:
        """Never blocks. The future can be cancelled, and fails with MediaError or, if we are at fault, Unavailable."""
        return self._batcher.submit(unit, source, owner)

    def close(self) -> None:
        self._batcher.close()

    def _decode(self, unit: Unit, source: bytes) -> Media:
        if unit.tower == "speech" and self.processor.transcribes:
            # On a decode thread, so that the tower thread keeps working during the download.
            try:
                self._load_whisper()
            except Exception:
                log.exception("Loading %s failed", self._model.speech_to_text)
                raise Unavailable("The speech-to-text model could not be loaded; the log says why.") from None
        elif unit.tower not in self.towers:
            raise MediaError(f"This model has no {unit.tower} tower.")
        return self.processor.load(unit, source)

    def _encode_and_check(self, units: list[Unit], media: list[Any]) -> list[Outcome]:
        try:
            return self._encode(units, media)
        except Exception:
            if self.device.type == "cuda":
                try:
                    torch.cuda.synchronize(self.device)  # a sticky error fails every later call
                except RuntimeError:
                    self.fault = f"A CUDA error has left {self.device} unusable in this process."
            raise

    def _encode(self, units: list[Unit], media: list[Any]) -> list[Outcome]:
        with torch.inference_mode(), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            if (name := units[0].tower) == "speech":
                return [memoryview(text.encode()) for text in self._load_whisper()(media)]
            return [_download(unit, rows) for unit, rows in zip(units, self.towers[name](media), strict=True)]

    def _load_whisper(self) -> Whisper:
        with self._whisper_lock:
            if self._whisper is None:
                options = replace(self._model, model=self._model.speech_to_text, revision=None, hf_overrides=None)
                self._whisper = Whisper(Checkpoint(options), self.device, self.dtype)
            return self._whisper

    def _warm_up(self, batch_cost: int, *, reserve: bool) -> None:
        """Compiles the kernels. To reserve, runs the largest work and leaves that much in torch's allocator."""
        towers: list[Tower] = list(self.towers.values())
        try:
            with torch.inference_mode(), torch.cuda.device(self.device):
                torch.cuda.reset_peak_memory_stats()
                for tower in towers:
                    unit_cost = tower.max_cost if reserve else min(tower.max_cost, 1024)
                    tower([tower.blank(unit_cost)] * (-(-batch_cost // unit_cost) if reserve else 1))
                if self._whisper is not None:
                    self._whisper.warm_up()
                if reserve:
                    peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
                    spare = peak // 4 + (_FALLBACK_SPEECH_BYTES if self.processor.transcribes else 0)
                    # One block, freed at once: the allocator keeps it, and cuts any later tensor from it.
                    torch.cuda.empty_cache()
                    torch.empty(peak + spare, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            advice = "Free some, or pass --no-local-encode." if reserve else "Free some, or choose another --device."
            raise SetupError(f"{self.device} has too little free memory to run the towers. {advice}") from None


def _download(unit: Unit, rows: Tensor) -> Outcome:
    if len(rows) != unit.num_rows:
        return MediaError(f"The media decoded to {len(rows)} embedding rows, but its header implied {unit.num_rows}.")
    # A copy even on a CPU: a view would keep the whole batch alive in the cache.
    return rows.to("cpu", copy=True).flatten().view(torch.uint8).numpy().data
