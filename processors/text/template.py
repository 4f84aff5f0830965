"""The checkpoint's own chat template, run in a sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modeling.loading.checkpoint import Checkpoint
from processors.text.tokenizer import BREAK
from protocol.errors import RequestError, SetupError

Message = dict[str, Any]


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, named_tokens: dict[str, str], source: str | None = None) -> None:
        """`source` takes the place of the checkpoint's template."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, raise_exception=_refuse, strftime_now=_format_now)
        sources = _sources(checkpoint) if source is None else {"default": source}
        try:
            self._templates = {name: environment.from_string(text) for name, text in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            origin = checkpoint.name if source is None else "--chat-template"
            raise SetupError(f"The chat template of {origin}, line {error.lineno}: {error.message}") from None

    def render(self, messages: list[Message], tools: list[Any] | None = None, variables: Message | None = None) -> str:
        template = (tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not template:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        context = {"add_generation_prompt": True, **(variables or {}), "messages": messages, "tools": tools}
        try:
            return template.render(context)
        except RequestError:
            raise
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
            raise RequestError("The model's chat template cannot render these messages.", "messages") from None

    def writes(self, expected: str, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return expected in self.render(list(messages), tools)
        except RequestError:
            return False


def _sources(checkpoint: Checkpoint) -> dict[str, str]:
    if (path := checkpoint.find("chat_template.jinja")) is not None:
        return {"default": path.read_text(encoding="utf-8-sig")}
    for name in ("chat_template.json", "tokenizer_config.json"):
        if found := checkpoint.json(name, optional=True).get("chat_template"):
            return {"default": found} if isinstance(found, str) else {one["name"]: one["template"] for one in found}
    return {}


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that training scores. Its body is rendered as it stands."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's filter, this keeps key order and does not escape HTML. A `BREAK` is never spelt out."""
    text = json.dumps(value, ensure_ascii=False, **layout)
    return re.sub(f"[^\0-~{BREAK}]", lambda found: json.dumps(found[0])[1:-1], text) if ensure_ascii else text


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"The model's chat template refuses these messages: {reason}".replace(BREAK, ""), "messages")


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
