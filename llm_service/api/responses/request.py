"""A Responses body, as a Chat Completions body."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_service.api.decoding import Json, convert, without_nulls
from llm_service.api.translation import Translation, text_part, type_of, unknown_type
from llm_service.chat.conversation import Count
from protocol.errors import RequestError

_STATELESS = "This server keeps no responses. Send the whole conversation in input, with store set to false."
_STATEFUL_FIELDS = ("previous_response_id", "previous_input_messages", "conversation", "prompt", "background")
_BOOKKEEPING = ("max_tool_calls", "stream_options", "client_metadata")  # the first counts built-in tools only
_CHAT_PARTS = ("text", "image_url", "video_url", "audio_url", "input_audio", "video", "file")


class _Text(Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponsesBody(Struct, kw_only=True):
    """Beside these, it takes the sampling and template fields of a chat."""

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    text: _Text = msgspec.field(default_factory=_Text)
    include: list[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any] | None = None


class _Call(Struct):
    name: str
    arguments: Any = None
    call_id: str | None = None


class _Result(Struct):
    output: str | list[Any] | None = None
    call_id: str | None = None


class _Said(Struct):
    text: str


class _Reasoning(Struct):
    content: list[_Said] | None = None
    summary: list[_Said] | None = None


class _Allowed(Struct):
    tools: list[dict[str, Any]]
    mode: Literal["auto", "required"] = "auto"


def as_chat(fields: Json, renames: dict[str, str]) -> Json:
    fields = without_nulls(fields)
    for name in filter(fields.get, _STATEFUL_FIELDS):
        raise RequestError(f"{name} is not supported. {_STATELESS}", name)
    body = convert(fields, ResponsesBody)
    if "message.output_text.logprobs" in body.include:
        raise RequestError("Log-probabilities are not given on this route. /v1/chat/completions has them.", "include")
    renames |= {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
    chat = Translation(renames)
    if body.instructions:
        chat.begin("system", "instructions", content=body.instructions)
    if isinstance(body.input, str):
        chat.begin("user", "input", content=body.input)
    else:
        for i, item in enumerate(body.input):
            _add_item(chat, item, f"input[{i}]")
    tools, tool_choice = _tools(body)
    return chat.body(
        {name: value for name, value in fields.items() if name not in (*body.__struct_fields__, *_BOOKKEEPING)},
        max_tokens=body.max_output_tokens,
        tools=tools,
        tool_choice=tool_choice,
        response_format=_response_format(body.text.format),
        verbosity=body.text.verbosity,
        truncate_prompt_tokens=-1 if body.truncation == "auto" else None,
    )


def _add_item(chat: Translation, item: Json, place: str) -> None:
    """An answer's reasoning, text and calls are items of their own, but one turn of a chat."""
    match type_of(item, place, default="message" if "role" in item else "item_reference"):
        case "message":
            message = convert(item, _Message, place)
            if message.role == "assistant":
                chat.turn("assistant", place)
            else:
                chat.begin(message.role, place)
            _add_content(chat, message.content, f"{place}.content")
        case "reasoning":
            reasoning = convert(item, _Reasoning, place)
            if said := reasoning.content or reasoning.summary:
                chat.add_reasoning("".join(one.text for one in said), place)
        case "function_call":
            call = convert(item, _Call, place)
            chat.add_call(call.call_id, call.name, call.arguments, place)
        case "function_call_output":
            result = convert(item, _Result, place)
            chat.begin("tool", place, tool_call_id=result.call_id)
            _add_content(chat, result.output, f"{place}.output")
        case "item_reference":
            raise unknown_type("item_reference", place, _STATELESS)
        case other:
            raise unknown_type(other, place)


def _add_content(chat: Translation, content: str | list[Any] | None, place: str) -> None:
    if isinstance(content, list):
        for i, part in enumerate(content):
            chat.add_part(_part(part, f"{place}[{i}]"), f"{place}[{i}]")
    elif content:
        chat.add_part(text_part(content), place)


def _part(part: Any, place: str) -> Json:
    kind = type_of(part, place)
    if kind in (*_CHAT_PARTS, "input_text", "output_text", "refusal"):
        return part
    if kind == "input_image" and (link := part.get("image_url")):
        link = link if isinstance(link, dict) else {"url": link}
        return {"type": "image_url", "image_url": {"detail": part.get("detail")} | link}
    if kind in ("input_image", "input_file"):
        file = {name: part.get(name) for name in ("file_id", "file_data", "file_url", "filename", "detail")}
        return {"type": "file", "file": without_nulls(file)}
    if kind == "input_video":
        return part | {"type": "video_url"}
    raise unknown_type(kind, place)


def _tools(body: ResponsesBody) -> tuple[list[Json], Any]:
    for i, tool in enumerate(body.tools):
        if (kind := type_of(tool, f"tools[{i}]")) != "function":
            raise unknown_type(kind, f"tools[{i}]", "This server runs no tools itself: offer a function.")
    tools = body.tools
    choice: Any = body.tool_choice
    if isinstance(choice, dict):
        match type_of(choice, "tool_choice"):
            case "function":
                choice = {"type": "function", "function": {"name": choice.get("name")}}
            case "allowed_tools":
                allowed = convert(choice, _Allowed, "tool_choice")
                names = {str(tool.get("name")) for tool in allowed.tools}
                tools = [tool for tool in tools if str(tool.get("name")) in names]
                choice = allowed.mode
            case other:
                raise unknown_type(other, "tool_choice")
    return [{"type": "function", "function": tool} for tool in tools], choice


def _response_format(shape: Json | None) -> Json | None:
    if shape and shape.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": shape}
    return shape
