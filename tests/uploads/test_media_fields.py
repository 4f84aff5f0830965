"""The ways in which clients of vLLM and SGLang choose a video's frames, and send frames of their own."""

import base64

import pytest
from PIL import Image

from tests.processors.media.files import save
from tests.uploads.asking import ask, link, part, post, refusal, scores

CLIP = part("clip.mp4")  # 4 seconds


def base64_of(colour, format="JPEG", size=(64, 64)):
    return base64.b64encode(save(Image.new("RGBA" if len(colour) == 4 else "RGB", size, colour), format)).decode()


def seen(server, *parts, **fields):
    answer = ask(server, *parts, **fields)
    return [answer["usage"]["prompt_tokens"], *scores(answer)]


@pytest.mark.parametrize(
    ("fields", "ours"),
    [
        ({"media_io_kwargs": {"video": {"num_frames": 2}}}, {"fps": 30, "max_frames": 2}),
        ({"media_io_kwargs": {"video": {"fps": 3}}}, {"fps": 3}),
        ({"video_config": {"fps": 3}}, {"fps": 3}),
        ({"media_io_kwargs": {"video": {"num_frames": -1}}, "mm_processor_kwargs": {"fps": 3}}, {"fps": 3}),
    ],
)
def test_another_server_s_field_chooses_the_same_frames_as_ours(server_of, fields, ours):
    server = server_of("mimo")
    expected = seen(server, CLIP, mm_processor_kwargs=ours)
    assert seen(server, CLIP, **fields) == pytest.approx(expected, abs=1e-4)
    assert expected[0] != seen(server, CLIP)[0]


def test_no_number_of_frames_leaves_the_checkpoint_s_sampling(server):
    uncounted = seen(server, CLIP, media_io_kwargs={"video": {"num_frames": -1}})
    assert uncounted == pytest.approx(seen(server, CLIP), abs=1e-4)


def test_transparency_is_laid_on_the_colour_asked_for(server_of):
    clear, red = (link("image", f"data:;base64,{base64_of(colour, 'PNG')}") for colour in [(0,) * 4, (255, 0, 0)])
    on_red = seen(server_of("mimo"), clear, media_io_kwargs={"image": {"rgba_background_color": [255, 0, 0]}})
    assert on_red == pytest.approx(seen(server_of("mimo"), red), abs=1e-4)
    assert on_red != pytest.approx(seen(server_of("mimo"), clear), abs=1e-4)


def test_frames_are_one_video_in_either_form(server):
    frames = [base64_of(colour) for colour in [(255, 0, 0), (0, 255, 0), (0, 0, 255)]]
    listed = {"type": "video", "video": [f"data:image/jpeg;base64,{frame}" for frame in frames]}
    joined = link("video", "data:video/jpeg;base64," + ",".join(frames))
    assert seen(server, joined) == pytest.approx(seen(server, listed), abs=1e-4)
    details = ask(server, listed)["usage"]["prompt_tokens_details"]
    assert details["video_tokens"] > details["image_tokens"] == 0


@pytest.mark.parametrize(("last", "reason"), [("AAAA", "not a"), (base64_of((0, 0, 0))[:400], "damaged")])
def test_a_bad_frame_is_refused(server_of, last, reason):
    frames = [f"data:;base64,{frame}" for frame in (base64_of((9, 9, 9)), last)]
    message = refusal(post(server_of("mimo"), {"type": "video", "video": frames}))
    assert reason in message
