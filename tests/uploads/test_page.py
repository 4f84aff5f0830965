"""The page in headless Chromium."""

import base64
import json
import shutil

import pytest

from tests.paths import MEDIA
from tests.uploads.asking import ENTRIES, KEY

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

CHAT = "**/v1/chat/completions"
DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) {
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# Answers with a stream that the test feeds by hand.
FEED = """() => {
  const start = (stream) => (window.feed = (bytes) => stream.enqueue(new Uint8Array(bytes)));
  const body = new ReadableStream({ start });
  window.fetch = async () => new Response(body);
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, server_of):
    """Past the API key. Afterwards, no script has failed and nothing was asked of another server."""
    url, errors, requested = server_of("mimo").url, [], []
    page = browser.new_page()
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: requested.append(request.url))
    # Random weights never stop.
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | {"max_tokens": 12}))
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text(server_of("mimo").model)
    yield page
    page.close()
    assert not errors and all(each.startswith((url, "blob:", "data:")) for each in requested)


def drop(page, *files):
    page.evaluate(DROP, [[file, base64.b64encode((MEDIA / file).read_bytes()).decode()] for file in files])


def send(page, text):
    page.get_by_label("Question").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_shows_its_answers_and_where_the_work_went(page):
    drop(page, "phone.heic", "clip.mp4", "browser_mic.webm")
    with page.expect_response(CHAT) as exchange:
        send(page, "What is this?")
    first = page.locator("article").first
    expect(first.locator("aside")).to_be_visible()
    assert exchange.value.status == 200
    assert first.locator(".answer").text_content() + first.locator(".reasoning").text_content()
    count, num_units = first.locator(".squares .remote").count(), first.locator(".squares i").count()
    assert count > 3 and first.locator(".units span").all_text_contents()[0] == f"{count} remote"
    bars = [bar.bounding_box() for bar in first.locator(".stage i").all()]
    assert len(bars) == 7 and [bar["x"] for bar in bars] == sorted(bar["x"] for bar in bars)
    expect(first.locator("figcaption").first).to_have_text("phone.heic")  # which Chromium cannot show

    expect(page.get_by_role("button", name="Send")).to_be_visible()
    send(page, "Are you sure?")
    expect(page.locator("article").last.locator(".units .skipped")).to_have_text(f"{num_units} skipped")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()


def test_each_file_is_sent_as_what_its_bytes_say(page):
    kinds = {entry["file"]: entry["kind"] for entry in ENTRIES if entry["expect"] != "reject"}
    kinds |= {"animated.gif": "video", "audio_as_image.png": "audio", "audio_as_video.mp4": "audio"}
    page.route(CHAT, lambda route: route.abort())
    drop(page, *kinds)
    with page.expect_request(CHAT) as exchange:
        send(page, "")
    parts = exchange.value.post_data_json["messages"][0]["content"]
    assert {file: part["type"].removesuffix("_url") for file, part in zip(kinds, parts, strict=False)} == kinds
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_a_refusal_names_the_file_and_the_question_can_be_sent_again(page):
    page.locator("#files").set_input_files([MEDIA / "card.png", MEDIA / "truncated.jpg"])
    send(page, "Compare them.")
    expect(page.get_by_role("alert")).to_contain_text("truncated.jpg: The image is damaged")
    page.get_by_label("Remove truncated.jpg").click()
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".units .remote")).to_have_text("1 remote")
    expect(page.locator(".question")).to_have_text("Compare them.")


def test_output_streams_in_as_text_and_never_as_markup(page):
    def event(**delta):
        return list(f"data: {json.dumps({'choices': [{'delta': delta}]}, ensure_ascii=False)}\n\n".encode())

    markup = '<b>bold</b><img src="data:," onerror="document.title=1">'
    page.evaluate(FEED)
    send(page, markup)
    page.evaluate("feed", event(reasoning_content=markup))
    expect(page.locator(".reasoning")).to_have_text(markup)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    for piece in ((data := event(content=f"{markup}猫"))[:-8], data[-8:]):  # cut inside the last character
        page.evaluate("feed", piece)
    expect(page.locator(".answer")).to_have_text(f"{markup}猫")
    page.evaluate("feed", list(b'data: {"error": {"message": "<b>A rank has stopped.</b>"}}\n\n'))
    expect(page.locator(".note")).to_have_text("<b>A rank has stopped.</b>")
    assert page.locator("article :is(b, img)").count() == 0 and page.title() == "epd"
