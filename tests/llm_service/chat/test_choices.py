from hypothesis import given
from hypothesis import strategies as st

from llm_service.chat.choices import Choice
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.layout import Prompt
from processors.text.tokenizer import load_tokenizer
from protocol.generation import Output, Sampling
from tests.paths import MIMO_CHECKPOINT

TOKENIZER = load_tokenizer(Checkpoint(ModelOptions(str(MIMO_CHECKPOINT))))  # a byte's id is its value


def run(data, step, stops=()):
    choice, deltas = Choice(0, Prompt([0]), Sampling(99), list(stops), TOKENIZER), []
    for start in range(0, len(data), step):
        reason = "length" if start + step >= len(data) else None
        deltas.append(choice.advance(Output("r", list(data[start : start + step]), finish_reason=reason)))
        if deltas[-1].finish_reason:
            break
    return "".join(delta.parts.content for delta in deltas), choice.num_tokens, deltas[-1].finish_reason


@given(st.lists(st.binary(min_size=1, max_size=3) | st.text(min_size=1).map(str.encode), min_size=1), st.integers(1, 5))
def test_text_is_the_same_however_the_bytes_arrive(pieces, step):
    data = b"".join(pieces)
    assert run(data, step) == (data.decode(errors="replace"), len(data), "length")


@given(st.text("ab你", min_size=1), st.lists(st.text("ab你", min_size=1, max_size=4), min_size=1), st.integers(1, 5))
def test_text_ends_before_the_first_stop_string(text, stops, step):
    expected = (text, len(text.encode()), "length")
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = (text[: end - max(lengths)], len(text[:end].encode()), "stop")
    assert run(text.encode(), step, stops) == expected
