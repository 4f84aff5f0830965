"""A request's prompts. Rendering and tokenising happen off the event loop."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import msgspec

from llm_service.chat.answers import Form, Forms, needs_grammar
from llm_service.chat.errors import ContextOverflow
from llm_service.chat.media import Media
from llm_service.chat.request import ChatRequest, CompletionRequest, Request
from llm_service.chat.settings import ChatSettings
from llm_service.chat.waiting import on, timed
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Prompt
from processors.text.prompt import PromptBuilder
from processors.text.template import Message
from protocol.errors import RequestError

MAX_COUNTED_TOKENS = 1 << 21  # of a text that is counted or truncated, and so may be longer than the context
MAX_REQUEST_TOKENS = 1 << 23  # of all the prompts of a completion

_LONG_TEXT = 200_000  # characters


class Prompts:
    def __init__(self, service: LanguageService, max_media_parts: int, settings: ChatSettings | None = None) -> None:
        self._service = service
        self._settings = settings or ChatSettings()
        self._builder = PromptBuilder(service.checkpoint, service.processor, self._settings.template)
        self.tokenizer = self._builder.tokenizer
        self.media = Media(service, max_media_parts, self._settings)
        self._forms = Forms(service.checkpoint.family.name, self._builder.dialect, self.tokenizer)
        self._longest_token = max(map(len, self.tokenizer.vocabulary.values()))
        # Two pools, so that a short chat never queues behind a book.
        self._threads = ThreadPoolExecutor(4, "tokenise")
        self._long_text_threads = ThreadPoolExecutor(2, "tokenise-long")
        self._grammar_threads = ThreadPoolExecutor(4, "grammar")  # and a plain chat never behind a grammar

    async def close(self) -> None:
        await self.media.close()
        self._forms.trials.close()
        for threads in (self._threads, self._long_text_threads, self._grammar_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    async def completion(self, body: CompletionRequest, tally: Tally, *, must_fit: bool = True) -> list[Prompt]:
        """Ends at the first prompt that is too long."""
        given = body.prompts()
        limit = self._limit(body, must_fit)
        self._check_size(max(map(len, given)), limit, "prompt")
        prompts = []
        num_tokens = 0
        with timed(tally, "plan"):
            for one in given:
                token_ids = await self._tokenise(one, body, limit) if isinstance(one, str) else one
                prompts.append(self._fitted(Prompt(token_ids), body, limit, "prompt"))
                num_tokens += len(prompts[-1].token_ids)
                if num_tokens > MAX_REQUEST_TOKENS:
                    raise RequestError(f"The prompts total over {MAX_REQUEST_TOKENS:,} tokens. Send fewer.", "prompt")
        return prompts

    async def completion_grammar(self, body: CompletionRequest, tally: Tally) -> str | None:
        if not (body.structured_outputs or body.response_format):
            return None
        with timed(tally, "plan"), _shallow():
            if trial := await on(self._grammar_threads, self._forms.propose_for_completion, body):
                await self._forms.trials.wait_for(trial)
        return trial.grammar if trial else None

    async def chat(self, request_id: str, body: ChatRequest, tally: Tally) -> tuple[Prompt, Form, list[str]]:
        """The prompt, the form of its answer, and the transcript of each recording that entered it as text."""
        prompt, transcripts = await self.conversation(request_id, body, tally)
        propose = partial(self._forms.propose, body, prompt.token_ids)
        with timed(tally, "plan"), _shallow():
            form = await on(self._grammar_threads, propose) if needs_grammar(body) else propose()
            for trial in form.trials:
                await self._forms.trials.wait_for(trial)
        return prompt, form, transcripts

    async def conversation(
        self, request_id: str, body: ChatRequest, tally: Tally, *, must_fit: bool = True
    ) -> tuple[Prompt, list[str]]:
        messages: list[Message] = msgspec.to_builtins(body.messages)
        tools = msgspec.to_builtins(body.offered_tools())
        variables = body.template_variables(self._settings.template_variables)
        num_characters = sum(map(_text_length, messages)) + len(repr((tools, variables)))
        limit = self._limit(body, must_fit)
        self._check_size(num_characters, limit, "messages")
        layouts, transcripts = await self.media.plan(request_id, body, messages, tally)
        build = partial(
            self._builder.build,
            messages,
            layouts,
            tools,
            variables,
            continues=body.continue_final_message,
            first_ids=self.tokenizer.start_ids if body.add_special_tokens else (),
            limit=limit,
        )
        with timed(tally, "plan"), _shallow():
            prompt = await on(self._threads_for(num_characters), build)
        return self._fitted(prompt, body, limit, "messages"), transcripts

    async def bad_words(self, body: Request) -> tuple[tuple[int, ...], ...]:
        """Each word's tokens, as it is spelt at the start of a text and after a space."""

        def tokenise() -> tuple[tuple[int, ...], ...]:
            spellings = (lead + word.lstrip() for word in body.bad_words if word.strip() for lead in ("", " "))
            return tuple(tuple(self.tokenizer.encode(spelling)) for spelling in spellings)

        return await on(self._threads, tokenise) if body.bad_words else ()

    async def _tokenise(self, text: str, body: CompletionRequest, limit: int) -> list[int]:
        token_ids = await on(self._threads_for(len(text)), self.tokenizer.encode, text, limit)
        return self.tokenizer.start_ids + token_ids if body.add_special_tokens else token_ids

    def _threads_for(self, num_characters: int) -> ThreadPoolExecutor:
        return self._long_text_threads if num_characters > _LONG_TEXT else self._threads

    def _limit(self, body: Request, must_fit: bool) -> int:
        """Tokenising stops here."""
        if must_fit and not body.truncate_prompt_tokens:
            return self._service.max_model_len
        return max(self._service.max_model_len, MAX_COUNTED_TOKENS)

    def _check_size(self, num_characters: int, limit: int, param: str) -> None:
        """Spares the tokenizer a text that could not fit even if every token were the longest."""
        if num_characters > limit * self._longest_token:
            raise self._overflow(f"{num_characters} characters cannot fit", limit, param)

    def _fitted(self, prompt: Prompt, body: ChatRequest | CompletionRequest, limit: int, param: str) -> Prompt:
        if len(prompt.token_ids) > limit:
            raise self._overflow(f"the prompt has at least {len(prompt.token_ids)}, media included", limit, param)
        if not (num_kept := body.truncate_prompt_tokens):
            return prompt
        if num_kept < 0:
            num_asked = getattr(body, "max_completion_tokens", None) or body.max_tokens or 1
            num_kept = self._service.max_model_len - min(num_asked, self._service.max_model_len // 2)
        if len(prompt.token_ids) <= num_kept:
            return prompt
        if prompt.spans:
            raise RequestError("A prompt with media cannot be truncated. Send less.", "truncate_prompt_tokens")
        return Prompt(prompt.token_ids[-num_kept:] if body.truncation_side == "left" else prompt.token_ids[:num_kept])

    def _overflow(self, finding: str, limit: int, param: str) -> ContextOverflow:
        if limit == self._service.max_model_len:
            return ContextOverflow(f"This model's maximum context length is {limit} tokens: {finding}.", param)
        return ContextOverflow(f"At most {limit} tokens can be counted or truncated: {finding}.", param)


def _text_length(message: Message) -> int:
    content = message.get("content")
    texts = [part.get("text", "") for part in content] if isinstance(content, list) else []
    texts += [repr(call) for call in message.get("tool_calls", ())]
    return sum(len(text) for text in (*message.values(), *texts) if isinstance(text, str))


@contextmanager
def _shallow() -> Iterator[None]:
    """Arguments and schemas may come as strings, which the limit on a body's depth does not see into."""
    try:
        yield
    except RecursionError:
        raise RequestError("A schema, or the arguments of a call, are nested too deeply.", "messages") from None
