"""The form that an answer must take, as a grammar for the engine and a splitter for what it writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llm_service.chat.calls import CallFormat, Offer
from llm_service.chat.conversation import Function, NamedChoice
from llm_service.chat.lark import Lark
from llm_service.chat.request import ChatRequest, CompletionRequest, shape_of
from llm_service.chat.splitter import END_THINK, THINK, Splitter, Stage
from llm_service.chat.trials import Trial, Trials
from modeling.registry import find_markup
from processors.text.tokenizer import Tokenizer
from protocol.errors import RequestError
from protocol.generation import ReasoningBudget

_TAIL = 16  # tokens; enough to spell a reasoning tag and its padding byte by byte


@dataclass(frozen=True)
class Form:
    grammar: str | None
    new_splitter: Callable[[], Splitter]
    reasoning_budget: ReasoningBudget | None = None
    trials: tuple[Trial, ...] = ()  # to be passed before the engine is given the grammar


def needs_grammar(body: ChatRequest) -> bool:
    is_forced = body.tool_choice not in ("auto", "none")
    return bool(is_forced or shape_of(body) or any(tool.function.strict for tool in body.offered_tools()))


class Forms:
    """Blocking and thread-safe."""

    def __init__(self, family: str, dialect: str, tokenizer: Tokenizer) -> None:
        self._reasoning = find_markup(family).reasoning
        self._format: CallFormat = find_markup(dialect).call_format()
        self._tokenizer = tokenizer
        self.trials = Trials()

    def choose(self, body: ChatRequest, prompt_ids: list[int]) -> Form:
        """A form that has passed its trials."""
        form = self.propose(body, prompt_ids)
        for trial in form.trials:
            self.trials.run(trial)
        return form

    def propose(self, body: ChatRequest, prompt_ids: list[int]) -> Form:
        """A form whose trials are still to be run."""
        stage = self._first_stage(body, prompt_ids)
        functions = {tool.function.name: tool.function for tool in body.offered_tools()}
        single = not body.parallel_tool_calls
        if isinstance(choice := body.tool_choice, NamedChoice):
            functions = {choice.function.name: functions[choice.function.name]}
            single = True
        grammar = None
        trials: list[Trial] = []
        if needs_grammar(body):
            grammar, trials = self._chat_grammar(body, stage, list(functions.values()))
        offer = None
        if functions:
            num_earlier_calls = sum(len(message.tool_calls or ()) for message in body.messages)
            offer = Offer(functions, grammar is not None, single, num_earlier_calls, streams=body.stream)
        split_from = stage if body.separate_reasoning else "content"
        new_splitter = partial(Splitter, split_from, self._format, offer, self._tokenizer.added)
        return Form(grammar, new_splitter, self._budget(body, stage), tuple(trials))

    def propose_for_completion(self, body: CompletionRequest) -> Trial | None:
        if (shape := shape_of(body)) is None:
            return None
        _check_can_end(body)
        lark = Lark(self._tokenizer.added)
        return Trial(lark.grammar(shape.rule(lark)), _shape_param(body))

    def _first_stage(self, body: ChatRequest, prompt_ids: list[int]) -> Stage:
        if self._reasoning == "never":
            return "content"
        if body.continue_final_message and (begun := body.messages[-1].text()):
            return "reasoning" if begun.rfind(THINK) > begun.rfind(END_THINK) else "content"
        tail = self._tokenizer.decode(prompt_ids[-_TAIL:]).rstrip()
        stage: Stage = "reasoning" if tail.endswith(THINK) else "opening"
        if tail.endswith(END_THINK) or (stage == "opening" and self._reasoning == "prompted"):
            return "content"
        if stage == "opening" and self._reasoning == "sometimes":
            return "content" if needs_grammar(body) else stage
        if param := body.reasoning_switch():
            raise RequestError(
                f"{param} turns reasoning off, but this model's chat template cannot. "
                "A thinking_token_budget of 0 would end it at once.",
                param,
            )
        return stage

    def _budget(self, body: ChatRequest, stage: Stage) -> ReasoningBudget | None:
        if stage == "content" or body.thinking_token_budget < 0:
            return None
        added = self._tokenizer.added
        # A tag that is a token of ordinary text could be a mere mention, but to cut into a call would be worse.
        exits = [added[self._format.begin]] if body.offered_tools() and self._format.begin in added else []
        return ReasoningBudget(
            num_tokens=body.thinking_token_budget,
            opener=tuple(self._tokenizer.encode(THINK)) if stage == "opening" else (),
            closer=tuple(self._tokenizer.encode(END_THINK)),
            exits=tuple(exits),
        )

    def _chat_grammar(self, body: ChatRequest, stage: Stage, functions: list[Function]) -> tuple[str, list[Trial]]:
        _check_can_end(body)
        is_forced = body.tool_choice not in ("auto", "none")
        shape = None if is_forced else shape_of(body)
        lark = Lark(self._tokenizer.added)
        answers = []
        trials = []
        leads = []  # newlines after the reasoning belong to its tag, and are no part of the shape
        if shape is not None:
            answers.append(shape.rule(lark))
            trials.append(Trial(lark.grammar(answers[0]), _shape_param(body)))
            if not answers[0].startswith(lark.SPACE):
                leads.append(f"{lark.NEWLINES} {answers[0]}")
        if functions:
            sections = self._sections(lark, functions)
            if is_forced or shape is not None:
                answers.append(f"{lark.SPACE} {lark.tag(self._format.begin)} {sections}")
            else:
                answers += [lark.ANYTHING, f"{lark.through(self._format.begin)} {sections}"]
            trials.append(Trial(lark.grammar(answers[-1]), "tools"))
        answer = lark.either(answers)
        if stage == "content":
            return lark.grammar(answer), trials
        reasoned = f"{lark.through(END_THINK)} {lark.either([answer, *leads])}"
        if stage == "opening":
            reasoned = f"{lark.tag(THINK)} {reasoned} | {answer}"
        return lark.grammar(reasoned), trials

    def _sections(self, lark: Lark, functions: list[Function]) -> str:
        """One or more calls, from just after the first `begin`."""
        form = self._format
        call = lark.either(form.rule(lark, function) for function in functions)
        repeat = "+" if form.shares_section else ""
        section = f"{lark.text(form.lead)} ({call} {lark.text(form.gap)}){repeat} {lark.tag(form.end)}"
        return section if form.shares_section else f"{section} ({lark.SPACE} {lark.tag(form.begin)} {section})*"


def _shape_param(body: ChatRequest | CompletionRequest) -> str:
    return "structured_outputs" if body.structured_outputs else "response_format"


def _check_can_end(body: ChatRequest | CompletionRequest) -> None:
    for name in ("ignore_eos", "min_tokens"):
        if getattr(body, name):
            raise RequestError(f"{name} cannot be used where the answer's format is enforced.", name)
