"""OpenAI's tools, calls and results, in the form that each family's chat template expects."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from processors.text import typescript
from processors.text.template import Message
from protocol.errors import RequestError

PLAIN = "plain"  # for a template that knows nothing of tools

_PLAIN_TOOLS = """You can call these tools:
{tools}
To call tools, answer in this form, with one call on each line:
<tool_calls>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_calls>"""
_PLAIN_RESULT = "\nUse this to answer my question in plain words."  # without it, SmolVLM2 overlooks the result


@dataclass
class Conversation:
    """What a template is given. A content part of type "markup" is text of ours, in which control tokens count."""

    messages: list[Message]
    tools: list[Any] | None
    variables: Message

    def calls(self) -> Iterator[tuple[str, Message]]:
        """Each call of the history, with its name for error messages."""
        for i, message in enumerate(self.messages):
            for j, call in enumerate(message.get("tool_calls") or ()):
                yield f"messages[{i}].tool_calls[{j}]", call

    def results(self) -> Iterator[tuple[Message, int | None, str]]:
        """Each tool message, with the number and the function of the call that it answers. Clients reuse ids."""
        count, made = 0, dict[str | None, list[tuple[int | None, str]]]()
        for message in self.messages:
            if calls := message.get("tool_calls"):
                made |= {call.get("id"): [] for call in calls}
                for call in calls:
                    made[call.get("id")].append((count, call["function"]["name"]))
                    count += 1
            elif message["role"] == "tool":
                waiting = made.get(message.get("tool_call_id")) or [(None, message.get("name") or "tool")]
                yield message, *(waiting.pop(0) if len(waiting) > 1 else waiting[0])


def adapt(dialect: str, messages: Sequence[Message], tools: list[Any] | None, variables: Message) -> Conversation:
    chat = Conversation([dict(message) for message in messages], tools or None, dict(variables))
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": dict(call["function"])} for call in calls]
    DIALECTS[dialect](chat)
    return chat


def kimi_call_id(name: str, number: int) -> str:
    """The id is all that tells Kimi which function was called."""
    return f"functions.{name}:{number}"


def parts_of(message: Message) -> list[Message]:
    content = message.get("content") or ""
    return [_text(content)] if isinstance(content, str) else content


def _decode_arguments(chat: Conversation) -> None:
    for name, call in chat.calls():
        if isinstance(arguments := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = msgspec.json.decode(arguments.strip() or "{}", type=dict)
            except (ValueError, RecursionError):
                param = f"{name}.function.arguments"
                raise RequestError(f"{param} is not a JSON object.", param) from None


def _kimi(chat: Conversation) -> None:
    for message, number, name in list(chat.results()):
        if number is not None:
            message["tool_call_id"] = kimi_call_id(name, number)
    for number, (_, call) in enumerate(chat.calls()):
        call["id"] = kimi_call_id(call["function"]["name"], number)
    if chat.tools:
        chat.tools = msgspec.to_builtins(chat.tools, order="sorted")
        chat.variables["tools_ts_str"] = typescript.declare(chat.tools)


def _minimax_text(chat: Conversation) -> None:
    def write(functions: list[Message]) -> Iterator[Message]:
        for function in functions:
            yield _markup("<function_call>")
            yield _text(f"```typescript\nfunctions.{function['name']}({_json(function['arguments'])})\n```")

    for message, _, name in chat.results():
        message.update(role="function", name=name)
    _write_calls(chat, write)
    chat.tools = chat.tools and [tool["function"] for tool in chat.tools]


def _minimax_m1(chat: Conversation) -> None:
    for message, _, name in chat.results():
        message["name"] = name
    _write_calls(chat, _json_lines)


def _plain(chat: Conversation) -> None:
    for message, _, name in chat.results():
        content = [_text(f"The tool {name} returned: "), *parts_of(message), _text(_PLAIN_RESULT)]
        message.update(role="user", content=content)
    _write_calls(chat, _json_lines)
    if chat.tools:
        offer = _PLAIN_TOOLS.format(tools="\n".join(_json(tool["function"]) for tool in chat.tools))
        if (first := chat.messages[0])["role"] == "system":
            first["content"] = [*parts_of(first), _text(f"\n\n{offer}")]
        else:
            chat.messages.insert(0, {"role": "system", "content": offer})
        chat.tools = None


def _write_calls(chat: Conversation, write: Callable[[list[Message]], Iterator[Message]]) -> None:
    """For templates that would drop `tool_calls`: the calls become the text that the model wrote."""
    _decode_arguments(chat)
    for message in chat.messages:
        if calls := message.pop("tool_calls", None):
            said = [*parts_of(message), _text("\n")] if message.get("content") else []
            message["content"] = [*said, *write([call["function"] for call in calls])]


def _json_lines(functions: list[Message]) -> Iterator[Message]:
    yield _markup("<tool_calls>\n")
    yield from (_text(_json({"name": one["name"], "arguments": one["arguments"]}) + "\n") for one in functions)
    yield _markup("</tool_calls>")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _markup(text: str) -> Message:
    return {"type": "markup", "text": text}


DIALECTS: dict[str, Callable[[Conversation], None]] = {
    "mimo": _decode_arguments,
    "kimi": _kimi,
    "minimax_m2": _decode_arguments,
    "minimax_text": _minimax_text,
    "minimax_m1": _minimax_m1,
    PLAIN: _plain,
}
