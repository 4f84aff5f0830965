"""A Messages body, as a Chat Completions body."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_service.api.decoding import Json, convert, without_nulls
from llm_service.api.errors import ApiError
from llm_service.api.translation import Translation, text_part, type_of, unknown_type
from protocol.errors import RequestError

_SERVER_SIDE = "This server runs no tools itself: offer one with an input_schema."
_STATELESS = "This server keeps no conversations: send the whole one in messages."
_CHAT_PARTS = ("image_url", "video_url", "audio_url", "input_audio")  # for media that the protocol has no block for
# Claude Code's first system block. It differs between requests, so no prefix would ever be found in the cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:.*\n?")

Content = str | list[dict[str, Any]]


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: Content


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, tag="json_schema"):
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None
    effort: str | None = None


class MessagesBody(Struct, kw_only=True):
    """Beside these, it takes `max_tokens`, `thinking`, and the sampling and template fields of a chat."""

    messages: list[_Turn]
    system: Content = ""
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    output_format: _Format | None = None  # the earlier place of `output_config.format`


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str


class _ToolUse(Struct):
    name: str
    input: Any = None
    id: str | None = None


class _ToolResult(Struct):
    tool_use_id: str | None = None
    content: Content | None = None
    is_error: bool | None = None


class _Inline(Struct, tag="base64"):
    data: str


class _Linked(Struct, tag="url"):
    url: str


class _Uploaded(Struct, tag="file"):
    file_id: str


class _PlainText(Struct, tag="text"):
    data: str


class _Blocks(Struct, tag="content"):
    content: Content


class _Image(Struct):
    source: _Inline | _Linked | _Uploaded


class _Document(Struct):
    source: _Inline | _Linked | _Uploaded | _PlainText | _Blocks
    title: str | None = None
    context: str | None = None


def as_chat(fields: Json, renames: dict[str, str]) -> Json:
    fields = without_nulls(fields)
    for name in filter(fields.get, ("mcp_servers", "container")):
        raise RequestError(f"{name} is not supported. {_SERVER_SIDE}", name)
    if fields.get("thread"):  # at this code, Anthropic's tool runner sends the whole conversation by itself
        raise ApiError(400, f"thread is not supported. {_STATELESS}", "thread", "thread_unsupported_request")
    if "compaction" in fields:
        raise RequestError(f"compaction is not supported. {_STATELESS}", "compaction")
    body = convert(fields, MessagesBody)
    renames |= {"stop": "stop_sequences", "response_format": "output_config.format", "enable_thinking": "thinking"}
    chat = Translation(renames)
    _add_system(chat, body.system)
    for i, turn in enumerate(body.messages):
        _add_turn(chat, turn, f"messages[{i}]")
    last = chat.messages[-1] if chat.messages else {}
    shape = body.output_config.format or body.output_format
    return chat.body(
        {name: value for name, value in fields.items() if name not in body.__struct_fields__},
        stop=body.stop_sequences,
        tools=[_tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools)],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=shape and {"type": "json_schema", "json_schema": {"schema": shape.schema}},
        reasoning_effort=body.output_config.effort,
        continue_final_message=last.get("role") == "assistant" and "tool_calls" not in last,
    )


def _add_system(chat: Translation, system: Content) -> None:
    if isinstance(system, list):
        for i, block in enumerate(system):
            if not _BILLING_LINE.fullmatch(str(block.get("text"))):
                chat.turn("system", "system")
                _add_block(chat, block, f"system[{i}]")
    elif system:
        chat.begin("system", "system")
        chat.add_part(text_part(system), "system")


def _add_turn(chat: Translation, turn: _Turn, place: str) -> None:
    """Turns of one role in a row are one turn. A tool's result is a block of the user's, but a turn of a chat."""
    if isinstance(turn.content, str) or not turn.content:
        chat.turn(turn.role, place)
        return _add_content(chat, turn.content, f"{place}.content")
    for i, block in enumerate(turn.content):
        inner = f"{place}.content[{i}]"
        kind = type_of(block, inner)
        if kind == "tool_result":
            result = convert(block, _ToolResult, inner)
            chat.begin("tool", inner, tool_call_id=result.tool_use_id)
            if result.is_error:
                chat.add_part(text_part("Error: "), inner)
            _add_content(chat, result.content or "", f"{inner}.content")
        elif kind == "tool_use":
            call = convert(block, _ToolUse, inner)
            chat.add_call(call.id, call.name, call.input, inner)
        elif kind == "thinking":
            chat.add_reasoning(convert(block, _Thinking, inner).thinking, inner)
        elif kind != "redacted_thinking":
            chat.turn(turn.role, place)
            _add_block(chat, block, inner)


def _add_content(chat: Translation, content: Content, place: str) -> None:
    if isinstance(content, str):
        return chat.add_part(text_part(content), place)
    for i, block in enumerate(content):
        _add_block(chat, block, f"{place}[{i}]")


def _add_block(chat: Translation, block: Json, place: str) -> None:
    match type_of(block, place):
        case "text":
            chat.add_part(text_part(convert(block, _Text, place).text), place)
        case "image":
            source = convert(block, _Image, place).source
            if isinstance(source, _Uploaded):
                chat.add_part(_file_part(source), place)
            else:
                chat.add_part({"type": "image_url", "image_url": _url(source)}, place)
        case "document":
            _add_document(chat, convert(block, _Document, place), place)
        case kind if kind in _CHAT_PARTS:
            chat.add_part(block, place)
        case other:
            raise unknown_type(other, place)


def _add_document(chat: Translation, document: _Document, place: str) -> None:
    for line in filter(None, (document.title, document.context)):
        chat.add_part(text_part(f"{line}\n"), place)
    match document.source:
        case _PlainText(data=text):
            chat.add_part(text_part(f"{text}\n"), place)
        case _Blocks(content=content):
            _add_content(chat, content, f"{place}.source.content")
        case source:
            chat.add_part(_file_part(source), place)


def _file_part(source: _Inline | _Linked | _Uploaded) -> Json:
    if isinstance(source, _Uploaded):
        return {"type": "file", "file": {"file_id": source.file_id}}
    return {"type": "file", "file": {"file_url" if isinstance(source, _Linked) else "file_data": _url(source)}}


def _url(source: _Inline | _Linked) -> str:
    return source.url if isinstance(source, _Linked) else f"data:;base64,{source.data}"


def _tool(fields: Json, place: str) -> Json:
    if (kind := type_of(fields, place, default="custom")) != "custom":
        raise unknown_type(kind, place, _SERVER_SIDE)
    tool = convert(fields, _Tool, place)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _tool_choice(choice: _ToolChoice) -> Json | str:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type
