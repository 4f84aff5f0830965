"""Chat messages as other providers and agent frameworks write them, put in the one form that we read."""

import json
from typing import Any

from llm_service.api.decoding import Json, without_nulls
from protocol.errors import RequestError

MAX_ENTRIES = 100_000  # messages, parts and calls of one conversation

# Clients keep notes of their own in messages, so unknown fields pass there. These would change the answer elsewhere.
_UNSUPPORTED = ("audio", "images", "tools")
_PART_BOOKKEEPING = ("cache_control", "modalities", "prompt_cache_breakpoint")
_LINK_OPTIONS = ("fps", "max_frames", "min_pixels", "max_pixels", "media_resolution")  # may stand beside the URL
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}  # by the part's type
_DATA_KEYS = {"image_url": "url", "video_url": "url", "audio_url": "url", "input_audio": "data", "file": "file_data"}
_NESTED = ("content", "tool_calls", "output")
_PART_TYPES = ("text", *_TEXT_KEYS, *_DATA_KEYS, "video", "image", "audio", "input_image", "input_file", "document")
_ROLES = {"function": "tool", "model": "assistant"}  # OpenAI's older name, and Gemini's
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def check_length(entries: Any, param: str) -> None:
    """Of a conversation in any protocol, before anything walks it: an entry costs far more than its few bytes."""
    level = [entries]
    num_entries = 0
    while lists := [one for one in level if isinstance(one, list)]:
        num_entries += sum(map(len, lists))
        if num_entries > MAX_ENTRIES:
            raise RequestError(f"{param} has over {MAX_ENTRIES:,} messages, parts and calls. Send fewer.", param)
        level = [entry.get(key) for one in lists for entry in one if isinstance(entry, dict) for key in _NESTED]


def tidy(fields: Json) -> None:
    """In place. What is malformed is left for validation to name."""
    messages = fields.get("messages")
    if not isinstance(messages, list):
        return
    check_length(messages, "messages")
    for i, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        for name in filter(message.get, _UNSUPPORTED):
            raise RequestError(f"messages[{i}].{name} is not supported.", f"messages[{i}].{name}")
        _tidy_content(message)
        _tidy_calls(message)
    if messages and isinstance(last := messages[-1], dict) and (last.get("partial") or last.get("prefix")):
        fields["continue_final_message"] = True


def _tidy_content(message: Json) -> None:
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role, role)
    content = message.get("content")
    if message.get("role") == "tool" and not isinstance(content, str) and not _is_parts(content):
        content = "" if content is None else json.dumps(content, ensure_ascii=False)
    reasoning = _text_of(message.get("reasoning_details") or message.get("thinking_blocks"))
    if isinstance(content, list):
        reasoning += "".join(_text_of(part) for part in content if _is_reasoning(part))
        content = [_tidy_part(part) for part in content if not _is_reasoning(part) and not _is_copy(part, message)]
    message["content"] = content or message.get("refusal") or content
    if not isinstance(message.get("reasoning"), str):
        reasoning += _text_of(message.pop("reasoning", None))
    if reasoning and not message.get("reasoning"):
        message["reasoning"] = reasoning


def _tidy_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    if "type" not in part and len(kinds := part.keys() & _DATA_KEYS) == 1:  # vLLM's short form
        part["type"] = kinds.pop()
    if not isinstance(kind := part.get("type"), str):
        return part
    if kind in _TEXT_KEYS:
        return {"type": "text", "text": part.get(_TEXT_KEYS[kind])}
    if part.get("uuid") and kind in _DATA_KEYS:  # its data may be left out, or null at either level
        link = part.get(kind) or {}
        if isinstance(link, dict):
            part[kind] = {_DATA_KEYS[kind]: ""} | without_nulls(link)
    if isinstance(link := part.get(kind), dict):
        link.pop("content_hash", None)
        part = {name: link.pop(name) for name in _LINK_OPTIONS if name in link} | part
    if part.get("media_resolution") == "default":  # Xiaomi's
        del part["media_resolution"]
    return {name: value for name, value in without_nulls(part).items() if name not in _PART_BOOKKEEPING}


def _tidy_calls(message: Json) -> None:
    if (function := message.get("function_call")) and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": function}]
    calls = message.get("tool_calls")
    for i, call in enumerate(calls if isinstance(calls, list) else ()):
        if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
            if not isinstance(function.get("arguments"), str | dict):
                function["arguments"] = json.dumps(function.get("arguments"), ensure_ascii=False)
            if isinstance(call.get("id"), int):
                call["id"] = str(call["id"])
            call["type"] = call.get("type") or "function"  # a call joined from a stream's pieces may have an empty one
            calls[i] = without_nulls(call)  # type: ignore[index]
    if isinstance(message.get("tool_call_id"), int):
        message["tool_call_id"] = str(message["tool_call_id"])


def _is_parts(content: Any) -> bool:
    """A tool's rows may have a `type` of their own. Media of a type that we do not know is left to be refused."""
    if not isinstance(content, list) or not all(isinstance(part, dict) and "type" in part for part in content):
        return False
    return not content or any(part["type"] in _PART_TYPES for part in content)


def _is_copy(part: Any, message: Json) -> bool:
    """LangChain leaves Anthropic's block for a call in the content, beside the same call in `tool_calls`."""
    return isinstance(part, dict) and part.get("type") == "tool_use" and bool(message.get("tool_calls"))


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _text_of(reasoning: Any) -> str:
    """Providers nest its text in lists and objects, beside signatures and encrypted copies, which are no use."""
    if isinstance(reasoning, list):
        return "".join(map(_text_of, reasoning))
    if isinstance(reasoning, dict):
        return _text_of(reasoning.get("thinking") or reasoning.get("text") or reasoning.get("summary"))
    return reasoning if isinstance(reasoning, str) else ""
