"""What a caller asks for, with one name for each setting, whichever protocol it came in."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llm_service.chat.conversation import ChatMessage, Count, NamedChoice, ProcessorKwargs, Tool
from llm_service.chat.shapes import PlainText, ResponseFormat, Shape, StructuredOutputs
from protocol.errors import RequestError

MAX_CHOICES = 1024  # of one request, over all its prompts

Index = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
Word = Annotated[str, Meta(min_length=1, max_length=256)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_REASONING_SWITCHES = ("enable_thinking", "thinking")  # MiMo's and Qwen's templates read the first, Kimi's the second


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Request(Struct, kw_only=True, forbid_unknown_fields=True):
    """What chats and completions share. A sampling parameter left as None takes the server's default."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Index, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[Index], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    return_token_ids: bool = False
    request_id: str = ""  # the caller's own name for it
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0  # lower runs first
    min_tokens: Index = 0
    allowed_token_ids: Annotated[list[Index], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[Word], Meta(max_length=1024)] = []
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: Alternatives | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 is whatever fits
    truncation_side: Literal["left", "right"] = "left"
    return_tokens_as_token_ids: bool = False
    return_prompt_text: bool = False

    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=1024)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: ProcessorKwargs = msgspec.field(default_factory=ProcessorKwargs)
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1, lt=2**31)] = -1  # -1 is no limit
    include_reasoning: bool = True
    separate_reasoning: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    documents: list[dict[str, str]] | None = None
    echo: bool = False  # the answer starts with the assistant's turn that it continues

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        for name in self.chat_template_kwargs.keys() & {"messages", "tools", "chat_template"}:
            raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        self._check_tools()
        for i, message in enumerate(self.messages):
            if message.tool_calls and message.role != "assistant":
                raise RequestError(f"messages[{i}] has tool_calls, but is not the assistant's.", f"messages[{i}].role")
            if message.content is None and message.role != "assistant":
                raise RequestError(f"messages[{i}].content is required.", f"messages[{i}].content")
            if message.role == "developer":
                message.role = "system"
            message.reasoning_content = message.reasoning_content or message.reasoning
            message.reasoning = None

    def reasoning_switch(self) -> str | None:
        """The parameter that turns reasoning off, if one does."""
        if self.reasoning_effort == "none":
            return "reasoning_effort"
        if self.enable_thinking is False:
            return "enable_thinking"
        is_off = any(self.chat_template_kwargs.get(name) is False for name in _REASONING_SWITCHES)
        return "chat_template_kwargs" if is_off else None

    def template_variables(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The request's over the server's. A reasoning switch is set under every name that a template may read."""
        variables = defaults | _switches_in(defaults) | self.chat_template_kwargs
        variables |= _switches_in(self.chat_template_kwargs)
        if self.reasoning_switch():
            variables |= dict.fromkeys(_REASONING_SWITCHES, False)
        elif self.enable_thinking or self.reasoning_effort:
            variables |= dict.fromkeys(_REASONING_SWITCHES, True)
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        if self.documents:
            variables["documents"] = self.documents
        if not self.add_generation_prompt:
            variables["add_generation_prompt"] = False
        return variables

    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    def _check_tools(self) -> None:
        names = [tool.function.name for tool in self.tools]
        for i, name in enumerate(names):
            if name in names[:i] or name.endswith("\n"):  # the pattern's `$` lets a last newline through
                raise RequestError(f"tools[{i}] needs a name of its own, not {name!r}.", f"tools[{i}].function.name")
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
        if isinstance(self.tool_choice, NamedChoice) and (name := self.tool_choice.function.name) not in names:
            raise RequestError(f"tool_choice names {name[:256]!r}, which is not among the tools.", "tool_choice")


class CompletionRequest(Request, kw_only=True):
    prompt: str | Annotated[list[str | Index | list[Index]], Meta(min_length=1)]
    max_tokens: Index | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [one for one in self.prompt if not isinstance(one, int)]
        if 0 < len(several) < len(self.prompt):
            raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
        if len(several) * self.n > MAX_CHOICES:
            raise RequestError(f"A request can have at most {MAX_CHOICES} choices over all its prompts.", "prompt")
        return several or [[one for one in self.prompt if isinstance(one, int)]]


def shape_of(request: ChatRequest | CompletionRequest) -> Shape | None:
    """What the answer's text is held to."""
    if request.response_format is None or isinstance(request.response_format, PlainText):
        return request.structured_outputs
    if request.structured_outputs:
        raise RequestError("An answer cannot be held to response_format and another format too.", "response_format")
    return request.response_format


def _switches_in(variables: dict[str, Any]) -> dict[str, bool]:
    values = [variables[name] for name in _REASONING_SWITCHES if isinstance(variables.get(name), bool)]
    return dict.fromkeys(_REASONING_SWITCHES, all(values)) if values else {}
