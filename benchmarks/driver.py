"""An engine in this process with random weights, and the time that its steps take."""

import gc
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from llm_service.engine import build
from llm_service.engine.options import EngineOptions
from llm_service.models.decoder import Decoder
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Abort, Output, Sampling, Submit

NUM_WARM, NUM_TIMED, NUM_COUNTED = 8, 40, 8  # decode steps
NUM_PREFILLS = 3


class Driver:
    def __init__(
        self, folder: Path, device: torch.device | Ranks, loaded: Decoder | None = None, **options: Any
    ) -> None:
        """`loaded` is an earlier driver's `model`, which saves making the weights again."""
        self._names = map(str, count())
        self._num_output = Counter[str]()
        checkpoint = Checkpoint(ModelOptions(str(folder), dtype="bfloat16", load_format="dummy"))
        ranks = device if isinstance(device, Ranks) else Ranks(device)
        with mock.patch.object(build, "load_decoder", return_value=loaded) if loaded else nullcontext():
            built = build.build_engine(checkpoint, EngineOptions(**options), ranks)
        self.engine = built.engine
        self.runner = built.engine.executor.runner
        self.model = self.runner.model
        self._vocab = built.ready.vocab_size

    def submit(self, token_ids: list[int], max_tokens: int) -> str:
        self.engine.receive(Submit(name := next(self._names), token_ids, [], Sampling(max_tokens)))
        return name

    def step(self) -> list[Output] | None:
        self.engine.take_needs()
        outputs = self.engine.step()
        for output in outputs or []:
            self._num_output[output.request_id] += len(output.token_ids)
        return outputs

    def prompts(self, batch: int, length: int) -> list[list[int]]:
        return [random.choices(range(self._vocab), k=length) for _ in range(batch)]

    def prefill(self, prompts: list[list[int]]) -> float:
        """Seconds until every prompt has its first token."""
        start = time.perf_counter()
        for prompt in prompts:
            self.submit(prompt, 1)
        while self.step() is not None:
            pass
        return time.perf_counter() - start

    def time_prefill(self, batch: int, length: int) -> tuple[float, float]:
        """Seconds, and the experts touched a layer by the first step."""
        for prompt in self.prompts(batch, length):
            self.submit(prompt, 1)
        self.step()
        touched = self._num_touched()
        self.prefill([])
        return statistics.median(self.prefill(self.prompts(batch, length)) for _ in range(NUM_PREFILLS)), touched

    def time_next_turn(self, num_cached: int, num_new: int) -> float:
        """Seconds to prefill behind a prefix hit: a later turn of a long chat."""
        (history,) = self.prompts(1, num_cached)
        self.prefill([[*history, 0]])
        return statistics.median(self.prefill([history + self.prompts(1, num_new)[0]]) for _ in range(NUM_PREFILLS))

    @contextmanager
    def decoding(self, lengths: Sequence[int], max_tokens: int = 512) -> Iterator[list[str]]:
        """Inside, every step advances a request of each of these lengths, and no others."""
        names = [self.submit(self.prompts(1, length)[0], max_tokens) for length in lengths]
        while not all(self._num_output[name] for name in names):
            self.step()
        for _ in range(NUM_WARM):
            self.step()
        yield names
        load = self.engine.load()
        if load.num_running != len(names) or load.num_preemptions:
            raise RuntimeError(f"The cache does not hold {len(names)} requests. Use fewer layers.")
        for name in names:
            self.engine.receive(Abort(name))
        while self.step() is not None:
            pass

    def time_decode(self, batch: int, length: int) -> tuple[float, float, list[int]]:
        return self.time_mixed_decode([length] * batch)

    def time_mixed_decode(self, lengths: Sequence[int]) -> tuple[float, float, list[int]]:
        """Seconds a step, the experts touched a layer, and the requests' lengths half way."""
        with self.decoding(lengths) as names:
            seconds = self._time_steps(NUM_TIMED) / NUM_TIMED
            grown = [self._num_output[name] - NUM_TIMED // 2 for name in names]
            touched = []
            for _ in range(NUM_COUNTED):
                self.step()
                touched.append(self._num_touched())
        return seconds, statistics.mean(touched), [length + more for length, more in zip(lengths, grown, strict=True)]

    def tokens_per_second(self, lengths: Sequence[int], num_steps: int) -> float:
        with self.decoding(lengths, max_tokens=8 * num_steps):
            before = self._num_output.total()
            seconds = self._time_steps(num_steps)
            return (self._num_output.total() - before) / seconds

    def _time_steps(self, num_steps: int) -> float:
        start = time.perf_counter()
        for _ in range(num_steps):
            self.step()
        return time.perf_counter() - start

    def _num_touched(self) -> float:
        if self.runner.chosen is None:
            return 0
        return statistics.mean(len(layer.unique()) for layer in self.runner.chosen.cpu().unbind(1))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def show_kernels(title: str, run: Callable[[], object], repeats: int) -> None:
    """The kernels that take the most time, each counted from the end of the one before."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    on_device = (event for event in profiler.events() if event.device_type == torch.profiler.DeviceType.CUDA)
    spans = sorted((event.time_range.end, event.time_range.start, event.name) for event in on_device)
    micros = Counter[str]()
    counts = Counter(name for _, _, name in spans)
    last_end = spans[0][1]
    for end, start, name in spans:
        micros[name] += end - max(start, last_end)
        micros["(idle)"] += max(0, start - last_end)
        last_end = end
    print(f"\n{title}: {micros.total() / repeats:,.0f} us, {len(spans) / repeats:.0f} kernels")
    for name, total in micros.most_common(18):
        print(f"{total / repeats:10,.0f} us {counts[name] / repeats:5.0f} x {name[:70]}", flush=True)
