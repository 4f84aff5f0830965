"""What a request costs once is not paid at every step, or inside one."""

import threading
from collections import Counter

from llm_service.engine.running import grammar
from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.paths import MIMO_CHECKPOINT


def test_each_grammar_is_compiled_once_while_other_requests_go_on(device, monkeypatch):
    may_finish = threading.Event()
    compiled = Counter()
    compile_now = grammar.Grammars._compile

    def compile_late(self, text):
        assert may_finish.wait(60)
        compiled[text] += 1
        return compile_now(self, text)

    monkeypatch.setattr(grammar.Grammars, "_compile", compile_late)
    monkeypatch.setattr(grammar, "_MAX_KEPT_GRAMMARS", 1)
    engine = engines.start(MIMO_CHECKPOINT, device)
    for number, letter in enumerate("aaabbb"):
        engine.receive(Submit(f"{letter}{number}", [1, 2], [], Sampling(1, grammar=f'start: "{letter}"')))
    engine.receive(Submit("free", [1, 2], [], Sampling(2)))
    outputs = []
    while "free" in engine.scheduler.requests:
        outputs += engine.step()
    assert {output.request_id for output in outputs} == {"free"}
    may_finish.set()
    outputs = []
    while engine.scheduler.requests:
        outputs += engine.step()
    assert sorted(output.token_ids for output in outputs) == [[ord(letter)] for letter in "aaabbb"]
    assert list(compiled.values()) == [1, 1]


def test_a_logit_bias_is_walked_as_often_for_a_long_answer_as_for_a_short_one(device):
    class Bias(dict):
        num_walks = 0

        def __getattribute__(self, name):
            Bias.num_walks += name in ("items", "keys", "values")
            return super().__getattribute__(name)

    def count_walks(max_tokens):
        Bias.num_walks = 0
        (answer,) = engines.run(engine, [Submit("a", [1, 2], [], Sampling(max_tokens, logit_bias=Bias({65: 100})))])
        assert answer.token_ids == [65] * max_tokens
        return Bias.num_walks

    engine = engines.start(MIMO_CHECKPOINT, device)
    assert count_walks(2) == count_walks(20) > 0
