"""The form that a chat answer must take, as a grammar for the engine and a splitter for what it writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

from llm_service.api.schema import ChatBody, Function, JsonObject, JsonSchema, NamedChoice
from llm_service.chat.calls import FORMATS, Offer
from llm_service.chat.grammar_trial import find_fault
from llm_service.chat.lark import Lark, Schema
from llm_service.chat.splitter import END_THINK, THINK, Splitter, Stage
from processors.text.tokenizer import Tokenizer
from protocol.errors import RequestError

_REASONING_FAMILIES = ("mimo", "kimi", "minimax_m2", "minimax_m1")
_TAIL = 16  # tokens; enough to spell a reasoning tag and its padding byte by byte


@dataclass(frozen=True)
class Form:
    grammar: str | None
    new_splitter: Callable[[], Splitter]


class Forms:
    """Blocking and thread-safe."""

    def __init__(self, family: str, dialect: str, tokenizer: Tokenizer) -> None:
        self._reasons, self._format, self._tokenizer = family in _REASONING_FAMILIES, FORMATS[dialect], tokenizer
        self._find_fault = lru_cache(128)(find_fault)

    def choose(self, body: ChatBody, prompt_ids: list[int]) -> Form:
        stage = self._first_stage(prompt_ids)
        if stage != "content" and (param := body.reasoning_switch()):
            raise RequestError(f"{param} turns reasoning off, but this model's chat template cannot.", param)
        functions = {tool.function.name: tool.function for tool in body.offered_tools()}
        single = not body.parallel_tool_calls
        if isinstance(choice := body.tool_choice, NamedChoice):
            functions, single = {choice.function.name: functions[choice.function.name]}, True
        grammar = self._grammar(body, stage, list(functions.values()))
        num_earlier_calls = sum(len(message.tool_calls or ()) for message in body.messages)
        offer = Offer(functions, grammar is not None, single, num_earlier_calls) if functions else None
        return Form(grammar, partial(Splitter, stage, self._format, offer, self._tokenizer.added))

    def _first_stage(self, prompt_ids: list[int]) -> Stage:
        tail = self._tokenizer.decode(prompt_ids[-_TAIL:]).rstrip()
        if not self._reasons or tail.endswith(END_THINK):
            return "content"
        return "reasoning" if tail.endswith(THINK) else "opening"

    def _grammar(self, body: ChatBody, stage: Stage, functions: list[Function]) -> str | None:
        forced = body.tool_choice not in ("auto", "none")
        schema = None if forced else _schema(body)
        if not forced and schema is None and not any(function.strict for function in functions):
            return None
        if body.ignore_eos:
            raise RequestError("ignore_eos cannot be used where the answer's format is enforced.", "ignore_eos")
        lark, form, answers = Lark(self._tokenizer.added), self._format, []
        if schema is not None:
            answers.append(f"{lark.SPACE} {lark.json(schema, strict=True)}")
            self._check(lark.grammar(answers[0]), "response_format")
        if functions:
            begin, call = lark.tag(form.begin), lark.either(form.rule(lark, function) for function in functions)
            repeat = "+" if form.shares_section else ""
            section = f"{lark.text(form.lead)} ({call} {lark.text(form.gap)}){repeat} {lark.tag(form.end)}"
            sections = section if form.shares_section else f"{section} ({lark.SPACE} {begin} {section})*"
            if forced or schema is not None:
                answers.append(f"{lark.SPACE} {begin} {sections}")
            else:
                answers += [lark.ANYTHING, f"{lark.through(form.begin)} {sections}"]
            self._check(lark.grammar(answers[-1]), "tools")
        thought = "" if stage == "content" else lark.through(END_THINK)
        if stage == "opening":
            thought = f"({lark.tag(THINK)} {thought})?"
        return lark.grammar(f"{thought} {lark.either(answers)}")

    def _check(self, grammar: str, param: str) -> None:
        if fault := self._find_fault(grammar):
            raise RequestError(f"The JSON schema in {param} cannot be enforced: {fault}.", param)


def _schema(body: ChatBody) -> Schema | None:
    match body.response_format:
        case JsonSchema(json_schema=named):
            return named.schema
        case JsonObject():
            return {"type": "object"}
    return None
