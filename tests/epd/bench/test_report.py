"""The arithmetic, on streams whose every timestamp is given."""

import json

import pytest

from epd.bench.report import summarise, table
from epd.bench.trace import Trace


def event(**chunk):
    return f"data: {json.dumps(chunk)}\n\n".encode()


def step(text="", ids=None, finish=None):
    return event(choices=[{"delta": {"content": text}, "token_ids": ids, "finish_reason": finish}])


def usage(num_input, num_output):
    return event(choices=[], usage={"prompt_tokens": num_input, "completion_tokens": num_output})


def play(sent, script, kind="text"):
    trace = Trace(kind, sent)
    for now, data in script.items():
        trace.feed(data, now)
    trace.close(max(script))
    return trace


def test_figures_equal_those_worked_out_on_paper():
    role = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
    traces = [
        # Tokens with no text, then a late usage chunk: TTFT 100, gaps 20 and 40.
        play(10, {10.1: step("", [1]), 10.12: step("", [2]), 10.16: step("", [3], "length"), 10.5: usage(7, 3)}),
        # No ids and an early role chunk: TTFT 500, a gap of 300, and two last tokens that show nothing.
        play(11, {11.01: role, 11.5: step("a"), 11.8: step("b"), 12.1: step(finish="length") + usage(90, 4)}, "image"),
        # Two tokens a chunk and no usage: TTFT 300, a gap of 80.
        play(11, {11.3: step("ab", [1, 2]), 11.38: step("cd", [3, 4], "stop")}),
        play(11.5, {11.6: step("a", [1]), 12.5: event(error={"message": "a rank died"})}),
    ]
    report = summarise(traces, {"ttft": 400, "tpot": 35})
    expected = {
        "ttft": {"mean": 300, "median": 300, "p99": 496, "max": 500},
        "tpot": {"mean": 90, "median": 40, "p99": 196.8, "max": 200},
        "itl": {"mean": 110, "median": 60, "p99": 293.4, "max": 300},
        "e2el": {"mean": 1640 / 3, "median": 380, "p99": 1085.6, "max": 1100},
    }
    assert report["latency_ms"] == {name: pytest.approx(figures) for name, figures in expected.items()}
    assert report["latency_ms_by_kind"]["text"]["ttft"]["mean"] == pytest.approx(200)
    totals = {"duration_s": 2.5, "sent": 4, "answered": 3, "good": 1, "input_tokens": 97, "output_tokens": 11}
    totals |= {"requests_per_s": 1.2, "good_requests_per_s": 0.4, "output_tokens_per_s": 4.4}
    assert {name: report[name] for name in totals} == pytest.approx(totals)
    assert "1 × error in stream: {'message': 'a rank died'}" in table(report)
    assert "TTFT 300.00 300.00 496.00 500.00" in " ".join(table(report).split())


def test_a_chunk_is_timed_by_its_last_byte():
    data = b": ping\r\n\r\n" + step("é", finish="stop").replace(b"\n", b"\r\n") + b"data:[DONE]"
    trace = play(0, {i + 1: data[i : i + 1] for i in range(len(data))})
    assert (trace.cause, trace.times) == (None, [data.index(b"}\r\n") + 3])


def test_an_answer_that_shows_no_token_has_no_ttft_and_is_good_only_if_it_ends_in_time():
    report = summarise([play(0, {end: step(finish="length") + usage(1, 5)}) for end in (1, 3)], {"ttft": 2000})
    assert (list(report["latency_ms"]), report["output_tokens"], report["good"]) == (["e2el"], 10, 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (step("a") + b"data: [DONE]\n\n", "stream cut short"),
        (b"data: <html>\n\n" + step("a", finish="stop"), "malformed chunk"),
        (step("a", finish="abort"), "error in stream"),
    ],
)
def test_a_broken_stream_is_no_answer(data, cause):
    report = summarise([play(0, {1: data})], {})
    assert (list(report["failures"]), report["answered"], report["output_tokens"]) == ([cause], 0, 0)
    assert "0 of 1 answered" in table(report)
