"""The transcription route over a scripted Whisper. The recording takes two windows."""

import openai
import pytest

from tests.paths import MEDIA

RECORDING = MEDIA / "answer_after_30s.ogg"


@pytest.fixture
def transcribe(service, client, monkeypatch):
    async def hear(request_id, work, tally):
        return " Two." if service.processor.read_recipe(work.unit).start else " One."

    monkeypatch.setattr(service, "transcribe", hear)
    return lambda **fields: client.audio.transcriptions.create(**{"model": "whisper-1", "file": RECORDING} | fields)


def test_windows_are_joined_in_order_in_every_format(transcribe):
    neutral = {"temperature": "0.00", "repetition_penalty": 1.0}
    assert transcribe(extra_body=neutral).text == transcribe(response_format="text").strip() == "One. Two."
    verbose = transcribe(response_format="verbose_json", language="en")
    first, second = verbose.segments
    assert (first.start, first.text, second.text, second.end) == (0, "One.", "Two.", verbose.duration)
    assert 0 < first.end == second.start <= 30 < verbose.duration
    assert transcribe(response_format="srt").startswith(
        f"1\n00:00:00,000 --> 00:00:{first.end:06.3f}".replace(".", ",")
    )
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.000 --> ")


def test_a_stream_has_an_event_for_each_window(transcribe):
    *deltas, done = transcribe(stream=True)
    assert ([event.delta for event in deltas], done.text) == (["One.", " Two."], "One. Two.")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "Tromsø"}, "prompt"),
        ({"temperature": 0.5}, "temperature"),
        ({"extra_body": {"repetition_penalty": 1.3}}, "repetition_penalty"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"language": "English"}, "language"),
        ({"file": MEDIA / "card.png"}, "file"),
        ({"model": "other"}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(transcribe, fields, param):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
        transcribe(**fields)
    assert refusal.value.param == param


def test_a_body_that_is_no_form_is_refused(http):
    assert "multipart/form-data" in http.post("/v1/audio/transcriptions", json={}).json()["error"]["message"]
