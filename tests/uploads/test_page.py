"""The page in headless Chromium."""

import base64
import json
import shutil

import pytest

from tests.paths import MEDIA
from tests.processors.media.documents import make_pdf
from tests.uploads.asking import ENTRIES, HTTP, KEY

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

CHAT = "**/v1/chat/completions"
FILES = "**/v1/files"
DROP = """(files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) {
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# Answers with a stream that the test feeds by hand.
FEED = """() => {
  window.requests = [];
  const fetchTruly = window.fetch;
  window.fetch = async (path, options) => {
    if (!path.includes("chat")) return fetchTruly(path, options);
    requests.push(options);
    const start = (stream) => {
      window.feed = (bytes) => stream.enqueue(new Uint8Array(bytes));
      window.hangUp = () => stream.error(new TypeError());
      options.signal.onabort = () => stream.error(options.signal.reason);
    };
    return new Response(new ReadableStream({ start }));
  };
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


def feed(page, *, end=False, extras=None, **delta):
    chunk = {"choices": [{"delta": delta}], **(extras or {})}
    page.evaluate("feed", list(f"data: {json.dumps(chunk)}\n\n{'data: [DONE]' * end}\n\n".encode()))
    if end:
        expect(page.get_by_role("button", name="Send")).to_be_visible()


def is_uncovered(locator):
    """Whether it is what one sees at its own middle."""
    return locator.evaluate("""(node) => {
      const { x, y, width, height } = node.getBoundingClientRect();
      return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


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
    expect(page.locator(".saving").last).to_contain_text("The media was not encoded again")
    expect(page.locator(".saving").first).to_be_hidden()
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("#welcome")).to_be_visible()


def test_each_file_is_sent_as_what_its_bytes_say(page):
    kinds = {entry["file"]: entry["kind"] for entry in ENTRIES if entry["expect"] != "reject"}
    kinds |= {"animated.gif": "video", "audio_as_image.png": "audio", "audio_as_video.mp4": "audio"}
    page.route(CHAT, lambda route: route.abort())
    page.route(FILES, lambda route: route.abort())  # so that the files go with the question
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


def test_a_pasted_key_stays_in_its_field_and_is_judged(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.reload()
    field = page.get_by_label("API key")
    for key, verdict in (("“wrong”", "That key is wrong."), (KEY, "The key is right.")):
        expect(field).to_be_focused()
        page.evaluate("(text) => navigator.clipboard.writeText(text)", key)
        page.keyboard.press("ControlOrMeta+V")
        expect(field).to_have_value(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_have_text(verdict)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Question")).to_have_value("")


def test_a_transcript_shows_once_with_its_own_turn_even_if_that_is_stopped(page):
    page.evaluate(FEED)
    send(page, "Listen.")
    feed(page, extras={"transcripts": ["One."]})
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    for transcripts in (["One."], ["One.", "Two."]):
        send(page, "And now?")
        feed(page, end=True, content="Yes.", extras={"transcripts": transcripts})
    expect(page.locator(".heard")).to_have_text(["Heard: “One.”", "", "Heard: “Two.”"])


def test_a_question_that_fails_while_the_next_is_typed_can_be_asked_again(page):
    page.evaluate(FEED)
    drop(page, "card.png")
    send(page, "First?")
    page.get_by_label("Question").fill("Seco")
    page.wait_for_function("() => window.hangUp")
    page.evaluate("() => hangUp()")
    expect(page.locator(".note")).to_contain_text("connection broke")
    page.get_by_role("button", name="Ask again").click()
    page.wait_for_function("() => requests.length === 2")
    first, second = page.evaluate("requests.map(({ body }) => body)")
    assert first == second and "First?" in first and "file_id" in first
    expect(page.locator(".question")).to_have_text(["First?"])
    expect(page.get_by_label("Question")).to_have_value("Seco")


def test_an_error_and_new_chat_are_in_view_after_a_long_answer(page):
    page.evaluate(FEED)
    send(page, "Go on.")
    feed(page, content="A line.\n" * 200)
    expect(page.locator(".answer")).to_contain_text("A line.")
    page.evaluate("() => hangUp()")
    expect(page.locator(".note .error")).to_be_visible()
    assert page.evaluate("scrollY") > 1000
    assert is_uncovered(page.locator(".note .error")) and is_uncovered(page.get_by_role("button", name="New chat"))


def test_a_double_click_sends_one_request(page):
    page.evaluate(FEED)
    page.get_by_label("Question").fill("Once.")
    page.get_by_role("button", name="Send").dblclick()
    assert page.evaluate("requests.map(({ signal }) => signal.aborted)") == [False]


def test_a_long_file_name_is_shortened_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    file = {"name": "scan_" * 40 + ".pdf", "mimeType": "application/pdf", "buffer": make_pdf(["One", "Two"])}
    page.locator("#files").set_input_files([file])
    expect(page.locator("figcaption")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    send(page, "What is it?")
    expect(page.locator(".units .remote")).to_have_text("2 remote")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_reasoning_has_a_panel_that_folds_and_goes_back_with_the_history(page):
    page.evaluate(FEED)
    send(page, "Why?")
    expect(page.locator(".thinking")).to_be_hidden()
    feed(page, reasoning_content="Fur, ears.")
    expect(page.locator(".reasoning")).to_be_visible()
    page.get_by_text("Reasoning", exact=True).click()
    feed(page, end=True, content="A cat.")
    expect(page.locator(".reasoning")).to_be_hidden()
    expect(page.locator(".answer")).to_have_text("A cat.")
    send(page, "Sure?")
    page.wait_for_function("() => requests.length === 2")
    reply = json.loads(page.evaluate("requests[1].body"))["messages"][1]
    assert reply == {"role": "assistant", "content": "A cat.", "reasoning_content": "Fur, ears."}


def test_a_file_is_uploaded_on_attach_and_sent_itself_once_it_is_gone(page, server_of):
    with page.expect_response(FILES) as upload:
        drop(page, "card.png")
    file_id = upload.value.json()["id"]
    with page.expect_request(CHAT) as exchange:
        send(page, "What is it?")
    assert exchange.value.post_data_json["messages"][0]["content"][0] == {"type": "file", "file": {"file_id": file_id}}
    assert exchange.value.headers["x-session-id"] == upload.value.request.headers["x-session-id"]
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert HTTP.delete(f"{server_of('mimo').url}/v1/files/{file_id}").is_success
    send(page, "Sure?")
    expect(page.locator(".units .skipped").nth(1)).to_have_text("1 skipped")
