"""Another protocol's request on its way to becoming a Chat Completions body."""

from dataclasses import dataclass, field
from typing import Any

from llm_service.api.decoding import Json, convert
from protocol.errors import RequestError

# A chat's, which a protocol with one answer and no log-probabilities has no way to honour.
_CHAT_ONLY = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "prompt_logprobs": None,
    "return_token_ids": False,
    "return_prompt_text": False,
    "echo": False,
}


@dataclass
class Translation:
    """`renames` leads from the chat's name for a field or a part to the caller's, for error messages."""

    renames: dict[str, str]
    messages: list[Json] = field(default_factory=list)

    def begin(self, role: str, place: str, **fields: Any) -> Json:
        """Adds a message, which came from `place`."""
        self.renames[f"messages[{len(self.messages)}]"] = place
        self.messages.append({"role": role, "content": [], **fields})
        return self.messages[-1]

    def turn(self, role: str, place: str) -> Json:
        """The last message if it has this role, and else a new one."""
        if self.messages and self.messages[-1]["role"] == role:
            return self.messages[-1]
        return self.begin(role, place)

    def add_part(self, part: Json, place: str) -> None:
        """To the last message."""
        content = self.messages[-1]["content"]
        self.renames[f"messages[{len(self.messages) - 1}].content[{len(content)}]"] = place
        content.append(part)

    def add_reasoning(self, text: str, place: str) -> None:
        self.turn("assistant", place).setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str | None, name: str, arguments: Any, place: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self.turn("assistant", place).setdefault("tool_calls", []).append(call)

    def body(self, others: Json, **translated: Any) -> Json:
        """`others` are the fields that the protocol does not name, among them the sampling parameters."""
        for name, neutral in _CHAT_ONLY.items():
            if others.get(name) not in (None, neutral):
                raise RequestError(f"{name} is not supported on this route. /v1/chat/completions has it.", name)
        for i in range(len(translated.get("tools", ()))):
            self.renames[f"tools[{i}].function"] = f"tools[{i}]"
            self.renames[f"tools[{i}].function.name"] = f"tools[{i}].name"
        for message in self.messages:
            if pieces := message.get("reasoning_content"):
                message["reasoning_content"] = "".join(pieces)
        given = {name: value for name, value in translated.items() if value is not None}
        return others | given | {"messages": self.messages}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def type_of(value: Any, place: str, default: str = "") -> str:
    return convert(convert(value, dict, place).get("type") or default, str, f"{place}.type")


def unknown_type(kind: str, place: str, advice: str = "") -> RequestError:
    return RequestError(f"{place}: the type {kind[:100]!r} is not supported. {advice}".strip(), f"{place}.type")
