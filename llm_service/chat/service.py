"""What every protocol calls: answer a chat, continue a prompt, count tokens, transcribe a recording."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from msgspec.structs import replace

from llm_service.chat.generation import Generation, count_biased
from llm_service.chat.prompts import Prompts
from llm_service.chat.request import ChatRequest, CompletionRequest, Request
from llm_service.chat.sampling import SamplingRules
from llm_service.chat.settings import ChatSettings
from llm_service.chat.uploads import Uploads
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Prompt
from processors.media.recipes import Sound
from processors.media.speech import OVERLAP, SPEECH_RATE
from protocol.errors import RequestError
from protocol.generation import Sampling

# The engine holds a copy of its settings for each choice, so these are summed over a request's choices.
MAX_BIASED_TOKENS = 4_000_000
MAX_GRAMMAR_CHARACTERS = 256_000_000
MAX_PROMPT_LOGPROBS = 10_000_000


@dataclass(frozen=True)
class Segment:
    """One window of a recording."""

    start_seconds: float
    end_seconds: float
    text: str


class ChatService:
    def __init__(self, service: LanguageService, max_media_parts: int, settings: ChatSettings) -> None:
        self._service = service
        self._prompts = Prompts(service, max_media_parts, settings)
        self.tokenizer = self._prompts.tokenizer
        self.uploads = Uploads(service, self._prompts.media)
        self.rules = SamplingRules(service, self.tokenizer.stop_token_ids, settings)
        self._spare_places = asyncio.Semaphore(service.admission.max_requests)

    async def close(self) -> None:
        self.uploads.close()
        await self._prompts.close()

    async def chat(self, request_id: str, body: ChatRequest) -> Generation:
        """Nothing is generated until the result's deltas are read."""
        tally = Tally()
        prompt, form, transcripts = await self._prompts.chat(request_id, body, tally)
        last = body.messages[-1]
        echoed = last.text() if body.echo and last.role == "assistant" else ""
        body.messages.clear()  # their base64 would otherwise be held until the last token
        sampling = replace(
            self.rules.resolve(body, len(prompt.token_ids), form.grammar),
            bad_words=await self._prompts.bad_words(body),
            reasoning_budget=form.reasoning_budget,
        )
        _check_cost(body, [prompt], sampling)
        generation = Generation(
            self._service,
            self.tokenizer,
            request_id,
            body,
            [(prompt, sampling)],
            tally,
            new_splitter=form.new_splitter,
            spare_places=self._spare_places,
        )
        generation.echoed = echoed
        if transcripts:
            generation.notes["transcripts"] = transcripts
        return generation

    async def complete(self, request_id: str, body: CompletionRequest) -> Generation:
        tally = Tally()
        prompts = await self._prompts.completion(body, tally)
        grammar = await self._prompts.completion_grammar(body, tally)
        shared = replace(
            self.rules.resolve(body, len(prompts[0].token_ids), grammar), bad_words=await self._prompts.bad_words(body)
        )
        _check_cost(body, prompts, shared)
        pairs = []
        for prompt in prompts:
            self.rules.check_ids(prompt.token_ids, "prompt")
            pairs.append((prompt, replace(shared, max_tokens=self.rules.max_tokens(body, len(prompt.token_ids)))))
        return Generation(
            self._service, self.tokenizer, request_id, body, pairs, tally, spare_places=self._spare_places
        )

    async def tokenize(self, request_id: str, body: ChatRequest | CompletionRequest) -> list[int]:
        """The prompt that the request would have, even if the context is too short for it. No image is decoded."""
        if isinstance(body, ChatRequest):
            prompt, _ = await self._prompts.conversation(request_id, body, Tally(), must_fit=False)
            return prompt.token_ids
        if not isinstance(body.prompt, str):
            raise RequestError("prompt must be one string.", "prompt")
        return (await self.tokenize_each(body))[0]

    async def tokenize_each(self, body: CompletionRequest) -> list[list[int]]:
        return [prompt.token_ids for prompt in await self._prompts.completion(body, Tally(), must_fit=False)]

    async def transcribe(
        self, request_id: str, data: bytes, tally: Tally, *, language: str | None, cache_salt: str
    ) -> AsyncGenerator[Segment, None]:
        """All windows are encoded at once, and come in order."""
        processor = self._service.processor
        if "audio" in processor.markers:
            raise RequestError("This model hears audio itself, so no Whisper is loaded. Send the recording in a chat.")
        windows = await self._prompts.media.plan_speech("file", data, cache_salt, language)
        texts = [asyncio.create_task(self._service.transcribe(request_id, window, tally)) for window in windows]
        start = 0
        try:
            for window, text in zip(windows, texts, strict=True):
                sound = processor.read_recipe(window.unit)
                assert isinstance(sound, Sound)
                end = sound.start + sound.num_samples
                if window is not windows[-1]:
                    end -= OVERLAP // 2  # the encoders divide an overlap at a pause, which only they see
                yield Segment(start / SPEECH_RATE, end / SPEECH_RATE, (await text).strip())
                start = end
        finally:
            for text in texts:
                text.cancel()
            await asyncio.gather(*texts, return_exceptions=True)


def _check_cost(body: Request, prompts: list[Prompt], sampling: Sampling) -> None:
    num_choices = body.n * len(prompts)
    num_biased = count_biased(sampling)
    num_scored = 0
    if sampling.prompt_logprobs is not None:
        num_scored = body.n * (1 + sampling.prompt_logprobs) * sum(len(prompt.token_ids) for prompt in prompts)
    for what, count, limit in (
        ("tokens in logit_bias, allowed_token_ids and bad_words", num_choices * num_biased, MAX_BIASED_TOKENS),
        ("characters of grammar", num_choices * len(sampling.grammar or ""), MAX_GRAMMAR_CHARACTERS),
        ("log-probabilities of prompt tokens", num_scored, MAX_PROMPT_LOGPROBS),
    ):
        if count > limit:
            raise RequestError(f"Over all its choices, the request has {count:,} {what}. The limit is {limit:,}.")
