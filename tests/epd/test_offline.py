"""`LLM` and `epd run-batch`, on the tiny MiMo. Expected tokens are the golden's."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from openai.types.chat import ChatCompletion

from epd import LLM, RequestError, SetupError, Unavailable
from epd.cli import main
from epd.offline.batch_files import Requests, Rows
from tests import goldens, servers
from tests.paths import MIMO_CHECKPOINT

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def users_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def body(case):
    request = case.request(ignore_eos=True)
    return request.pop("extra_body") | request


def line(custom_id, **fields):
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": fields}
    return json.dumps(request).encode() + b"\n"


def answer(custom_id):
    return (
        json.dumps({"id": "x", "custom_id": custom_id, "response": {"status_code": 200, "body": {}}}).encode() + b"\n"
    )


def rows(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def run_batch(folder):
    """With a model that cannot be loaded."""
    return main(["run-batch", "--model", str(folder), "-i", str(folder / "in"), "-o", str(folder / "out")])


def test_python_gets_the_goldens_with_no_port_open():
    cases, before = goldens.cases("mimo"), set(psutil.Process().children(recursive=True))
    with LLM(MIMO_CHECKPOINT, dtype="float32", encoders=0, context_length="8K", max_queued_requests=3) as llm:
        processes = set(psutil.Process().children(recursive=True)) - before
        assert len(processes) >= 3
        assert [link for process in processes for link in process.net_connections("tcp")] == []

        cases[0].check(ChatCompletion.model_validate(llm.chat(**cases[0].request(ignore_eos=True))))
        *replies, refused = llm.batch([*map(body, cases), {"messages": []}])
        for case, reply in zip(cases, replies, strict=True):
            case.check(ChatCompletion.model_validate(reply))
        assert refused["error"]["param"] == "messages"

        replies = llm.chat([HELLO] * 6, max_tokens=3, n=2, ignore_eos=True, stream=True)  # beyond the queue's bound
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [6] * 6
        assert llm.complete(cases[0].prompt_token_ids[:3], max_tokens=1)["usage"]["prompt_tokens"] == 3
        with pytest.raises(RequestError, match="temperature"):
            llm.chat(HELLO, temperature=-1)
    assert not psutil.wait_procs(processes, 10)[1]
    with pytest.raises(Unavailable, match="closed"):
        llm.chat(HELLO)


def test_python_is_told_why_a_model_does_not_start(tmp_path):
    with pytest.raises(SetupError, match="--tensor-size"):
        LLM(tmp_path, tensor_size=2)
    with pytest.raises(SetupError, match="No model found"):
        LLM(tmp_path, encoders=0)


def test_a_batch_goes_on_after_bad_lines_and_after_a_kill(tmp_path):
    case, source, target = next(case for case in goldens.cases("mimo") if case.media), tmp_path / "in", tmp_path / "out"
    lines = [line("golden", **body(case)), b"{oops\n", line("hot", messages=HELLO, temperature=-1)]
    lines += [line(number, messages=HELLO, max_tokens=40, ignore_eos=True) for number in range(8)]
    source.write_bytes(b"".join(lines))
    flags = ["-i", source, "-o", target, "--dtype=float32", "--encoders=0", "--max-num-seqs=1"]
    command = [sys.executable, "-m", "epd", "run-batch", MIMO_CHECKPOINT, *flags]
    with subprocess.Popen(command, cwd=servers.ROOT) as first:
        while not target.exists() or target.read_bytes().count(b"\n") < 5:
            assert first.poll() is None
            time.sleep(0.01)
        first.send_signal(signal.SIGKILL)
    finished = [row for row in rows(target) if not row["error"]]
    assert 0 < len(finished) < 9
    with target.open("ab") as file:
        file.write(b'{"id":"batch_req_epd0 cut sho')

    subprocess.run(command, cwd=servers.ROOT, check=True)
    golden, oops, hot, *rest = final = rows(target)
    assert all(row in final for row in finished)
    case.check(ChatCompletion.model_validate(golden["response"]["body"]))
    assert (oops["custom_id"], oops["response"], oops["error"]["message"][:7]) == (None, None, "Line 2:")
    assert hot["response"]["status_code"] == 400
    assert "temperature" in hot["error"]["message"]
    assert [(row["custom_id"], row["error"]) for row in rest] == [(number, None) for number in range(8)]

    lines[0] = line("golden", messages=HELLO)
    source.write_bytes(b"".join(lines))
    with source.open("rb") as requests, target.open("a+b") as answers:
        kept = Rows(answers, Requests(requests, str(MIMO_CHECKPOINT))).offsets
    assert sorted(kept) == list(range(4, 12))  # neither the errors nor the line that was edited


@pytest.mark.parametrize(
    ("text", "custom_id", "cause"),
    [
        (b'{"custom_id": "a"}', "a", "`body`"),
        (b'{"body": {}}', None, "`custom_id`"),
        (b'{"custom_id": "a", "url": "/metrics", "body": {}}', "a", "url must be"),
        (b'{"custom_id": "a", "method": "GET", "body": {}}', "a", "method"),
        (b'{"custom_id": "done", "body": {}}', "done", "Line 1 has the same"),
        ('{"custom_id": "é"}'.encode("cp1252"), None, "UTF-8"),
        (b"[" * 100_000, None, "one object"),
    ],
    ids=range(7),
)
def test_a_bad_line_gets_a_row_that_names_the_cause(text, custom_id, cause, tmp_path):
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf" + line("done").replace(b"\n", b"\r\n\r\n") + text)
    (tmp_path / "out").write_bytes(answer("done"))
    assert run_batch(tmp_path) == 0
    kept, refused = rows(tmp_path / "out")
    assert kept == json.loads(answer("done"))
    assert refused["custom_id"] == custom_id
    assert refused["error"]["message"].startswith("Line 3: ")
    assert cause in refused["error"]["message"]


def test_a_last_answer_with_no_newline_is_kept(tmp_path):
    (tmp_path / "in").write_bytes(line("done") + b"{oops")
    (tmp_path / "out").write_bytes(answer("done").strip())
    assert run_batch(tmp_path) == 0
    assert [row["custom_id"] for row in rows(tmp_path / "out")] == ["done", None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [(b"my notes", "other than"), (b'{"id": 7, "notes": "mine"}', "other than"), (answer("b"), "does not ask")],
    ids=range(3),
)
def test_an_output_file_with_other_contents_is_left_alone(text, cause, tmp_path, capsys):
    (tmp_path / "in").write_bytes(line("a"))
    (tmp_path / "out").write_bytes(text)
    assert run_batch(tmp_path) == 1
    assert cause in capsys.readouterr().err
    assert (tmp_path / "out").read_bytes() == text
