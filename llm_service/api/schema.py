"""Request bodies. A parameter that is not declared here is refused by name."""

import re
from codecs import BOM_UTF8
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from protocol.errors import RequestError

MAX_CHOICES = 1024  # of one request, over all its prompts

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]

# Accepted and dropped, because they cannot change an answer.
BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction"),
}
# Not supported, except with the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "functions": ([],),
}
# Clients keep notes of their own in messages, so unknown fields pass there. These would change the answer elsewhere.
_UNSUPPORTED_IN_MESSAGES = ("function_call", "audio", "images", "partial", "prefix")
_PART_BOOKKEEPING = ("cache_control", "uuid")
_REASONING_SWITCHES = ("enable_thinking", "thinking")  # MiMo's template reads the first, and Kimi's the second


class Link(Struct, forbid_unknown_fields=True):
    url: str
    detail: Literal["auto", "low", "high"] | None = None
    format: str | None = None  # not read: the bytes choose the decoder


class Recording(Struct):
    data: str  # base64. Its `format` is not read: the bytes choose the decoder


class ProcessorKwargs(Struct, kw_only=True, forbid_unknown_fields=True):
    """For a whole request. A picture's part may also have them, and its own come first."""

    fps: Annotated[float, Meta(ge=1e-3, le=1000)] | None = None
    max_frames: Count | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    use_audio_in_video: bool | None = None
    alpha: Literal["white", "discard"] | None = None


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(ProcessorKwargs, tag="image_url"):
    image_url: Link | str


class VideoPart(ProcessorKwargs, tag="video_url"):
    video_url: Link | str


class AudioPart(Struct, tag="audio_url", forbid_unknown_fields=True):
    audio_url: Link | str


class RecordingPart(Struct, tag="input_audio", forbid_unknown_fields=True):
    input_audio: Recording


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]+$", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class Name(Struct):
    name: str


class NamedChoice(Struct, tag="function"):
    function: Name


class Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Struct, tag="function"):
    function: Invocation
    id: str = ""


class NamedSchema(Struct):
    schema: dict[str, Any]


class PlainText(Struct, tag="text"):
    pass


class JsonObject(Struct, tag="json_object", forbid_unknown_fields=True):
    pass


class JsonSchema(Struct, tag="json_schema"):
    json_schema: NamedSchema


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | ImagePart | VideoPart | AudioPart | RecordingPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    """What both routes take. A sampling parameter left as None takes the checkpoint's default."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[Index, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[Index], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    return_token_ids: bool = False


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=1024)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: PlainText | JsonObject | JsonSchema | None = None
    reasoning_effort: Literal["none", "medium"] = "medium"  # the models have no other levels
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: ProcessorKwargs = msgspec.field(default_factory=ProcessorKwargs)

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        for name in self.chat_template_kwargs.keys() & {"messages", "tools"}:
            raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        if self.reasoning_switch():
            self.chat_template_kwargs |= dict.fromkeys(_REASONING_SWITCHES, False)
        self._check_tools()
        for i, message in enumerate(self.messages):
            if message.tool_calls and message.role != "assistant":
                raise RequestError(f"messages[{i}] has tool_calls, but is not the assistant's.", f"messages[{i}].role")
            if message.content is None and message.role != "assistant":
                raise RequestError(f"messages[{i}].content is required.", f"messages[{i}].content")
            if message.role == "developer":
                message.role = "system"
            message.reasoning_content, message.reasoning = message.reasoning_content or message.reasoning, None

    def reasoning_switch(self) -> str | None:
        """The parameter that turns reasoning off, if one does."""
        if self.reasoning_effort == "none":
            return "reasoning_effort"
        is_off = any(self.chat_template_kwargs.get(name) is False for name in _REASONING_SWITCHES)
        return "chat_template_kwargs" if is_off else None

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


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | Index | list[Index]], Meta(min_length=1)]
    max_tokens: Index | None = None
    logprobs: Alternatives | None = None
    echo: bool = False

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [one for one in self.prompt if not isinstance(one, int)]
        if 0 < len(several) < len(self.prompt):
            raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
        if len(several) * self.n > MAX_CHOICES:
            raise RequestError(f"A request can have at most {MAX_CHOICES} choices over all its prompts.", "prompt")
        return several or [[one for one in self.prompt if isinstance(one, int)]]


B = TypeVar("B", bound=Body)


def parse(data: bytes | bytearray, kind: type[B], max_depth: int) -> B:
    too_deep = f"The body is nested over the limit of {max_depth} levels (--max-json-depth)."
    try:
        fields = msgspec.json.decode(data.removeprefix(BOM_UTF8) if data.startswith(BOM_UTF8) else data, type=dict)
    except RecursionError:
        raise RequestError(too_deep) from None
    except UnicodeDecodeError:
        raise RequestError("The body is not UTF-8.") from None
    except ValueError as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None
    for name, value in fields.items():
        if _is_deeper(value, max_depth - 1):
            raise RequestError(too_deep, name[:100])
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and name not in BOOKKEEPING and value not in NEUTRAL.get(name, ())
    }
    for name in given:
        if name not in kind.__struct_fields__:
            raise RequestError(f"The parameter {name[:100]!r} is not supported.", name[:100])
    if isinstance(messages := given.get("messages"), list):
        _tidy(messages)
    try:
        return msgspec.convert(given, kind, strict=False, str_keys=True)  # some languages write 4 as 4.0, or as "4"
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, RequestError):
            raise error.__cause__ from None
        named = re.search(r"`\$\.([^`]+)`$", str(error)) or re.search(r"field `(\w+)`$", str(error))
        raise RequestError(str(error).replace("`$.", "`")[-500:], named[1] if named else None) from None


def _tidy(messages: list[Any]) -> None:
    for i, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        for name in filter(message.get, _UNSUPPORTED_IN_MESSAGES):
            raise RequestError(f"messages[{i}].{name} is not supported.", f"messages[{i}].{name}")
        for part in content if isinstance(content := message.get("content"), list) else ():
            if isinstance(part, dict):
                for name in [name for name, value in part.items() if value is None or name in _PART_BOOKKEEPING]:
                    del part[name]


def _is_deeper(value: Any, levels: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    while level and levels > 0:
        children = (one.values() if type(one) is dict else one for one in level)
        level, levels = [item for items in children for item in items if type(item) in (dict, list)], levels - 1
    return bool(level)
