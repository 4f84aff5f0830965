"""Real files over HTTP, in every family."""

import base64
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.paths import MEDIA
from tests.processors.media.test_manifest import REASONS
from tests.uploads.asking import ENTRIES, ask, link, part, post, refusal, scores

MIXED = [
    "card.png",
    "clip.mp4",
    "thin_strip.png",
    "one_frame.mp4",
    "phone.heic",
    "one_pixel.png",
    "clip.gif",
    "alpha.png",
]


def same(answer):
    return pytest.approx(scores(answer), abs=1e-4)


def each(rejected):
    entries = [entry for entry in ENTRIES if (entry["expect"] == "reject") == rejected]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"])


@each(rejected=False)
def test_a_good_file_is_served(server, family, entry):
    answer = ask(server, part(entry["file"]))
    counts, work = answer["usage"]["prompt_tokens_details"], answer["epd"]
    assert work["units"]["remote" if family == "mimo" else "local"] > 0
    if entry["kind"] != "audio":
        assert counts[f"{entry['kind']}_tokens"] > 0
        assert bool(counts["audio_tokens"]) == (family == "mimo" and entry.get("has_audio", False))
    elif family == "mimo":
        assert counts["audio_tokens"] == pytest.approx(6.25 * entry["duration_s"], abs=1.5)
    else:
        (heard,) = work["transcripts"]
        if family == "kimi" and "transcript" in entry:
            # Whisper tiny spells loosely. "Banana" is said after the first window of 30 seconds.
            assert ("banan" if "banana" in entry["transcript"] else "yellow") in heard.lower()


@each(rejected=True)
def test_a_bad_file_is_refused_before_any_stream_and_the_next_is_served(server, entry):
    for stream in (False, True):
        response = post(server, part("one_pixel.png"), part(entry["file"]), stream=stream)
        assert re.search(REASONS[entry["reason"]], refusal(response, 2))
    assert ask(server, part("one_pixel.png"))["usage"]["completion_tokens"] == 2


def test_the_spelling_of_a_file_does_not_matter(server, folder):
    text = base64.urlsafe_b64encode((MEDIA / "card.png").read_bytes()).decode().rstrip("=")
    shutil.copy(MEDIA / "card.png", folder / "misnamed.mp3")
    urls = [f"DATA:text/plain;charset=utf-8;BASE64,{text[:77]}\r\n{text[77:]}", (folder / "misnamed.mp3").as_uri()]
    for other in (*(link("image", url) for url in urls), part("clipboard_tiff.png")):
        assert scores(ask(server, other)) == same(ask(server, part("card.png")))
    assert "base64" in refusal(post(server, link("image", "data:image/png;base64,<html>")))

    text = base64.b64encode((MEDIA / "voice_memo.m4a").read_bytes()).decode()
    mislabelled = {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}}
    assert scores(ask(server, mislabelled)) == same(ask(server, part("voice_memo.m4a")))


def test_a_download_is_read_as_the_same_file_inline(server):
    with HTTPServer(("127.0.0.2", 0), partial(SimpleHTTPRequestHandler, directory=MEDIA)) as own:
        threading.Thread(target=own.handle_request, daemon=True).start()
        downloaded = ask(server, link("video", f"http://127.0.0.2:{own.server_port}/one_frame.mp4"))
    assert scores(downloaded) == same(ask(server, part("one_frame.mp4")))


def test_look_alikes_share_no_cache_and_repeats_do(server, folder):
    """Every image comes from the same URL."""
    answers = []
    for file in ("twin_red.png", "twin_green.png", "twin_wide.png", "twin_tall.png", "twin_red.png"):
        shutil.copy(MEDIA / file, folder / "latest.png")
        answers.append(ask(server, link("image", (folder / "latest.png").as_uri()), cache_salt="twins"))
        assert scores(answers[-1]) == same(ask(server, part(file)))
    assert all(scores(answers[index]) != same(answers[index + 1]) for index in range(4))
    assert [answer["epd"]["units"]["skipped"] for answer in answers] == [0, 0, 0, 0, 1]

    for options in ({"fps": 3}, {"fps": 4}):
        shared = ask(server, part("clip.mp4"), mm_processor_kwargs=options, cache_salt="twins")
        answers.append(ask(server, part("clip.mp4"), mm_processor_kwargs=options))
        assert scores(shared) == same(answers[-1])
    assert scores(answers[-1]) != same(answers[-2])


@pytest.mark.parametrize("count", [1, 3, 8])
def test_mixed_items_answer_alike_after_a_partial_prefix_hit(server, count):
    items = [part(file) for file in MIXED[:count]]
    whole, salt = ask(server, *items), f"partial {count}"
    # A shorter prompt leaves pages for the earlier items, whose embeddings no stage has kept.
    ask(server, *items[: count // 2], cache_salt=salt)
    resumed = ask(server, *items, cache_salt=salt)
    assert scores(resumed) == same(whole)
    assert resumed["epd"]["units"]["remote"] + resumed["epd"]["units"]["local"] > 0
    assert resumed["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert count < 8 or resumed["epd"]["units"]["skipped"] > 0


def test_unlike_items_together_answer_as_they_do_alone_beside_a_broken_one(server):
    files = ["speech.wav", "answer_after_30s.ogg", "blip_10ms.wav", "phone_rotated.mov", "one_pixel.png", "cmyk.jpg"]
    alone = [ask(server, part(file)) for file in files]
    with ThreadPoolExecutor(8) as threads:
        broken, *together = threads.map(lambda file: post(server, part(file)), ["truncated.jpg", *files])
    assert "cut short" in refusal(broken)
    assert [scores(response.json()) for response in together] == [same(answer) for answer in alone]


def test_a_sound_track_that_is_asked_for_is_used_or_refused(server, family):
    response = post(server, part("phone_rotated.mov"), mm_processor_kwargs={"use_audio_in_video": True})
    if family == "mimo":
        assert response.json()["usage"]["prompt_tokens_details"]["audio_tokens"] > 0
    else:
        assert "use_audio_in_video" in refusal(response)


def test_urls_reach_neither_this_machine_nor_its_other_files(server):
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        assert "not public" in refusal(post(server, link("image", f"http://127.0.0.1:{own.getsockname()[1]}/a.png")))
        with pytest.raises(BlockingIOError):
            own.accept()
    assert "no readable file" in refusal(post(server, link("image", (MEDIA / "card.png").as_uri())))


def test_many_small_recordings_cannot_add_up_to_much_memory(server):
    assert "--max-request-media-bytes" in refusal(post(server, *[part("answer_after_30s.ogg")] * 6), None)


def test_no_media_reaches_the_log(server):
    secret = "a private remark " * 4
    refusal(post(server, part("error_page.jpg", secret.encode())))
    log = server.log + (server.encoder.log if hasattr(server, "encoder") else "")
    assert secret not in log and not re.search(r"[A-Za-z0-9+]{60}|Traceback", log)
