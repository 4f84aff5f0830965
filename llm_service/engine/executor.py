"""Carries a plan out on every rank: rank 0 announces the step, all run it, and rank 0 samples."""

from collections.abc import Callable

import msgspec
import numpy as np
import torch

from llm_service.engine.grammar import Grammars
from llm_service.engine.runner import Runner
from llm_service.engine.sampler import sample, score
from llm_service.engine.scheduler import Plan, Sampled
from llm_service.engine.step import Step
from llm_service.engine.transfer import Download, upload
from llm_service.parallel.ranks import Ranks
from protocol.generation import Logprob


class Executor:
    def __init__(self, runner: Runner, ranks: Ranks, grammars: Grammars) -> None:
        self.runner, self._ranks, self._grammars = runner, ranks, grammars

    def announce(self, step: Step | None) -> None:
        """An empty step shows the others that rank 0 is alive, and None stops them."""
        if self._ranks.control.size > 1:
            self._ranks.share_bytes(msgspec.msgpack.encode(step))

    @torch.inference_mode()
    def start(self, plan: Plan) -> Callable[[], Sampled]:
        """Queues the step on the device. The function that it returns waits for the results."""
        runner, step, device = self.runner, plan.step, self._ranks.device
        self.announce(step)
        hidden = runner.run(step)

        scored = []
        for index, first, part in runner.prompt_logits(step, hidden):
            request = plan.requests[index]
            targets = upload(request.token_ids[first + 1 : first + 1 + len(part)], np.int64, device)
            scored.append((index, Download(score(part, targets, request.sampling.prompt_logprobs or 0))))

        indices = [index for index, chunk in enumerate(step.chunks) if chunk.samples]
        requests = [plan.requests[index] for index in indices]
        wanted = [request.sampling.logprobs for request in requests]
        chosen, errors = None, {}
        if (logits := runner.next_logits(step, hidden)) is not None:
            allowed, errors = self._grammars.allowed(requests, device)
            tokens = sample(logits, requests, [request.num_computed for request in requests], allowed)
            runner.remember(step, tokens)
            num_top = max((count for count in wanted if count is not None), default=None)
            chosen = Download([tokens] if num_top is None else [tokens, *score(logits, tokens, num_top)])

        def wait() -> Sampled:
            sampled = Sampled(errors={indices[row]: error for row, error in errors.items()})
            for index, download in scored:
                sampled.prompt_logprobs.setdefault(index, []).extend(map(_logprob, *download.wait()))
            token_ids, *scores = chosen.wait() if chosen else [[]]
            for row, (index, count) in enumerate(zip(indices, wanted, strict=True)):
                sampled.token_ids[index] = [token_ids[row]]
                if count is not None:
                    sampled.logprobs[index] = [_logprob(scores[0][row], scores[1][row][:count], scores[2][row][:count])]
            return sampled

        return wait

    @torch.inference_mode()
    def follow(self) -> None:
        """The whole life of a rank other than 0: the same collectives as `start`, in the same order."""
        runner, decoder = self.runner, msgspec.msgpack.Decoder(Step | None)
        while (step := decoder.decode(self._ranks.share_bytes())) is not None:
            if step.chunks:
                hidden = runner.run(step)
                for _ in runner.prompt_logits(step, hidden):
                    pass
                if runner.next_logits(step, hidden) is not None:
                    runner.remember(step, None)


def _logprob(value: float, top_ids: list[int], top_values: list[float]) -> Logprob:
    return Logprob(value, list(zip(top_ids, top_values, strict=True)))
