"""SmolVLM2 and Whisper, on their real weights, through `epd serve` and the official client."""

import base64
from typing import Literal

import av
import numpy as np
import openai
import pytest
import torch
from PIL import Image
from pydantic import BaseModel, Field
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests import servers
from tests.paths import MEDIA, SMOLVLM
from tests.processors.media.documents import make_pdf

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def server():
    with servers.serve(SMOLVLM, "--dtype=float32", "--device=cpu") as started:
        yield started


def ask(server, kind, file, question, **details):
    url = "data:;base64," + base64.b64encode((MEDIA / file).read_bytes()).decode()
    content = [{"type": f"{kind}_url", f"{kind}_url": {"url": url, **details}}, {"type": "text", "text": question}]
    response = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": content}],
        max_tokens=32,
        temperature=0,
        extra_body={"return_token_ids": True},
    )
    assert server.metric("epd_pool_units_total", where="local") == 0 < sum(response.epd["units"].values())
    return response


def test_a_photo(server):
    assert "cat" in ask(server, "image", "photos/cat.jpg", "What animal is this?").choices[0].message.content.lower()


def test_an_uploaded_pdf_is_encoded_ahead_and_its_second_page_is_read(server):
    pdf = make_pdf(["The train leaves at nine.", "The password is TULIP."], size=(256, 256))
    num_before = server.metric("epd_pool_units_total", where="remote")
    file = server.client.files.create(file=("notes.pdf", pdf), purpose="user_data")
    server.wait_until(lambda: server.metric("epd_pool_units_total", where="remote") == num_before + 2)
    content = [{"type": "file", "file": {"file_id": file.id}}, {"type": "text", "text": "What is the password?"}]
    settings = {"model": server.model, "messages": [{"role": "user", "content": content}], "temperature": 0}
    response = server.client.chat.completions.create(max_tokens=16, **settings)
    assert "tulip" in response.choices[0].message.content.lower()
    assert response.epd["units"] == {"remote": 0, "local": 0, "cached": 2, "skipped": 0}


def test_another_salt_finds_nothing_cached(server):
    url = "data:;base64," + base64.b64encode((MEDIA / "twin_red.png").read_bytes()).decode()

    def units(salt, text):
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        settings = {"model": server.model, "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        response = server.client.chat.completions.create(messages=[{"role": "user", "content": content}], **settings)
        return [origin for origin, count in response.epd["units"].items() if count]

    assert [units("a", "One."), units("a", "Two."), units("b", "One.")] == [["remote"], ["cached"], ["remote"]]


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


def test_a_video(server, oracle):
    assert "FOUR" in ask(server, "video", "clip.mp4", "What word is shown last?").choices[0].message.content
    # This small model gets the first word wrong, and does so in transformers too. The default model gets it right.
    response = ask(server, "video", "clip.mp4", "What word is shown first?")
    with av.open(MEDIA / "clip.mp4") as clip:
        frames = [frame.to_image() for frame in clip.decode(video=0)]
    squares = [frames[index].resize((512, 512), Image.Resampling.LANCZOS) for index in (0, 39, 79, 119)]
    pixels = SmolVLMImageProcessorPil.from_pretrained(SMOLVLM)(squares, do_resize=False, do_image_splitting=False)
    inputs = {"input_ids": [response.prompt_token_ids], "pixel_values": np.array(pixels["pixel_values"])}
    expected = oracle.generate(**{name: torch.tensor(value) for name, value in inputs.items()}, max_new_tokens=32)
    assert response.prompt_token_ids + response.choices[0].token_ids == expected[0].tolist()


def test_speech(server):
    response = ask(server, "audio", "speech.wav", "What colour is the train?")
    assert "yellow train" in response.epd["transcripts"][0].lower()
    assert "yellow" in response.choices[0].message.content.lower()


@pytest.mark.slow
def test_high_detail_gives_transformers_tokens(server, oracle):
    question = "Describe this image."
    response = ask(server, "image", "photos/cat.jpg", question, detail="high")
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    processor = Idefics3Processor(SmolVLMImageProcessorPil.from_pretrained(SMOLVLM), tokenizer, image_seq_len=64)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[Image.open(MEDIA / "photos/cat.jpg")], return_tensors="pt")
    expected = oracle.generate(**inputs, max_new_tokens=32, do_sample=False, use_cache=True)[0].tolist()
    assert response.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert response.prompt_token_ids + response.choices[0].token_ids == expected


def test_a_streamed_tool_call_round_trip(server):
    class Weather(BaseModel):
        """Gives the weather in a city."""

        city: Literal["London", "Paris", "Tokyo"]

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    settings = {"model": server.model, "tools": tools, "temperature": 0, "max_tokens": 48}
    with server.client.chat.completions.stream(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **settings
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow, 17 degrees below zero."}]
    chunks = server.client.chat.completions.create(messages=messages, stream=True, **settings)
    assert "17 degrees below" in "".join(chunk.choices[0].delta.content for chunk in chunks).lower()


def test_an_answer_in_a_schema(server):
    class Sighting(BaseModel):
        animal: Literal["dog", "cat", "horse"]
        count: int = Field(ge=0, le=9)

    url = "data:;base64," + base64.b64encode((MEDIA / "photos/cat.jpg").read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What animal, and how many?"}]
    answer = server.client.chat.completions.parse(
        model=server.model, messages=[{"role": "user", "content": content}], response_format=Sighting, temperature=0
    )
    assert answer.choices[0].message.parsed == Sighting(animal="cat", count=1)
