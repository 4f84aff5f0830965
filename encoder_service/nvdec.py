"""Decodes 8-bit H.264 on the GPU's video engines, through PyAV. The standard fixes every pixel, so the CPU agrees."""

import logging
import threading

import av
import torch
from av.codec.hwaccel import HWAccel

from processors.media.clip import PASSED_BYTES, Run, Track, decode_packets, open_decoder
from processors.options import MediaLimits

log = logging.getLogger(__name__)

_NUM_DECODERS = 8  # at work, and as many idle, each with its frames in the GPU's memory
_LEAST_PIXELS = 1 << 17
_MOST_PIXELS = 1 << 22


class GpuVideo:
    """FFmpeg copies each frame on the default CUDA stream, so the towers must work on another."""

    def __init__(self, device: torch.device, limits: MediaLimits) -> None:
        self._device = device
        self._limits = limits
        self._free = threading.Semaphore(_NUM_DECODERS)
        self._idle: list[tuple[Track, av.VideoCodecContext]] = []  # kept, because opening one waits for the GPU
        self._lock = threading.Lock()

    def __call__(self, track: Track, run: Run) -> list[av.VideoFrame] | None:
        """The wanted frames, or None if the CPU must decode them: it also takes whatever finds every decoder busy."""
        num_pixels = track.coded_size[0] * track.coded_size[1]
        fits = _LEAST_PIXELS <= num_pixels <= _MOST_PIXELS and len(run.wanted) * num_pixels * 3 // 2 <= PASSED_BYTES
        if not fits or (track.codec, track.pixel_format) != ("h264", "yuv420p") or not self._free.acquire(False):
            return None
        try:
            return self._decode(track, run)
        except (av.FFmpegError, RuntimeError) as error:
            log.warning("The GPU left a video to the CPU: %s", error)
            return None
        finally:
            self._free.release()

    def _decode(self, track: Track, run: Run) -> list[av.VideoFrame] | None:
        decoder = self._take(track)
        wanted = set(run.wanted)
        frames = []
        for frame in decode_packets(decoder, track, run):
            if frame.is_corrupt or (frame.width, frame.height) != track.coded_size:
                return None
            if frame.pts in wanted:
                frames.append(frame.reformat(format=track.pixel_format, threads=1))  # downloads it
        decoder.flush_buffers()
        with self._lock:
            self._idle = [*self._idle, (track, decoder)][-_NUM_DECODERS:]
        return frames if [frame.pts for frame in frames] == run.wanted else None

    def _take(self, track: Track) -> av.VideoCodecContext:
        with self._lock:
            for index, (other, _) in enumerate(self._idle):
                if other == track:
                    return self._idle.pop(index)[1]
        return self._open(track)

    def _open(self, track: Track) -> av.VideoCodecContext:
        torch.cuda.set_device(self._device)
        torch.cuda.default_stream().query()  # makes torch's context this thread's, for FFmpeg to share
        options: dict[str, object] = {"current_ctx": "1", "primary_ctx": "0"}
        return open_decoder(track, self._limits, HWAccel("cuda", None, False, options, is_hw_owned=True))
