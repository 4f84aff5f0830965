"""An engine in this process with random weights, and the time that its steps take."""

import gc
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from llm_service.engine import build
from llm_service.engine.options import EngineOptions
from llm_service.models.decoder import Decoder
from llm_service.parallel.ranks import Ranks
from modeling.kernels.experts import route
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Abort, Output, Sampling, Submit

NUM_WARM, NUM_TIMED, NUM_COUNTED = 8, 40, 8  # decode steps
NUM_PREFILLS = 3


class Driver:
    def __init__(self, folder: Path, device: torch.device, loaded: Decoder | None = None, **options: Any) -> None:
        """`loaded` is an earlier driver's `model`, which saves making the weights again."""
        self._device, self._names = device, map(str, count())
        self._chosen: dict[int, list[Tensor]] = defaultdict(list)  # by the step's tokens; a tensor a layer
        self._num_output = Counter[str]()
        checkpoint = Checkpoint(ModelOptions(str(folder), dtype="bfloat16", load_format="dummy"))
        # A graph rewrites at each replay the tensors that were made at its capture, so watching them costs nothing.
        with (
            self._watching_routers(lambda: device.type == "cuda" and torch.cuda.is_current_stream_capturing()),
            mock.patch.object(build, "load_decoder", return_value=loaded) if loaded else nullcontext(),
        ):
            built = build.build_engine(checkpoint, EngineOptions(**options), Ranks(device))
        self.engine, self._vocab = built.engine, built.ready.vocab_size
        self.model = built.engine.executor.runner.model
        self._captured, self._chosen = dict(self._chosen), defaultdict(list)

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
        """Seconds, and the experts touched a layer."""
        with self._watching_routers(lambda: True):
            self.prefill(self.prompts(batch, length))
        touched, self._chosen = _num_touched(self._chosen[max(self._chosen)]), defaultdict(list)
        return statistics.median(self.prefill(self.prompts(batch, length)) for _ in range(NUM_PREFILLS)), touched

    @contextmanager
    def decoding(self, batch: int, length: int) -> Iterator[list[str]]:
        """Inside, every step advances all of these requests, and no others."""
        names = [self.submit(prompt, 512) for prompt in self.prompts(batch, length)]
        while not all(self._num_output[name] for name in names):
            self.step()
        for _ in range(NUM_WARM):
            self.step()
        yield names
        load = self.engine.load()
        if load.num_running != batch or load.num_preemptions:
            raise RuntimeError(f"The cache does not hold {batch} requests. Use fewer layers.")
        for name in names:
            self.engine.receive(Abort(name))
        while self.step() is not None:
            pass

    def time_decode(self, batch: int, length: int) -> tuple[float, float, list[int]]:
        """Seconds a step, the experts touched a layer, and the requests' lengths half way."""
        with self.decoding(batch, length) as names:
            start = time.perf_counter()
            for _ in range(NUM_TIMED):
                self.step()
            seconds = (time.perf_counter() - start) / NUM_TIMED
            lengths = [length + self._num_output[name] - NUM_TIMED // 2 for name in names]
            touched = []
            for _ in range(NUM_COUNTED):
                with self._watching_routers(lambda: True):
                    self.step()
                eager, self._chosen = self._chosen.get(batch), defaultdict(list)
                touched.append(_num_touched(eager or self._captured.get(batch, [])))
        return seconds, statistics.mean(touched), lengths

    @contextmanager
    def _watching_routers(self, when: Callable[[], bool]) -> Iterator[None]:
        name = "triton" if self._device.type == "cuda" else "twin"
        original = getattr(route, name)

        def watched(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            chosen, shares = original(*args, **kwargs)
            if when():
                self._chosen[len(chosen)].append(chosen)
            return chosen, shares

        with mock.patch.object(route, name, watched):
            yield


def _num_touched(layers: list[Tensor]) -> float:
    return sum(len(chosen[chosen >= 0].unique()) for chosen in layers) / max(1, len(layers))


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
