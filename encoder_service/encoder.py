"""A model's towers behind one call, with no sockets: the encoder service and the local fallback are both this."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from encoder_service.batcher import Batcher, Media, Outcome
from encoder_service.cache import EmbeddingCache
from encoder_service.jpeg import GpuJpegs
from encoder_service.nvdec import GpuVideo
from encoder_service.options import EncoderOptions
from encoder_service.sound_decoders import SoundDecoders
from encoder_service.towers.base import Tower, load_towers, warm_up
from encoder_service.towers.whisper import Whisper
from encoder_service.uploader import Uploader
from modeling.cores import num_cores
from modeling.device import choose_device, choose_dtype, dtype_name
from modeling.host_bus import HostBus
from modeling.loading.checkpoint import Checkpoint
from modeling.options import DEFAULT_MODEL
from processors.base import load_processor
from processors.inputs import Samples
from processors.media.recipes import Picture, Sound
from processors.options import MediaLimits
from protocol.errors import SetupError, Unavailable
from protocol.units import Encoded, MediaError, Unit

log = logging.getLogger(__name__)

_MIB = 1 << 20
_MAX_DECODING_CORES = 16
_GPU_SPARE_CORES = 2  # with decoders on every core, launching a batch takes longer than the GPU takes to run it
_GPU_TOWER_THREADS = 3  # handing a batch out can take as long as the GPU takes for the next
_GPU_DECODE_NICENESS = 10  # or busy decoders delay the thread that launches kernels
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
        self._working_bytes = 0
        self._whisper: Whisper | None = None
        self._whisper_lock = threading.Lock()
        self._launch_lock = threading.Lock()

        on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.Stream(self.device) if on_gpu else None
        self._bus = HostBus(self.device)
        self._jpegs: GpuJpegs | None = None
        self._uploader: Uploader | None = None
        self._sound_decoders: SoundDecoders | None = None
        num_threads = options.media_threads or _default_threads(on_gpu)
        batch_cost = options.encoder_batch_cost or (16384 if on_gpu else 1024)
        if fallback:
            num_threads = min(num_threads, _FALLBACK_THREADS)
            batch_cost = min(batch_cost, _FALLBACK_BATCH_COST)
        elif self.processor.transcribes and checkpoint.name == DEFAULT_MODEL:
            self._load_whisper()
        if on_gpu and not fallback and "audio" in self.towers:
            self._sound_decoders = SoundDecoders(min(num_threads, _MAX_DECODING_CORES), limits, _GPU_DECODE_NICENESS)
        if self._stream is not None:
            if not fallback:  # whose GPU memory is fixed at the start
                self._start_gpu_decoders(self._stream, options, limits)
            self._warm_up(batch_cost, reserve=fallback)
            self._uploader = None if fallback else Uploader(self._stream)
        self._batcher = Batcher(
            self._decode_and_upload,
            self._encode_and_check,
            self.cache,
            num_threads=num_threads,
            batch_cost=batch_cost,
            max_decoded_bytes=options.decoded_media_mb * _MIB,
            num_tower_threads=_GPU_TOWER_THREADS if on_gpu and not fallback else 1,
            decode_niceness=_GPU_DECODE_NICENESS if on_gpu and not fallback else 0,
            num_batches_ahead=8 if on_gpu else 2,  # a GPU would empty two while a clip is being decoded
            is_from_clip=self._is_from_clip,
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

    def reserve(self) -> None:
        """Takes a fallback's working memory in one block, freed at once: the allocator keeps it for later tensors.

        Building another encoder empties the allocator on every GPU, so call this again after that.
        """
        with self._needing_memory(fallback=True), self._computing():
            torch.empty(self._working_bytes, dtype=torch.uint8, device=self.device)

    def close(self) -> None:
        self._batcher.close()
        if self._sound_decoders:
            self._sound_decoders.close()

    def _start_gpu_decoders(self, stream: torch.cuda.Stream, options: EncoderOptions, limits: MediaLimits) -> None:
        if options.gpu_jpeg and self.dtype != torch.float32:  # which promises the reference's own pixels
            self._jpegs = GpuJpegs.start(stream, limits)
        if options.gpu_video:
            self.processor.video_accelerator = GpuVideo(self.device, limits)

    def _is_from_clip(self, unit: Unit) -> bool:
        try:
            recipe = self.processor.read_recipe(unit)
        except Exception:  # decoding meets it again, and fails this unit alone
            return False
        return isinstance(recipe, Picture) and bool(recipe.frames)

    def _decode_and_upload(self, unit: Unit, source: bytes) -> Media:
        media = self._decode(unit, source)
        return self._uploader.upload(media) if self._uploader and unit.tower != "speech" else media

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
        recipe = self.processor.read_recipe(unit)
        if self._sound_decoders and isinstance(recipe, Sound):
            return self._sound_decoders.load(recipe, source)
        if self._jpegs and (pixels := self._jpegs.load(recipe, source)):
            return pixels
        media = self.processor.load(unit, source)
        if isinstance(media, Samples) and media.language:
            self._load_whisper().check_language(media.language)
        return media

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
        """While one thread waits for its batch and hands it out, another queues the next behind it on the GPU."""
        with self._launch_lock, self._computing():
            if (name := units[0].tower) == "speech":
                return [memoryview(text.encode()) for text in self._load_whisper()(media)]
            results = self.towers[name](media)
            wait = self._bus.download(results)
        return [_outcome(unit, len(rows), data) for unit, rows, data in zip(units, results, wait(), strict=True)]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with torch.inference_mode():
            if self._stream is None:
                yield
            else:
                with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
                    yield

    def _load_whisper(self) -> Whisper:
        with self._whisper_lock:
            if self._whisper is None:
                options = replace(self._model, model=self._model.speech_to_text, revision=None, hf_overrides=None)
                self._whisper = Whisper(Checkpoint(options), self.device, self.dtype)
                if self._stream is not None:
                    torch.cuda.default_stream(self.device).synchronize()
            return self._whisper

    def _warm_up(self, batch_cost: int, *, reserve: bool) -> None:
        """To reserve, runs the largest work and leaves that much in torch's allocator."""
        towers: list[Tower] = list(self.towers.values())
        torch.cuda.synchronize(self.device)  # the weights were made on the default stream
        with self._needing_memory(fallback=reserve), self._computing():
            torch.cuda.reset_peak_memory_stats()
            for tower in towers:
                warm_up(tower, batch_cost)
                if reserve:
                    tower([tower.blank(tower.max_cost)])
            if self._whisper is not None:
                self._whisper.warm_up()
            if reserve:
                peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
                spare = peak // 4 + (_FALLBACK_SPEECH_BYTES if self.processor.transcribes else 0)
                self._working_bytes = peak + spare
                torch.cuda.empty_cache()
                self.reserve()

    @contextmanager
    def _needing_memory(self, *, fallback: bool) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            advice = "Free some, or pass --no-local-encode." if fallback else "Free some, or choose another --device."
            raise SetupError(f"{self.device} has too little free memory to run the towers. {advice}") from None


def _default_threads(on_gpu: bool) -> int:
    count = num_cores()
    if on_gpu:
        count = max(2, count - _GPU_SPARE_CORES)
    return min(count, _MAX_DECODING_CORES)


def _outcome(unit: Unit, num_rows: int, data: memoryview) -> Outcome:
    if num_rows != unit.num_rows:
        return MediaError(f"The media decoded to {num_rows} embedding rows, but its header implied {unit.num_rows}.")
    return data
