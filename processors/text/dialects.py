"""History rules: tools, calls and results in the form that a chat template expects. A `Family` row names its own."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import msgspec

from modeling.registry import find_markup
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
_HERMES_TOOLS = """# Tools

You can call the functions whose signatures stand between <tools></tools>:
<tools>
{tools}
</tools>

Write each call as a JSON object between <tool_call></tool_call>:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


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
        """Each tool message, with the number and the function of the call that it answers.

        Clients reuse ids, and some send none: a result without one answers the first call that still waits.
        """
        names: list[str] = []  # of every call so far
        numbers_by_id: dict[str | None, list[int]] = {}
        waiting: dict[int, None] = {}  # the last turn's unanswered calls, in order
        for message in self.messages:
            if calls := message.get("tool_calls"):
                numbers_by_id |= {call.get("id"): [] for call in calls}
                waiting = dict.fromkeys(range(len(names), len(names) + len(calls)))
                for call in calls:
                    numbers_by_id[call.get("id")].append(len(names))
                    names.append(call["function"]["name"])
            elif message["role"] == "tool":
                call_id = message.get("tool_call_id")
                numbers = numbers_by_id.get(call_id, []) if call_id else list(islice(waiting, 1))
                if not numbers:
                    yield message, None, message.get("name") or "tool"
                    continue
                number = numbers.pop(0) if len(numbers) > 1 else numbers[0]
                waiting.pop(number, None)
                yield message, number, names[number]


def adapt(dialect: str, messages: Sequence[Message], tools: list[Any] | None, variables: Message) -> Conversation:
    chat = Conversation([dict(message) for message in messages], tools or None, dict(variables))
    for message in chat.messages:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": dict(call["function"])} for call in calls]
    find_markup(dialect).history_rules()(chat)
    return chat


def kimi_call_id(name: str, number: int) -> str:
    """The id is all that tells Kimi which function was called."""
    return f"functions.{name}:{number}"


def parts_of(message: Message) -> list[Message]:
    content = message.get("content") or ""
    return [_text(content)] if isinstance(content, str) else content


def decode_arguments(chat: Conversation) -> None:
    """For templates that want arguments as an object."""
    for name, call in chat.calls():
        if isinstance(arguments := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = msgspec.json.decode(arguments.strip() or "{}", type=dict)
            except ValueError:
                param = f"{name}.function.arguments"
                raise RequestError(f"{param} must be a JSON object.", param) from None


def kimi(chat: Conversation) -> None:
    for message, number, name in list(chat.results()):
        if number is not None:
            message["tool_call_id"] = kimi_call_id(name, number)
    for number, (_, call) in enumerate(chat.calls()):
        call["id"] = kimi_call_id(call["function"]["name"], number)
    if chat.tools:
        chat.tools = msgspec.to_builtins(chat.tools, order="sorted")
        chat.variables["tools_ts_str"] = typescript.declare(chat.tools)


def minimax_text(chat: Conversation) -> None:
    def write(functions: list[Message]) -> Iterator[Message]:
        for function in functions:
            yield _markup("<function_call>")
            yield _text(f"```typescript\nfunctions.{function['name']}({_json(function['arguments'])})\n```")

    for message, _, name in chat.results():
        message.update(role="function", name=name)
    _write_calls(chat, write)
    chat.tools = chat.tools and [tool["function"] for tool in chat.tools]


def minimax_m1(chat: Conversation) -> None:
    for message, _, name in chat.results():
        message["name"] = name
    _write_calls(chat, _json_lines)


def plain(chat: Conversation) -> None:
    for message, _, name in chat.results():
        content = [_text(f"The tool {name} returned: "), *parts_of(message), _text(_PLAIN_RESULT)]
        message.update(role="user", content=content)
    _write_calls(chat, _json_lines)
    if chat.tools:
        _offer_tools(chat, _PLAIN_TOOLS.format(tools="\n".join(_json(tool["function"]) for tool in chat.tools)))


def hermes(chat: Conversation) -> None:
    """For a model that was trained on `<tool_call>` blocks of JSON, though its template does not write them."""

    def write(functions: list[Message]) -> Iterator[Message]:
        blocks = (f"<tool_call>\n{_call_json(function)}\n</tool_call>" for function in functions)
        yield _text("\n".join(blocks))

    _write_calls(chat, write)
    turns: list[Message] = []
    for is_result, run in groupby(chat.messages, key=lambda message: message["role"] == "tool"):
        if not is_result:
            turns += run
            continue
        content: list[Message] = []
        for message in run:
            opening = "\n<tool_response>\n" if content else "<tool_response>\n"
            content += [_text(opening), *parts_of(message), _text("\n</tool_response>")]
        turns.append({"role": "user", "content": content})
    chat.messages = turns
    if chat.tools:
        _offer_tools(chat, _HERMES_TOOLS.format(tools="\n".join(map(_json, chat.tools))))


def _offer_tools(chat: Conversation, offer: str) -> None:
    """For templates that would drop `tools`: they end the system turn."""
    if (first := chat.messages[0])["role"] == "system":
        first["content"] = [*parts_of(first), _text(f"\n\n{offer}")]
    else:
        chat.messages.insert(0, {"role": "system", "content": offer})
    chat.tools = None


def _write_calls(chat: Conversation, write: Callable[[list[Message]], Iterator[Message]]) -> None:
    """For templates that would drop `tool_calls`: the calls become the text that the model wrote."""
    decode_arguments(chat)
    for message in chat.messages:
        if calls := message.pop("tool_calls", None):
            said = [*parts_of(message), _text("\n")] if message.get("content") else []
            message["content"] = [*said, *write([call["function"] for call in calls])]


def _json_lines(functions: list[Message]) -> Iterator[Message]:
    yield _markup("<tool_calls>\n")
    yield from (_text(_call_json(function) + "\n") for function in functions)
    yield _markup("</tool_calls>")


def _call_json(function: Message) -> str:
    return _json({"name": function["name"], "arguments": function["arguments"]})


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _markup(text: str) -> Message:
    return {"type": "markup", "text": text}
