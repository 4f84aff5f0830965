"""An engine in the test's own process, fed with given embeddings."""

import hashlib
import json
import os
from dataclasses import dataclass, field

import torch

from llm_service.engine.build import build_engine
from llm_service.engine.options import EngineOptions
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Delivered, Provide, Span, Submit
from tests import goldens
from tests.paths import MIMO


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    progress: object = None
    finish_reason: str = None
    error: str = None
    pages: list = field(default_factory=list)


def start(model, device, dtype="float32", overrides=None, **options):
    """`device` may be the `Ranks` of a group."""
    checkpoint = Checkpoint(ModelOptions(str(model), dtype=dtype, hf_overrides=json.dumps(overrides or {})))
    defaults = {"max_num_seqs": 16, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 64 << 20}
    defaults["enforce_eager"] = bool(os.environ.get("EPD_TEST_EAGER"))  # on a GPU, the same tests without graphs
    ranks = device if isinstance(device, Ranks) else Ranks(device)
    return build_engine(checkpoint, EngineOptions(**defaults | options), ranks).engine


def run(engine, submits, embeddings=None, fill=None):
    """`fill` answers a `Reserved` with the messages that a prefill worker would cause."""
    answers = {submit.request_id: Answer() for submit in submits}
    for submit in submits:
        engine.receive(submit)
    while True:
        needs = engine.take_needs()
        for need in needs:
            engine.receive(Provide(need.key, embeddings[need.key]))
        outputs = engine.step()
        for reserved in engine.report([], []).reservations if fill else ():
            for message in fill(reserved):
                engine.receive(message)
        if outputs is None and not engine.scheduler.requests:
            return list(answers.values())
        for output in outputs or []:
            answer = answers[output.request_id]
            if output.pages:
                answer.pages.append((output.pages.run, bytes(output.pages.data)))
                engine.receive(Delivered(output.request_id, output.pages.run.count))
            answer.token_ids += output.token_ids
            answer.logprobs += output.logprobs or []
            answer.progress = answer.progress or output.progress
            answer.finish_reason, answer.error = output.finish_reason, output.error


def last_logits(engine, submit, embeddings=None, steer=lambda step, logits: logits):
    """The answer, and the logits behind each of its tokens."""
    head, seen = engine.executor.runner.model.head, []
    compute = head.logits
    head.logits = lambda x: seen.append(compute(x)) or steer(len(seen) - 1, seen[-1])
    try:
        (answer,) = run(engine, [submit], embeddings)
    finally:
        del head.logits
    return answer, torch.cat(seen).float().cpu()


def forced_logits(engine, submit, token_ids, embeddings=None):
    """The logits of each decode step, when the sampler is made to choose `token_ids`."""

    def steer(step, logits):
        return (torch.arange(logits.shape[1], device=logits.device) == token_ids[step]).float()[None]

    answer, logits = last_logits(engine, submit, embeddings, steer)
    assert answer.token_ids == token_ids
    return logits


def golden_submit(family, case, sampling, embeddings, dtype=torch.float32):
    """The case with the golden's own embeddings as one unit, which is added to `embeddings`."""
    config = Checkpoint(ModelOptions(str(goldens.CHECKPOINTS[family]))).config
    if family == "mimo":
        kinds = {config["processor_config"][f"{kind}_token_id"]: kind for kind in ("image", "video", "audio")}
        rows = _mimo_rows(case, [kinds[token] for token in case.prompt_token_ids if token in kinds])
    else:
        kinds = {config["media_placeholder_token_id"]}
        rows = goldens.tensors(family).get(f"{case.name}.embeddings")
    places = [place for place, token in enumerate(case.prompt_token_ids) if token in kinds]
    key = hashlib.sha256(case.name.encode()).digest()
    if places:
        embeddings[key] = memoryview(rows.to(dtype).contiguous().view(torch.uint8).flatten().numpy())
    spans = [Span(key, place, row, 1, len(places)) for row, place in enumerate(places)]
    return Submit(case.name, case.prompt_token_ids, spans, sampling)


def _mimo_rows(case, kinds):
    media, tensors = json.loads((MIMO / "cases.json").read_text())["media"], goldens.tensors("mimo")
    visual, audio = [], []
    for part in case.media:
        entry = media[part.get("url") or part["data"]]
        if name := entry["tensors"].get("visual_embeds"):
            visual += tensors[name]
        if name := entry["tensors"].get("audio_embeds"):
            audio += tensors[name][: sum(entry.get("audio_tokens_per_pair", [entry["audio_tokens"]]))]
    return torch.stack([(audio if kind == "audio" else visual).pop(0) for kind in kinds]) if kinds else None
