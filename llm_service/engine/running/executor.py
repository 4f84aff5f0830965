"""The executor, which carries a plan out on every rank: rank 0 announces the step, all run it, and rank 0 samples."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.grammar import Grammars
from llm_service.engine.running.runner import Runner
from llm_service.engine.running.sampler import Draw, Sampler, score
from llm_service.engine.running.transfer import Download, upload
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.step import Step
from llm_service.parallel.ranks import Ranks
from protocol.generation import Logprob

Order = Step | Literal["collect", "stop"]  # "collect" ends the oldest step of a pipeline
_Fetch = Callable[[Tensor], Callable[[], Any]]  # begins a download, and gives the way to wait for it


class Executor:
    def __init__(self, runner: Runner, ranks: Ranks, grammars: Grammars) -> None:
        self.runner = runner
        self.sampler = Sampler(runner.limits.num_seats, runner.model.sizes.vocab, ranks.device, runner.speculator)
        self._ranks = ranks
        self.grammars = grammars

    def announce(self, order: Order) -> None:
        """Rank 0 waits for the others only to stop them, or with an empty step, which shows that all are alive."""
        if self._ranks.control.size > 1:
            send = self._ranks.post_bytes if order and order != "stop" else self._ranks.share_bytes
            send(msgspec.msgpack.encode(order))

    @torch.inference_mode()
    def start(self, plan: Plan) -> Callable[[], Sampled]:
        """Queues the step on the device. The function that it returns waits for the results."""
        self.announce(plan.step)
        hidden = self.runner.run(plan.step, plan.imported)
        is_piped = hidden is not None and self._ranks.stage.size > 1
        results: Callable[[], Sampled] = Sampled
        if hidden is not None and not is_piped:
            results = self._sample(plan, hidden)
        downloads = self._finish(plan.step)

        @torch.inference_mode()
        def wait() -> Sampled:
            if is_piped:
                self.announce("collect")
                sampled = self._sample(plan, self.runner.collect(plan.step))()
            else:
                sampled = results()
            sums = [download() for download in downloads]
            if plan.step.census:
                (sampled.expert_tokens,) = sums.pop()
            sampled.exported = sums
            return sampled

        return wait

    @torch.inference_mode()
    def follow(self) -> None:
        """The whole life of a rank other than 0: the same collectives as `start`, in the same order."""
        stage = self._ranks.stage
        orders = queue.SimpleQueue[Order]()
        piped = deque[Step]()  # steps that later stages are still running
        threading.Thread(target=self._listen, args=(orders,), daemon=True).start()
        while (order := orders.get()) != "stop":
            if isinstance(order, Step):
                hidden = self.runner.run(order)
                if hidden is not None and stage.size == 1:
                    self._share_logits(order, hidden)
                elif hidden is not None and stage.rank == 0:
                    piped.append(order)
                self._finish(order)
            elif stage.rank == 0:
                step = piped.popleft()
                self._share_logits(step, self.runner.collect(step))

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

    def _finish(self, step: Step) -> list[Callable[[], Any]]:
        """Drafts, then sums the exports and the census over the ranks. Rank 0 gets a way to download each."""
        runner = self.runner
        world = self._ranks.world
        if runner.speculator and step.chunks:
            runner.speculator.propose(step)
        sums: list[tuple[Tensor, Callable[[], object], _Fetch]] = []
        for copy in step.exports:
            sums.append((*runner.pages.read(copy), runner.pages.download))
        if step.census:
            counts = runner.count_expert_tokens()
            sums.append((counts, world.sum_later(counts), lambda total: Download([total]).wait))
        if world.rank:
            return []
        return [self._download(tensor, wait, fetch) for tensor, wait, fetch in sums]

    def _download(self, tensor: Tensor, wait: Callable[[], object], fetch: _Fetch) -> Callable[[], Any]:
        def begin() -> Callable[[], Any]:
            wait()
            return fetch(tensor)

        early = begin() if self._ranks.stage.size == 1 else None  # a pipeline's later stages are still to come
        return lambda: (early or begin())()

    def _sample(self, plan: Plan, hidden: Tensor) -> Callable[[], Sampled]:
        prompt_scores = self._score_prompts(plan, hidden)
        next_tokens = self._choose_tokens(plan, hidden)

        def wait() -> Sampled:
            sampled = next_tokens()
            for index, download in prompt_scores:
                sampled.prompt_logprobs.setdefault(index, []).extend(map(_logprob, *download.wait()))
            return sampled

        return wait

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> list[tuple[int, Download]]:
        """The logprobs of prompt tokens, in pieces, each with the index of its chunk."""
        pieces = []
        for index, first, logits in self.runner.prompt_logits(plan.step, hidden):
            request = plan.requests[index]
            targets = upload(request.token_ids[first + 1 : first + 1 + len(logits)], np.int64, self._ranks.device)
            pieces.append((index, Download(score(logits, targets, request.sampling.prompt_logprobs or 0))))
        return pieces

    def _choose_tokens(self, plan: Plan, hidden: Tensor) -> Callable[[], Sampled]:
        logits = self.runner.next_logits(plan.step, hidden)
        if logits is None:
            return Sampled
        draws: list[Draw] = []  # one for each row of logits
        first_rows: dict[int, int] = {}  # by the index of each chunk that samples
        for index, (request, chunk) in enumerate(zip(plan.requests, plan.step.chunks, strict=True)):
            if chunk.samples:
                first_rows[index] = len(draws)
                position = chunk.start + len(chunk.token_ids) - chunk.num_guesses
                draws += (Draw(request, chunk.seat, position + depth, depth) for depth in range(1 + chunk.num_guesses))
        requests = [draw.request for draw in draws]
        allowed, errors = self.grammars.allowed(requests, self._ranks.device)
        tokens = self.sampler.sample(logits, draws, allowed)
        num_accepted = self.runner.remember(plan.step, tokens)
        self.sampler.count(draws, tokens)

        chosen = Download([tokens] if num_accepted is None else [tokens, num_accepted])
        num_tops = [request.sampling.logprobs for request in requests if request.sampling.logprobs is not None]
        scored = Download(score(logits, tokens, max(num_tops))) if num_tops else None

        def wait() -> Sampled:
            sampled = Sampled(errors={index: errors[row] for index, row in first_rows.items() if row in errors})
            token_ids, *accepted = chosen.wait()
            counts = accepted[0] if accepted else [0] * len(first_rows)
            values, top_ids, top_values = scored.wait() if scored else ([], [], [])
            for (index, first), count in zip(first_rows.items(), counts, strict=True):
                sampled.token_ids[index] = token_ids[first : first + count + 1]
                num_top = requests[first].sampling.logprobs
                if num_top is not None:
                    sampled.logprobs[index] = [
                        _logprob(values[row], top_ids[row][:num_top], top_values[row][:num_top])
                        for row in range(first, first + count + 1)
                    ]
            return sampled

        return wait


def _logprob(value: float, top_ids: list[int], top_values: list[float]) -> Logprob:
    return Logprob(value, list(zip(top_ids, top_values, strict=True)))
