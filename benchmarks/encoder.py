"""One `epd encoder` at published sizes against its towers alone: `python -m benchmarks.encoder [mimo] [kimi]`.

Distinct files go in and embeddings come back through the language service's own pool, over loopback TCP. Files are
planned beforehand, since that is the language service's work. Any --flag=value goes to the encoder. Needs a GPU.
"""

import argparse
import asyncio
import io
import re
import subprocess
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from prometheus_client import CollectorRegistry

from benchmarks import sizes
from benchmarks.towers import BATCH_COST, gpu_ms
from encoder_service.towers.base import Tower, load_towers, warm_up
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.pool import EncoderPool
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import Processor, load_processor
from processors.inputs import Pixels
from processors.layout import Rows, Work
from processors.options import MediaLimits, MediaOptions
from protocol.options import LinkOptions
from protocol.units import Modality
from tests import servers
from tests.paths import MEDIA
from tests.processors.media.files import make_sound, repeat

RATE, GROUP_FRAMES = 30, 250  # x264's default distance between keyframes


def views(width: int, height: int, count: int) -> Iterator[np.ndarray]:
    """A camera's pan over a photograph, with grain so that it compresses like a real one."""
    photo = Image.open(MEDIA / "photos/cat.jpg").convert("RGB").resize((width + 2 * count, height + count))
    scene = np.asarray(photo) + np.random.default_rng(0).integers(-12, 13, (photo.height, photo.width, 1), np.int16)
    scene = scene.clip(0, 255).astype(np.uint8)
    return (np.ascontiguousarray(scene[i : i + height, 2 * i : 2 * i + width]) for i in range(count))


def jpegs(width: int, height: int, count: int) -> Iterator[bytes]:
    for view in views(width, height, count):
        Image.fromarray(view).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def video(seconds: int) -> Iterator[bytes]:
    """720p H.264 at 2.5 Mbit/s. One group of pictures is repeated, whose timestamps make each unit distinct."""
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "veryfast", "x264-params": "scenecut=0"}
        stream: Any = container.add_stream("libx264", RATE, options, width=1280, height=720, bit_rate=2_500_000)
        stream.thread_type = "FRAME"  # as x264 itself has it; PyAV's default cuts each frame into a slice a core
        frames = (av.VideoFrame.from_ndarray(view, "rgb24") for view in views(1280, 720, GROUP_FRAMES))
        packets = [packet for frame in frames for packet in stream.encode(frame)] + stream.encode(None)
        for shift in range(0, seconds * RATE, GROUP_FRAMES):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts = packet.pts + shift
                copy.dts = packet.dts + shift
                copy.time_base = packet.time_base
                copy.stream = stream
                copy.is_keyframe = packet.is_keyframe
                container.mux(copy)
    yield file.getvalue()


def recordings(seconds: int, count: int) -> Iterator[bytes]:
    for seed in range(count):
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 24000, 0, "NONE", ""))
            writer.writeframes(np.random.default_rng(seed).integers(-3000, 3000, seconds * 24000, np.int16).tobytes())
        yield file.getvalue()


def mp3s(seconds: int, count: int) -> Iterator[bytes]:
    """48 kHz stereo. Five seconds are repeated, whose timestamps make each unit distinct."""
    for seed in range(count):
        noise = np.random.default_rng(seed).uniform(-0.1, 0.1, (2, 5 * 48_000))
        yield repeat(make_sound("mp3", "libmp3lame", noise, layout="stereo"), seconds // 5, format="mp3")


Load = tuple[Modality, Callable[[], Iterator[bytes]]]
LOADS: dict[str, dict[str, Load]] = {
    "mimo": {
        "1080p JPEGs": ("image", partial(jpegs, 1920, 1080, 128)),
        "720p H.264, 10 minutes": ("video", partial(video, 600)),
        "sound, 6 x 30 minutes": ("audio", partial(recordings, 1800, 6)),
        "sound as MP3, 3 x 30 minutes": ("audio", partial(mp3s, 1800, 3)),
        "largest JPEGs": ("image", partial(jpegs, 4096, 2048, 12)),
    },
    "kimi": {
        "1080p JPEGs": ("image", partial(jpegs, 1920, 1080, 56)),
        "720p H.264, 1 minute": ("video", partial(video, 60)),
    },
}


def plan(processor: Processor, load: Load) -> list[Work]:
    """`part` names the file, and stands for its request."""
    work = {}
    for number, data in enumerate(load[1]()):
        layout = processor.plan(load[0], data, MediaOptions())
        for unit in (piece.unit for piece in layout.pieces if isinstance(piece, Rows)):
            work[unit.key] = Work(unit, layout.sources[unit.source], str(number))
    return list(work.values())


@torch.inference_mode()
def tower_rate(tower: Tower, processor: Processor, work: Work) -> float:
    """Cost a second, in full batches whose media is decoded and on the GPU."""
    media: Any = processor.load(work.unit, work.source)
    field = "frames" if isinstance(media, Pixels) else "values"
    media = replace(media, **{field: torch.from_numpy(getattr(media, field)).cuda()})
    count = max(1, BATCH_COST // work.unit.cost)
    return count * work.unit.cost / gpu_ms(partial(tower, [media] * count), 600) * 1000


async def service_rate(url: str, processor: Processor, works: list[Work]) -> float:
    """Cost a second, from the first unit sent to the last embedding received. A few units go before, to warm up."""
    pool = EncoderPool(PoolOptions((url,)), LinkOptions(), processor.fingerprint, None, CollectorRegistry())

    async def encode(work: Work) -> None:
        _, where = await pool.encode(work, work.part)
        assert where == "remote"

    await pool.start()
    try:
        async with asyncio.timeout(30):
            while not pool.num_encoders:
                await asyncio.sleep(0.02)
        warm = works[: len(works) // 16 + 2]
        timed = works[len(works) // 16 + 2 :]
        await asyncio.gather(*map(encode, warm))
        start = time.perf_counter()
        await asyncio.gather(*map(encode, timed))
        return sum(work.unit.cost for work in timed) / (time.perf_counter() - start)
    finally:
        await pool.close()


def gpu_gib(pid: int) -> float:
    """With CUDA's own. torch keeps what it has once taken, so this is the peak too."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    return _gib(rf"(?m)^{pid}, (\d+)", subprocess.check_output(query, text=True), 1 << 20)


def host_gib(pid: int) -> float:
    return _gib(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text(), 1 << 10)


def _gib(pattern: str, text: str, unit: int) -> float:
    """NaN in a container that hides the figure."""
    return int(found[1]) * unit / 2**30 if (found := re.search(pattern, text)) else float("nan")


def measure(model: str, folder: Path, flags: list[str]) -> Iterator[str]:
    checkpoint = Checkpoint(ModelOptions(str(sizes.MODELS[model](folder, 1)), load_format="dummy"))
    processor = load_processor(checkpoint, "bfloat16", MediaLimits())
    with servers.encoder(folder, "--load-format=dummy", *flags, wait=False) as server, ThreadPoolExecutor() as threads:
        planned = threads.map(partial(plan, processor), LOADS[model].values())
        towers = load_towers(checkpoint, torch.device("cuda"), torch.bfloat16)
        for tower in towers.values():
            warm_up(tower, BATCH_COST)
        loads = dict(zip(LOADS[model], planned, strict=True))
        server.wait_until(server.is_ready)
        yield f"{model + ' on ' + torch.cuda.get_device_name():34}   units  cost each   alone/s  served/s   share"
        for name, works in loads.items():
            unit = works[0].unit
            alone = tower_rate(towers[unit.tower], processor, works[0]) / unit.cost
            served = asyncio.run(service_rate(server.url, processor, works)) / unit.cost
            yield f"{name:34}{len(works):8}{unit.cost:11}{alone:10.1f}{served:10.1f}{served / alone:8.0%}"
        yield f"The encoder's peak memory in GiB: {gpu_gib(server.pid):.1f} on the GPU, {host_gib(server.pid):.1f} host"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(LOADS)}; all by default")
    arguments, flags = parser.parse_known_args()
    models = arguments.models or list(LOADS)
    if unknown := set(models) - set(LOADS):
        parser.error(f"there is no model named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            for line in measure(model, Path(folder), flags):
                print(line, flush=True)


if __name__ == "__main__":
    main()
