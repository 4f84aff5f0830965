"""The encoder fleet against its targets. Each item prints rows of a markdown table; docs/speed.md has the method.

python -m benchmarks.fleet [ITEM ...] [--repeats N]
"""

import argparse
import asyncio
import io
import os
import signal
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import av
import httpx
from PIL import Image

from benchmarks import client, network
from benchmarks.client import Answer, Json
from tests import servers, stand_ins
from tests.paths import MEDIA, MIMO_CHECKPOINT, SMOLVLM
from tests.servers import Server

CORES = sorted(os.sched_getaffinity(0))
TINY = ("--dtype=float32", "--device=cpu", "--embedding-cache-mb=0")
REAL = ("--device=cpu",)
ALL_CORES = {"OMP_NUM_THREADS": str(len(CORES))}
BURST = 200
NUM_UNITS = 256
UNIT_SECONDS = 0.1
SOURCE_BYTES, RESULT_BYTES = 50_000, 64 * 576 * 2  # a frame's packets, and a SmolVLM2-256M tile in bfloat16
LARGE_RESULT_BYTES = 2040 * 4096 * 2  # a 1080p image of MiMo's


@dataclass(frozen=True)
class Row:
    name: str
    seen: str
    target: str = ""
    passed: bool | None = None

    def __str__(self) -> str:
        verdict = "" if self.passed is None else "pass" if self.passed else "miss"
        return f"| {self.name} | {self.seen} | {self.target} | {verdict} |"


def ratio(name: str, ours: float, floor: float, most: float | None) -> Row:
    seen = f"{ours * 1000:,.1f} ms / {floor * 1000:,.1f} ms = {ours / floor:.3f}"
    return Row(name, seen) if most is None else Row(name, seen, f"at most {most:g}", ours / floor <= most)


def video(seconds: int) -> bytes:
    """A pan across a photo: H.264, 640 by 360, with a keyframe every 2 s. SmolVLM2 samples a frame a second."""
    photo = Image.open(MEDIA / "photos/coffee.jpg").resize((640 + 24 * seconds, 360))
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=24, options={"g": "48", "preset": "veryfast"})
        stream.width = 640
        stream.height = 360
        for left in range(24 * seconds):
            container.mux(stream.encode(av.VideoFrame.from_image(photo.crop((left, 0, left + 640, 360)))))
        container.mux(stream.encode(None))
    return buffer.getvalue()


async def answered(http: httpx.AsyncClient, server: Server, body: Json) -> Answer:
    answer = await client.ask(http, server, body | {"stream": True})
    if not answer.is_whole:
        raise RuntimeError(f"A request failed: {answer}")
    return answer


async def race(
    http: httpx.AsyncClient, rivals: Sequence[Server], body: Callable[[int], Json], repeats: int, num_warm: int
) -> list[list[Answer]]:
    """Each rival's answers to the same requests, one at a time. Who goes first alternates, and no prefix is reused."""
    answers: list[list[Answer]] = [[] for _ in rivals]
    for number in range(-num_warm, repeats):
        for index in range(len(rivals))[:: 1 if number % 2 else -1]:
            await asyncio.sleep(0.05)  # the last rival's threads stop spinning
            answer = await answered(http, rivals[index], body(number) | {"cache_salt": str(number)})
            answers[index] += [answer] * (number >= 0)
    return answers


def ttft(answers: list[Answer]) -> float:
    return statistics.median(answer.ttft for answer in answers)


def encoded(answers: list[Answer], where: str) -> int:
    return sum(answer.units[where] for answer in answers)


async def connected(http: httpx.AsyncClient, server: Server, count: int) -> float:
    """Returns the time at which the language service was seen to have so many encoders."""
    await client.until(http, server, lambda values: values["epd_pool_encoders"] == count)
    return time.perf_counter()


async def disturbed_burst(http: httpx.AsyncClient, llm: Server, encoders: Sequence[Server]) -> list[Row]:
    """Takes three encoders with no cache. Leaves the first dead and the second frozen."""
    bodies = [client.about("image", client.noise(seed)) for seed in range(BURST)]

    def send(salt: str) -> asyncio.Future[list[Answer]]:
        return asyncio.gather(*(client.ask(http, llm, body | {"cache_salt": salt}) for body in bodies))

    await connected(http, llm, 3)
    calm = await send("calm")
    # Tiny towers would finish before the signals came. Stopped first, both victims are sure to be holding units.
    for encoder in encoders[:2]:
        encoder.process.send_signal(signal.SIGSTOP)
    frozen_at = time.perf_counter()
    sending = send("disturbed")
    await client.until(http, llm, lambda values: values["epd_pool_units_in_flight"] >= 6)
    encoders[0].process.kill()
    killed_at = time.perf_counter()
    await client.until(http, llm, lambda now: now["epd_pool_encoders"] < 3 and now["epd_pool_retries_total"] > 0)
    past_killed = time.perf_counter() - killed_at
    past_frozen = await connected(http, llm, 1) - frozen_at
    answers = await sending
    num_equal = sum(a.is_whole and b.gives(a.token_ids, a.logprobs) for a, b in zip(calm, answers, strict=True))
    num_distinct = len({tuple(answer.logprobs) for answer in calm})
    retries = (await client.metrics(http, llm))["epd_pool_retries_total"]
    seen = f"{num_equal} ({num_distinct} distinct, {retries:.0f} retries)"
    return [
        Row("Burst: answers equal to the undisturbed ones", seen, str(BURST), num_equal == num_distinct == BURST),
        Row("Burst: the killed encoder is routed around in", f"{past_killed:.2f} s", "2 s", past_killed <= 2),
        Row("Burst: the frozen encoder is routed around in", f"{past_frozen:.2f} s", "10 s", past_frozen <= 10),
    ]


def start_tiny_fleet(stack: ExitStack, *flags: str) -> tuple[Server, list[Server]]:
    encoders = [stack.enter_context(servers.encoder(MIMO_CHECKPOINT, *TINY, wait=False)) for _ in range(3)]
    llm = servers.llm(MIMO_CHECKPOINT, *TINY, *flags, encoders=encoders, wait=False)
    return stack.enter_context(llm), encoders


async def burst(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    for row in await disturbed_burst(http, *start_tiny_fleet(stack)):
        yield row


async def second_turn(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    server = stack.enter_context(servers.serve(SMOLVLM, *REAL, "--embedding-cache-mb=0", env=ALL_CORES))
    await answered(http, server, client.about("video", video(2)))
    data = video(12)
    firsts = []
    seconds = []
    for number in range(repeats or 3):
        body = client.about("video", data, 16, cache_salt=str(number))
        firsts.append(await answered(http, server, body))
        body["messages"] += [{"role": "assistant", "content": firsts[-1].text}]
        body["messages"] += [{"role": "user", "content": "What colour is it?"}]
        seconds.append(await answered(http, server, body))
    skipped = encoded(seconds, "skipped")
    total = encoded(firsts, "remote")
    yield Row("Second turn about a video: units skipped", f"{skipped} of {total}", "all", skipped == total > 0)
    yield ratio("Second turn about a video: TTFT over the first turn's", ttft(seconds), ttft(firsts), 0.1)


async def small_image(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    starts = [servers.serve(SMOLVLM, *REAL, f"--encoders={count}", env=ALL_CORES, wait=False) for count in (1, 0)]
    rivals = [stack.enter_context(start) for start in starts]
    for server, count in zip(rivals, (1, 0), strict=True):
        await connected(http, server, count)
    remote, local = await race(
        http, rivals, lambda number: client.about("image", client.noise(100 + number, 384, 256), 1), repeats or 21, 2
    )
    assert encoded(remote, "remote") == encoded(local, "local") == len(remote)
    yield ratio("One small image: TTFT remote over `--encoders 0`", ttft(remote), ttft(local), 1.05)


async def slow_link(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    encoder = stack.enter_context(servers.encoder(MIMO_CHECKPOINT, *TINY, wait=False))
    async with network.delayed(encoder.url, round_trip=0.05) as address:
        layouts = [(f"--encoder={address}", f"--placement={placement}") for placement in ("auto", "remote")] + [()]
        rivals = [stack.enter_context(servers.llm(MIMO_CHECKPOINT, *TINY, *flags, wait=False)) for flags in layouts]
        for server, count in zip(rivals, (1, 1, 0), strict=True):
            await connected(http, server, count)
        auto, remote, local = await race(
            http, rivals, lambda number: client.about("image", client.noise(100 + number), 1), repeats or 61, 5
        )
    name = f"A 50 ms link: TTFT with `--placement auto` ({encoded(auto, 'local')} of {len(auto)} stayed) over local"
    yield ratio(name, ttft(auto), ttft(local), 1.1)
    yield ratio("A 50 ms link: TTFT with `--placement remote` over local", ttft(remote), ttft(local), None)


async def race_on_a_video(
    http: httpx.AsyncClient, stack: ExitStack, repeats: int | None, layouts: list[tuple[int, tuple[str, ...]]]
) -> tuple[float, float]:
    """Two language services of one thread, each with its count of one-core encoders and its flags."""
    flags = (*REAL, "--embedding-cache-mb=0")
    cores = CORES[: max(count for count, _ in layouts)]
    starts = [servers.encoder(SMOLVLM, *flags, prefix=("taskset", "-c", str(core)), wait=False) for core in cores]
    encoders = [stack.enter_context(start) for start in starts]
    rivals = [
        stack.enter_context(
            servers.llm(SMOLVLM, *flags, "--no-local-encode", *more, encoders=encoders[:count], wait=False)
        )
        for count, more in layouts
    ]
    for server, (count, _) in zip(rivals, layouts, strict=True):
        await connected(http, server, count)
    short, long = (client.about("video", video(seconds), 1) for seconds in (4, 8))
    first, second = await race(http, rivals, lambda number: short if number < 0 else long, repeats or 3, 1)
    return ttft(first), ttft(second)


async def two_encoders(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    two, one = await race_on_a_video(http, stack, repeats, [(2, ()), (1, ())])
    yield ratio("One video: TTFT with two one-core encoders over one", two, one, 0.6)


async def overlap(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    on, off = await race_on_a_video(http, stack, repeats, [(1, ()), (1, ("--no-overlap-prefill",))])
    yield ratio("One video: TTFT with prefill overlapping encode, on over off", on, off, None)


async def speed_up(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    addresses = [encoder.address for encoder in stack.enter_context(stand_ins.stand_ins(count=32))]

    async def seconds(count: int) -> float:
        num_rows = RESULT_BYTES // 16  # a stand-in's rows are four floats wide
        works = [stand_ins.make_work(os.urandom(SOURCE_BYTES), num_rows, wait=UNIT_SECONDS) for _ in range(NUM_UNITS)]
        async with stand_ins.open_pool(*addresses[:count]) as pool:
            await stand_ins.until(lambda: pool.num_encoders == count)
            start = time.perf_counter()
            answers = await asyncio.gather(*(pool.encode(work, "video") for work in works))
            elapsed = time.perf_counter() - start
        assert [bytes(data) for data, _ in answers] == [stand_ins.rows_of(work) for work in works]
        return elapsed

    alone = await seconds(1)
    for count in (8, 32):
        gain = alone / statistics.median([await seconds(count) for _ in range(repeats or 3)])
        name = f"{count} encoders whose towers are timed waits: speed-up"
        yield Row(name, f"{gain:.1f}, {gain / count:.0%} of linear", "85%", gain / count >= 0.85)


async def link(http: httpx.AsyncClient, stack: ExitStack, repeats: int | None) -> AsyncIterator[Row]:
    for encrypt in (False, True):
        options = {"shared_key": os.urandom(16).hex(), "encrypt": encrypt}
        rates = []
        (encoder,) = stack.enter_context(stand_ins.stand_ins(transport="zmq", **options))
        async with stand_ins.open_pool(encoder.address, **options) as pool:
            await stand_ins.until(lambda: pool.num_encoders == 1)
            for _ in range(repeats or 5):
                works = [stand_ins.make_work(os.urandom(SOURCE_BYTES), LARGE_RESULT_BYTES // 16) for _ in range(32)]
                start = time.perf_counter()
                num_bytes = 0
                for answer in asyncio.as_completed([pool.encode(work, "images") for work in works]):
                    num_bytes += len((await answer)[0])
                rates.append(num_bytes / (time.perf_counter() - start))
        yield Row(f"Embeddings over ZMQ{' with CURVE' * encrypt}", f"{statistics.median(rates) / 1e9:.2f} GB/s")


ITEMS = {
    item.__name__.replace("_", "-"): item
    for item in (burst, second_turn, small_image, slow_link, two_encoders, overlap, speed_up, link)
}


async def run(names: list[str], repeats: int | None) -> int:
    num_misses = 0
    for name in names:
        with ExitStack() as stack:
            async with client.connect(timeout=600) as http:
                async for row in ITEMS[name](http, stack, repeats):
                    print(row, flush=True)
                    num_misses += row.passed is False
    return int(num_misses > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", nargs="*", metavar="ITEM", help=f"{', '.join(ITEMS)}; by default, all")
    parser.add_argument("--repeats", type=int, help="timed runs behind each median")
    arguments = parser.parse_args()
    if unknown := set(arguments.items) - ITEMS.keys():
        parser.error(f"no such item: {', '.join(sorted(unknown))}")
    return asyncio.run(run(arguments.items or list(ITEMS), arguments.repeats))


if __name__ == "__main__":
    sys.exit(main())
