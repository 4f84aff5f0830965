"""CPU-seconds and peak memory for planning and loading large files, and for refusing those past a limit.

python -m benchmarks.media [MODEL] [--max-frames 64]

Each row runs in a process of its own, which may map only 1 GiB more than it has when a refusal is expected.
"""

import argparse
import io
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from protocol.units import MediaError
from tests.paths import MEDIA, SMOLVLM
from tests.processors.media import make_processor, make_sound, make_video, plan, repeat, save, units_of

MIB = 1 << 20


def files() -> Iterator[tuple[str, str, bytes]]:
    """The label, the kind and the bytes of each. Those past a limit come last."""
    rate = {"preset": "veryfast", "b": "2M", "maxrate": "2M", "bufsize": "2M", "g": "60", "sc_threshold": "0"}
    gop = make_video("mp4", "libx264", rate, 60, 30, size=(1920, 1080))
    for minutes in (1, 10):
        yield f"1080p, {minutes} min", "video", repeat(gop, 30 * minutes)
    yield "48 megapixels", "image", save(Image.open(MEDIA / "photos/cat.jpg").resize((8064, 6048)), "JPEG")
    yield "over: 400 megapixels", "image", (MEDIA / "huge_dimensions.png").read_bytes()
    yield "over: 4 h FLAC", "audio", (MEDIA / "silence_4h.flac").read_bytes()
    yield "over: 2 h M4A", "audio", repeat(make_sound("mp4", "aac", np.zeros((1, 480_000))), 720)
    yield "over: 3 h, 30 fps", "video", repeat(make_video("mp4", "libx264", {"crf": "45"}, 60, 30), 5400)


def timed(work: Callable[[], object]) -> str:
    start = time.process_time()
    work()
    return f"{time.process_time() - start:.2f}"


def decode_everything(data: bytes) -> None:
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0):
            pass


def measure(model: str, max_frames: int, label: str, kind: str, path: Path) -> None:
    processor, data, me = make_processor(model, load_format="dummy"), path.read_bytes(), psutil.Process()
    before, start, cells = me.memory_info(), time.process_time(), ["", "", "", ""]
    if label.startswith("over"):
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + 1024 * MIB,) * 2)
    try:
        if kind not in processor.markers:
            processor.plan_speech(data)
        layout = plan(processor, kind, data, max_frames=max_frames)
        cells[:2] = str(len(units_of(layout))), f"{time.process_time() - start:.2f}"
        cells[2] = timed(lambda: all(processor.load(unit, layout.sources[unit.source]) for unit in units_of(layout)))
    except MediaError as error:
        assert label.startswith("over") and "(--max-" in str(error), error
        cells[:2] = "refused", f"{time.process_time() - start:.2f}"
    # Not `ru_maxrss`, which starts from the parent's peak.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    if kind == "video" and cells[2]:
        cells[3] = timed(lambda: decode_everything(data))
    print(f"| {label} | {len(data) / MIB:.1f} | {' | '.join(cells)} | {(peak - before.rss) / MIB:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    parser.add_argument("--max-frames", type=int, default=64)
    parser.add_argument("--row", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        return measure(given.model, given.max_frames, *given.row[:2], Path(given.row[2]))
    print("| File | MiB | Units | Plan, s | Load, s | Decoding every frame, s | Peak beyond the file, MiB |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for label, kind, data in files():
            (path := Path(folder, "file")).write_bytes(data)
            row = ["--row", label, kind, str(path)]
            subprocess.run([sys.executable, "-m", "benchmarks.media", *sys.argv[1:], *row], check=True)


if __name__ == "__main__":
    main()
