"""Chat messages and the planned layouts of their media, to the token ids and spans of a prompt."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from modeling.loading.checkpoint import Checkpoint
from modeling.registry import find_markup
from processors.base import Processor
from processors.layout import Layout, Prompt, Rows, Work, rotary_positions
from processors.text.dialects import PLAIN, Conversation, adapt, parts_of
from processors.text.template import ChatTemplate, Message
from processors.text.tokenizer import BREAK, any_of, load_tokenizer, matches
from protocol.errors import RequestError
from protocol.generation import Span
from protocol.units import Modality

PART_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "video_url": "video",
    "video": "video",  # a list of frames
    "audio_url": "audio",
    "input_audio": "audio",
    "file": "image",  # until its bytes have said what it is
}
_CUT = "\ud801"  # marks where a continued turn ends. Like `BREAK`, it cannot stand in a client's text


class PromptBuilder:
    """Blocking and thread-safe. Media positions and turn boundaries come from the messages' structure alone."""

    def __init__(self, checkpoint: Checkpoint, processor: Processor, template_source: str | None = None) -> None:
        self.tokenizer = load_tokenizer(checkpoint)
        self._template = template = ChatTemplate(checkpoint, self.tokenizer.named_tokens, template_source)
        self._markers = processor.markers
        self._marker = re.compile(f"({any_of(self._markers.values())})")
        self._guard = _Guard({*self.tokenizer.controls, *(marker.strip() for marker in self._markers.values())})
        # Templates drop what they do not understand without a word, so ask this one what it can write.
        self._takes_strings = template.writes("A probe.", _turn_of("user", "A probe."))
        self._written = {k for k, m in self._markers.items() if template.writes(m, _turn_of("user", [{"type": k}]))}
        hello = self._turn(_turn_of("user", "Hello."))
        self._takes_late_system = template.writes("A probe.", hello, self._turn(_turn_of("system", "A probe.")))
        result = self._turn(_turn_of("tool", "A probe.") | {"name": "a", "tool_call_id": "a"})
        self._takes_lone_result = template.writes("A probe.", hello, result)
        knows_tools = template.writes("a_probe", hello, tools=[{"type": "function", "function": {"name": "a_probe"}}])
        family = checkpoint.family.name
        self.dialect = family if knows_tools or not find_markup(family).needs_template else PLAIN

    def build(
        self,
        messages: Sequence[Message],
        layouts: Sequence[Layout] = (),
        tools: list[Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        *,
        continues: bool = False,
        first_ids: Sequence[int] = (),
        limit: int | None = None,
    ) -> Prompt:
        """`messages` are in OpenAI's form, and `layouts` has one entry for each of their media parts, in order.

        With `continues`, the prompt ends inside the last turn. One with over `limit` tokens may lack some of its text.
        """
        media = list(media_parts(messages))
        chat = adapt(self.dialect, messages, tools, template_kwargs or {})
        split = self._marker.split(self._render(chat, continues))
        if split[1::2] != [self._markers[modality] for _, modality, _ in media]:
            raise RequestError("The model's chat template has no place for media in one of these turns.", "messages")

        prompt = Prompt(list(first_ids))
        pending = [split[0]]

        def encode_pending() -> None:
            room = None if limit is None else limit - len(prompt.token_ids)
            if room is None or room >= 0:
                prompt.token_ids += self.tokenizer.encode("".join(pending), room)
            pending.clear()

        for (name, _, _), layout, following in zip(media, layouts, split[2::2], strict=True):
            for piece in (*layout.pieces, following):
                if isinstance(piece, str):
                    pending.append(piece)
                    continue
                encode_pending()
                if isinstance(piece, int):
                    prompt.token_ids.append(piece)
                else:
                    _place(prompt, piece, Work(piece.unit, layout.sources[piece.unit.source], name))
        encode_pending()
        prompt.rotary_positions = rotary_positions(prompt, layouts)
        return prompt

    def _render(self, chat: Conversation, continues: bool) -> str:
        variables = self._guard(chat.variables)
        if continues:
            last = chat.messages[-1]
            last["content"] = [*parts_of(last), {"type": "markup", "text": _CUT}]
            variables["add_generation_prompt"] = False
        turns = [self._turn(message) for message in chat.messages]
        follows_call = False
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                follows_call = bool(turn.get("tool_calls"))
            is_late_system = turn["role"] == "system" and index > 0
            is_lone_result = turn["role"] == "tool" and not follows_call  # its call was trimmed from the history
            if (is_late_system and not self._takes_late_system) or (is_lone_result and not self._takes_lone_result):
                turn["role"] = "user"
        text, cut, _ = self._template.render(turns, self._guard(chat.tools), variables).partition(_CUT)
        if continues and not cut:
            raise RequestError("The model's chat template drops the message that is to be continued.", "messages")
        return text

    def _turn(self, message: Message) -> Message:
        # A null field would be printed as "None".
        turn = {k: self._guard(v) for k, v in message.items() if v is not None and k != "content"}

        # Runs of text become one part, because some templates read only the first.
        parts: list[Message] = []
        for kind, group in groupby(map(self._part, parts_of(message)), key=lambda part: part["type"]):
            if kind == "text":
                parts.append({"type": kind, "text": "".join(part["text"] for part in group)})
            else:
                parts += group
        if turn["role"] == "tool" and "name" in turn:  # MiniMax-M1 looks for it in the parts
            parts = [part | {"name": turn["name"]} for part in parts]
        if self._takes_strings and len(parts) == 1 and parts[0]["type"] == "text":
            return turn | {"content": parts[0]["text"]}
        return turn | {"content": parts}

    def _part(self, part: Message) -> Message:
        if part["type"] == "text":
            return {"type": "text", "text": self._guard(part["text"])}
        if part["type"] == "markup":
            return part | {"type": "text"}
        modality = PART_MODALITIES[part["type"]]
        if modality in self._written:
            return {"type": modality}
        return {"type": "text", "text": self._markers[modality]}


def media_parts(messages: Sequence[Message]) -> Iterator[tuple[str, Modality, Message]]:
    """Each media part in prompt order, with its name for error messages."""
    for i, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        for j, part in enumerate(content):
            if part["type"] != "text":
                yield f"messages[{i}].content[{j}]", PART_MODALITIES[part["type"]], part


def _turn_of(role: str, content: str | list[Message]) -> Message:
    return {"role": role, "content": content}


def _place(prompt: Prompt, rows: Rows, work: Work) -> None:
    if rows.count:
        prompt.spans.append(Span(rows.unit.key, len(prompt.token_ids), rows.offset, rows.count, rows.unit.num_rows))
        prompt.token_ids += [rows.token_id] * rows.count
        prompt.work.setdefault(rows.unit.key, work)
        prompt.num_media_tokens[rows.modality] = prompt.num_media_tokens.get(rows.modality, 0) + rows.count


class _Guard:
    """Puts a `BREAK` wherever a client's string spells a reserved one, or could with the help of its neighbours.

    A needless break is harmless: the tokenizer drops it before splitting the text.
    """

    def __init__(self, reserved: Iterable[str]) -> None:
        reserved = sorted(reserved)
        rests = {first: [text[1:] for text in group] for first, group in groupby(reserved, key=lambda text: text[0])}
        starts = (f"{re.escape(first)}(?={any_of(texts)})" for first, texts in rests.items())
        self._start = re.compile("|".join(starts) or "(?!)")  # the first character of a reserved string
        self._heads = {text[:end] for text in reserved for end in range(1, len(text))}
        self._longest = max(map(len, reserved), default=0)
        # Some templates write a tool schema's keys between angle brackets.
        self._cores = tuple(text[1:-1] for text in reserved if text.startswith("<") and len(text) > 2)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._broken(value)
        end = len(text.rstrip())  # a template may trim the text before it joins the next one on
        for start in reversed(range(max(0, end - self._longest), end)):
            if text[start:end].replace(BREAK, "") in self._heads:
                text = text[: start + 1] + BREAK + text[start + 1 :]
                end += 1
        return BREAK + text if text.startswith(self._cores) else text

    def _broken(self, text: str) -> str:
        broken = io.StringIO(newline="")
        position = 0
        for found in matches(self._start, text, self._longest):
            broken.write(text[position : found.end()] + BREAK)
            position = found.end()
        return broken.getvalue() + text[position:] if position else text
