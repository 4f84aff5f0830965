"""Carries a plan out on every rank: rank 0 announces the step, all run it, and rank 0 samples."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.grammar import Grammars
from llm_service.engine.running.runner import Runner
from llm_service.engine.running.sampler import sample, score
from llm_service.engine.running.transfer import Download, upload
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.step import Step
from llm_service.parallel.ranks import Ranks
from protocol.generation import Logprob

Order = Step | Literal["collect", "stop"]  # "collect" ends the oldest step of a pipeline


class Executor:
    def __init__(self, runner: Runner, ranks: Ranks, grammars: Grammars) -> None:
        self.runner, self._ranks, self._grammars = runner, ranks, grammars

    def announce(self, order: Order) -> None:
        """An empty step shows the others that rank 0 is alive."""
        if self._ranks.control.size > 1:
            self._ranks.share_bytes(msgspec.msgpack.encode(order))

    @torch.inference_mode()
    def start(self, plan: Plan) -> Callable[[], Sampled]:
        """Queues the step on the device. The function that it returns waits for the results."""
        self.announce(plan.step)
        hidden = self.runner.run(plan.step, plan.imported)
        is_piped = hidden is not None and self._ranks.stage.size > 1
        results = Sampled if hidden is None or is_piped else self._sample(plan, hidden)
        sums = self._finish(plan.step)

        @torch.inference_mode()
        def wait() -> Sampled:
            if is_piped:
                self.announce("collect")
            sampled = self._sample(plan, self.runner.collect(plan.step))() if is_piped else results()
            arrays = [download() for download in sums]
            sampled.expert_tokens = arrays.pop().tolist() if plan.step.census else None
            sampled.exported = [array.reshape(-1).data for array in arrays]
            return sampled

        return wait

    @torch.inference_mode()
    def follow(self) -> None:
        """The whole life of a rank other than 0: the same collectives as `start`, in the same order."""
        orders, piped, stage = queue.SimpleQueue[Order](), deque[Step](), self._ranks.stage
        threading.Thread(target=self._listen, args=(orders,), daemon=True).start()
        while (order := orders.get()) != "stop":
            if isinstance(order, Step):
                if (hidden := self.runner.run(order)) is not None and stage.size == 1:
                    self._share_logits(order, hidden)
                elif hidden is not None and stage.rank == 0:
                    piped.append(order)
                self._finish(order)
            elif stage.rank == 0:
                self._share_logits(piped[0], self.runner.collect(piped.popleft()))

    def _listen(self, orders: queue.SimpleQueue[Order]) -> None:
        """On a thread, so that rank 0 never waits for a later stage to hear of a step."""
        try:
            while (order := msgspec.msgpack.decode(self._ranks.share_bytes(), type=Order)) != "stop":
                orders.put(order)
        except RuntimeError:  # rank 0 has gone, and whoever supervises it says so
            pass
        finally:
            orders.put("stop")

    def _share_logits(self, step: Step, hidden: Tensor) -> None:
        for _ in self.runner.prompt_logits(step, hidden):
            pass
        if self.runner.next_logits(step, hidden) is not None:
            self.runner.remember(step, None)

    def _finish(self, step: Step) -> list[Callable[[], np.ndarray]]:
        """Guesses, then sums the exports and the census over the ranks. Rank 0 gets a way to download each."""
        runner, world = self.runner, self._ranks.world
        if runner.speculator and step.chunks:
            runner.speculator.propose(step)
        sums = [runner.pages.read(copy) for copy in step.exports]
        if step.census:
            sums.append((counts := runner.count_expert_tokens(), world.sum_later(counts)))
        return [self._download(*pair) for pair in sums if world.rank == 0]

    def _download(self, tensor: Tensor, wait: Callable[[], object]) -> Callable[[], np.ndarray]:
        def begin() -> Download:
            wait()
            return Download([tensor])

        early = begin() if self._ranks.stage.size == 1 else None  # a pipeline's later stages are still to come
        return lambda: (early or begin()).arrays()[0]

    def _sample(self, plan: Plan, hidden: Tensor) -> Callable[[], Sampled]:
        runner, step, device = self.runner, plan.step, self._ranks.device
        scored = []
        for index, first, part in runner.prompt_logits(step, hidden):
            request = plan.requests[index]
            targets = upload(request.token_ids[first + 1 : first + 1 + len(part)], np.int64, device)
            scored.append((index, Download(score(part, targets, request.sampling.prompt_logprobs or 0))))

        indices, positions, first_rows = (
            list[int](),
            list[int](),
            {},
        )  # the first two have an entry for each row of logits
        for index, chunk in enumerate(step.chunks):
            if chunk.samples:
                first_rows[index], stop = len(indices), chunk.start + len(chunk.token_ids)
                indices += [index] * (1 + chunk.num_guesses)
                positions += range(stop - chunk.num_guesses, stop + 1)
        requests, chosen, accepted, errors = [plan.requests[index] for index in indices], None, None, dict[int, str]()
        if (logits := runner.next_logits(step, hidden)) is not None:
            allowed, errors = self._grammars.allowed(requests, device)
            tokens = sample(logits, requests, positions, allowed)
            if (num_accepted := runner.remember(step, tokens)) is not None:
                accepted = Download([num_accepted])
            num_top = max((r.sampling.logprobs for r in requests if r.sampling.logprobs is not None), default=None)
            chosen = Download([tokens] if num_top is None else [tokens, *score(logits, tokens, num_top)])

        def wait() -> Sampled:
            sampled = Sampled(errors={indices[row]: error for row, error in errors.items()})
            for index, download in scored:
                sampled.prompt_logprobs.setdefault(index, []).extend(map(_logprob, *download.wait()))
            token_ids, *scores = chosen.wait() if chosen else [[]]
            counts = accepted.wait()[0] if accepted else [0] * len(first_rows)
            for (index, first), count in zip(first_rows.items(), counts, strict=True):
                sampled.token_ids[index] = token_ids[first : first + count + 1]
                if (top := requests[first].sampling.logprobs) is not None:
                    sampled.logprobs[index] = [
                        _logprob(scores[0][row], scores[1][row][:top], scores[2][row][:top])
                        for row in range(first, first + count + 1)
                    ]
            return sampled

        return wait


def _logprob(value: float, top_ids: list[int], top_values: list[float]) -> Logprob:
    return Logprob(value, list(zip(top_ids, top_values, strict=True)))
