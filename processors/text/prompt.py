"""Chat messages and the planned layouts of their media, to the token ids and spans of a prompt."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from modeling.loading.checkpoint import Checkpoint
from processors.layout import Layout, Prompt, Rows, Work
from processors.text.dialects import DIALECTS, PLAIN, adapt, parts_of
from processors.text.template import ChatTemplate, Message
from processors.text.tokenizer import BREAK, any_of, load_tokenizer
from protocol.errors import RequestError
from protocol.generation import Span
from protocol.units import Modality

if TYPE_CHECKING:
    from processors.base import Processor

PART_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}


class PromptBuilder:
    """Blocking and thread-safe. Media positions and turn boundaries come from the messages' structure alone."""

    def __init__(self, checkpoint: Checkpoint, processor: "Processor") -> None:
        self.tokenizer = load_tokenizer(checkpoint)
        self._template = template = ChatTemplate(checkpoint, self.tokenizer.named_tokens)
        self._markers = processor.markers
        self._marker = re.compile(f"({any_of(self._markers.values())})")
        self._guard = _Guard({*self.tokenizer.controls, *(marker.strip() for marker in self._markers.values())})
        # Templates drop what they do not understand without a word, so ask this one what it can write.
        self._takes_strings = template.writes("A probe.", _turn_of("user", "A probe."))
        self._written = {k for k, m in self._markers.items() if template.writes(m, _turn_of("user", [{"type": k}]))}
        hello = self._turn(_turn_of("user", "Hello."))
        self._takes_late_system = template.writes("A probe.", hello, self._turn(_turn_of("system", "A probe.")))
        knows_tools = template.writes("a_probe", hello, tools=[{"type": "function", "function": {"name": "a_probe"}}])
        self.dialect = checkpoint.family.name if knows_tools and checkpoint.family.name in DIALECTS else PLAIN

    def build(
        self,
        messages: Sequence[Message],
        layouts: Sequence[Layout] = (),
        tools: list[Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> Prompt:
        """`messages` are in OpenAI's form, and `layouts` has one entry for each of their media parts, in order."""
        media = list(media_parts(messages))
        chat = adapt(self.dialect, messages, tools, template_kwargs or {})
        turns = [self._turn(message) for message in chat.messages]
        for turn in turns[1:]:
            if turn["role"] == "system" and not self._takes_late_system:
                turn["role"] = "user"
        text = self._template.render(turns, self._guard(chat.tools), self._guard(chat.variables))
        split = self._marker.split(text)
        if split[1::2] != [self._markers[modality] for _, modality, _ in media]:
            raise RequestError("The model's chat template has no place for media in one of these turns.", "messages")

        prompt, pending = Prompt([]), [split[0]]
        for (name, _, _), layout, following in zip(media, layouts, split[2::2], strict=True):
            for piece in (*layout.pieces, following):
                if isinstance(piece, str):
                    pending.append(piece)
                    continue
                prompt.token_ids += self.tokenizer.encode("".join(pending))
                pending.clear()
                if isinstance(piece, int):
                    prompt.token_ids.append(piece)
                else:
                    _place(prompt, piece, Work(piece.unit, layout.sources[piece.unit.source], name))
        prompt.token_ids += self.tokenizer.encode("".join(pending))
        return prompt

    def _turn(self, message: Message) -> Message:
        # A null field would be printed as "None".
        turn = {k: self._guard(v) for k, v in message.items() if v is not None and k != "content"}

        # Runs of text become one part, because some templates read only the first.
        parts: list[Message] = []
        for kind, group in groupby(map(self._part, parts_of(message)), key=lambda part: part["type"]):
            run = list(group)
            parts += [{"type": kind, "text": "".join(part["text"] for part in run)}] if kind == "text" else run
        if turn["role"] == "tool" and "name" in turn:  # MiniMax-M1 looks for it in the parts
            parts = [part | {"name": turn["name"]} for part in parts]
        as_string = self._takes_strings and len(parts) == 1 and parts[0]["type"] == "text"
        return turn | {"content": parts[0]["text"] if as_string else parts}

    def _part(self, part: Message) -> Message:
        if part["type"] == "text":
            return {"type": "text", "text": self._guard(part["text"])}
        if part["type"] == "markup":
            return part | {"type": "text"}
        modality = PART_MODALITIES[part["type"]]
        return {"type": modality} if modality in self._written else {"type": "text", "text": self._markers[modality]}


def media_parts(messages: Sequence[Message]) -> Iterator[tuple[str, Modality, Message]]:
    """Each media part in prompt order, with its name for error messages."""
    for i, message in enumerate(messages):
        content = message.get("content")
        for j, part in enumerate(content if isinstance(content, list) else ()):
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
        self._whole = re.compile("|".join(f"{re.escape(s[0])}(?={re.escape(s[1:])})" for s in reserved) or "(?!)")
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
        text = self._whole.sub(rf"\g<0>{BREAK}", value)
        end = len(text.rstrip())  # a template may trim the text before it joins the next one on
        for start in reversed(range(max(0, end - self._longest), end)):
            if text[start:end].replace(BREAK, "") in self._heads:
                text, end = text[: start + 1] + BREAK + text[start + 1 :], end + 1
        return BREAK + text if text.startswith(self._cores) else text
