"""What large files cost to plan and load, and how soon a server refuses a request that is past a limit.

python -m benchmarks.media [MODEL] [--max-frames 30] [--only files|refusals]
"""

import argparse
import base64
import http.client
import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image

from processors.options import MediaOptions
from tests import servers
from tests.paths import MEDIA, MIMO_CHECKPOINT, SMOLVLM
from tests.processors.media.documents import make_pdf
from tests.processors.media.files import make_processor, make_sound, make_video, plan, repeat, save, units_of

MIB = 1 << 20
CAP_BYTES = 512 * MIB  # what the server may allocate, beyond what it has when idle, while it refuses


def large_files() -> Iterator[tuple[str, str, bytes]]:
    """The label, the kind and the bytes of each."""
    rate = {"preset": "veryfast", "b": "2M", "maxrate": "2M", "bufsize": "2M", "g": "60", "sc_threshold": "0"}
    gop = make_video("mp4", "libx264", rate, 60, 30, size=(1920, 1080))
    for minutes in (1, 10):
        yield f"1080p, {minutes} min", "video", repeat(gop, 30 * minutes)
    yield "48 megapixels", "image", save(Image.open(MEDIA / "photos/cat.jpg").resize((8064, 6048)), "JPEG")
    scan = Image.open(MEDIA / "photos/cat.jpg").resize((1224, 1584))
    for pages in (20, 200):
        yield f"PDF of text, {pages} pages", "document", make_pdf([f"Page {n}" for n in range(pages)], (612, 792))
    for format, options in (("PDF", {"resolution": 144}), ("TIFF", {"compression": "jpeg"})):
        for pages in (20, 200):
            data = save(scan, format, save_all=True, append_images=[scan] * (pages - 1), **options)
            yield f"{format} of scans, {pages} pages", "document", data


def excessive_bodies() -> Iterator[tuple[str, bytes, str]]:
    """The label, the body, and what its refusal must name."""

    def body(kind: str, data: bytes, count: int = 1, **fields: Any) -> bytes:
        part = {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}
        return json.dumps({"messages": [{"role": "user", "content": [part] * count}], **fields}).encode()

    hours_of_sound = repeat(make_sound("mp4", "aac", np.zeros((1, 480_000))), 720)
    hours_of_video = repeat(make_video("mp4", "libx264", {"crf": "45"}, 60, 30), 5400)
    yield "4 GiB announced", b"", "--max-body-bytes"
    yield "100,000 levels of JSON", b'{"messages":' + b"[" * 100_000, "--max-json-depth"
    yield "10 million empty objects", b'{"messages":[%b{}]}' % (b"{}," * 10_000_000), "--max-json-values"
    yield "10,000 images", body("image", (MEDIA / "one_pixel.png").read_bytes(), 10_000), "--max-media-parts"
    yield "400 megapixels", body("image", (MEDIA / "huge_dimensions.png").read_bytes()), "--max-image-pixels"
    frames = {"mm_processor_kwargs": {"max_frames": 10**6}}
    yield "A million frames asked for", body("video", (MEDIA / "clip.mp4").read_bytes(), **frames), "max_frames"
    yield "4 h of FLAC", body("audio", (MEDIA / "silence_4h.flac").read_bytes()), "--max-audio-seconds"
    yield "2 h of M4A", body("audio", hours_of_sound), "--max-audio-seconds"
    yield "3 h of MP4", body("video", hours_of_video), "--max-video-seconds"
    document = {"type": "file", "file": {"file_data": base64.b64encode(make_pdf([""] * 5000)).decode()}}
    messages = [{"role": "user", "content": [document]}]
    yield "A PDF of 5,000 pages", json.dumps({"messages": messages}).encode(), "--max-document-pages"


def timed(work: Callable[[], object]) -> str:
    start = cpu_seconds()
    work()
    return f"{cpu_seconds() - start:.2f}"


def cpu_seconds() -> float:
    """With that of the processes that draw PDFs."""
    children = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in children)


def peak_of(process: psutil.Process) -> Callable[[], str]:
    """Tells by how many MiB the resident memory of the process and its new children has at most risen."""
    before = process.memory_info().rss
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the high-water mark
    earlier = set(process.children())

    def rise() -> str:
        statuses = [Path(f"/proc/{one.pid}/status").read_text() for one in {process, *process.children()} - earlier]
        peak = sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)
        return f"{max(0, peak - before) / MIB:.0f}"

    return rise


def show(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def decode_everything(data: bytes) -> None:
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0):
            pass


def measure(model: str, max_frames: int, label: str, kind: str, path: Path) -> None:
    processor = make_processor(model, load_format="dummy")
    data = path.read_bytes()
    rise = peak_of(psutil.Process())
    start = time.process_time()
    if kind == "document":
        layout = processor.plan_document(data, MediaOptions(detail="low"))
    else:
        layout = plan(processor, kind, data, max_frames=max_frames)
    planning = f"{time.process_time() - start:.2f}"
    units = units_of(layout)
    loading = timed(lambda: all(processor.load(unit, layout.sources[unit.source]) for unit in units))
    cells = [label, f"{len(data) / MIB:.0f}", len(units), planning, loading, rise()]
    show(*cells, timed(lambda: decode_everything(data)) if kind == "video" else "")


def refuse() -> None:
    """The limits are the same for every model, so the smallest one serves."""
    show("Request", "Body, MiB", "Status", "Seconds", "Peak, MiB")
    print("|---" * 5 + "|")
    with servers.llm(MIMO_CHECKPOINT) as server:
        front = psutil.Process(server.pid)
        front.rlimit(psutil.RLIMIT_DATA, (front.memory_info().data + CAP_BYTES,) * 2)
        for label, body, cause in excessive_bodies():
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            rise = peak_of(front)
            start = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", body, {"Content-Length": str(len(body) or 4 << 30)})
            response = connection.getresponse()
            message = response.read().decode()
            seconds = time.perf_counter() - start
            assert cause in message, message
            show(label, f"{len(body) / MIB:.1f}", response.status, f"{seconds:.2f}", rise())
            connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLVLM)
    parser.add_argument("--max-frames", type=int, default=30)
    parser.add_argument("--only", choices=["files", "refusals"])
    parser.add_argument("--row", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        return measure(given.model, given.max_frames, *given.row[:2], Path(given.row[2]))
    if given.only != "refusals":
        show("File", "MiB", "Units", "Plan, CPU s", "Load, CPU s", "Peak, MiB", "Decoding every frame, CPU s")
        print("|---" * 7 + "|", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for label, kind, data in large_files():  # each in a process of its own, which has no freed memory to reuse
                (path := Path(folder, "file")).write_bytes(data)
                row = ["--row", label, kind, str(path)]
                subprocess.run([sys.executable, "-m", "benchmarks.media", *sys.argv[1:], *row], check=True)
    if given.only != "files":
        refuse()


if __name__ == "__main__":
    main()
