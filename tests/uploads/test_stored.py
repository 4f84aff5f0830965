"""Files by id, media by uuid, documents, and what salts keep apart."""

import base64
import time
import uuid

import openai
import pytest

from tests.paths import MEDIA
from tests.processors.media.documents import make_locked_pdf, make_pdf
from tests.uploads.asking import HTTP, KEY, ask, part, post, refusal, scores


@pytest.fixture
def mimo(server_of):
    return server_of("mimo")


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def upload(server, data, **fields):
    response = HTTP.post(f"{server.url}/v1/files", files={"file": ("named.bin", data)}, data=fields)
    assert response.status_code == 200, response.text
    return response.json()


def by_id(file):
    return {"type": "file", "file": {"file_id": file["id"]}}


def inline(data, prefix=""):
    return {"type": "file", "file": {"file_data": prefix + base64.b64encode(data).decode(), "filename": "a.pdf"}}


def test_the_openai_client_keeps_lists_reads_and_deletes_a_file(mimo):
    files = client_of(mimo).files
    first = files.create(file=MEDIA / "card.png", purpose="vision")
    second = files.create(
        file=("猫.wav", b"RIFF"), purpose="vision", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    assert (first.filename, first.bytes, first.status) == ("card.png", (MEDIA / "card.png").stat().st_size, "processed")
    assert (second.filename, second.status, second.expires_at - second.created_at) == ("猫.wav", "error", 3600)
    assert "not an image, a video, a recording or a PDF" in second.status_details
    assert files.retrieve(first.id) == first and files.content(first.id).content == (MEDIA / "card.png").read_bytes()
    assert [file.id for file in files.list(purpose="vision", limit=1)] == [second.id, first.id]
    assert all(files.delete(file.id).deleted for file in files.list(purpose="vision", limit=1))
    assert not files.list(purpose="vision").data
    for gone in (files.retrieve, files.content, files.delete):
        with pytest.raises(openai.NotFoundError, match="Upload it again"):
            gone(first.id)


@pytest.mark.parametrize("file", ["phone.heic", "phone_rotated.mov", "voice_memo.m4a"])
@pytest.mark.parametrize("family", ["mimo", "kimi"])
def test_an_answer_by_id_equals_the_inline_one(server, file):
    data = (MEDIA / file).read_bytes()
    expected = ask(server, part(file))
    for sent in (by_id(upload(server, data)), inline(data)):
        answer = ask(server, sent)
        assert answer["usage"] == expected["usage"] and scores(answer) == pytest.approx(scores(expected), abs=1e-4)


def test_the_other_protocols_take_ids_and_documents(mimo):
    data = make_pdf(["One", "Two"])
    file = upload(mimo, data)
    text = base64.b64encode(data).decode()
    sent = {"messages": [{"role": "user", "content": [by_id(file)]}]}
    expected = HTTP.post(f"{mimo.url}/tokenize", json=sent).json()["count"]
    for route, field, block in [
        ("responses", "input", {"type": "input_file", "file_id": file["id"]}),
        ("responses", "input", {"type": "input_image", "file_id": file["id"], "detail": "auto"}),
        ("responses", "input", {"type": "input_file", "file_data": f"data:application/pdf;base64,{text}"}),
        ("messages", "messages", {"type": "document", "source": {"type": "file", "file_id": file["id"]}}),
        ("messages", "messages", {"type": "document", "source": {"type": "base64", "media_type": "", "data": text}}),
    ]:
        body = {field: [{"role": "user", "content": [block]}], "max_tokens": 1, "cache_salt": uuid.uuid4().hex}
        if route == "responses":
            body["max_output_tokens"] = body.pop("max_tokens")
        answer = HTTP.post(f"{mimo.url}/v1/{route}", json=body).json()
        assert (answer["usage"]["input_tokens"], answer["epd"]["units"]["remote"]) == (expected, 2)


def test_a_file_that_has_expired_is_a_404_that_names_its_part(mimo):
    file = upload(mimo, (MEDIA / "card.png").read_bytes(), **{"expires_after[seconds]": "1"})
    time.sleep(1)
    response = post(mimo, by_id(file))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (404, "file_not_found", "messages[0].content[1]")
    assert "expired" in error["message"]


def test_a_salted_upload_is_listed_only_under_its_salt(mimo):
    file = upload(mimo, b"?", cache_salt="mine")
    listed = [HTTP.get(f"{mimo.url}/v1/files", params={"cache_salt": salt}).text for salt in ("mine", "", "other")]
    assert [file["id"] in text for text in listed] == [True, False, False]


@pytest.mark.parametrize(("file", "nothing"), [("card.png", None), ("clip.mp4", {}), ("speech.wav", {"url": None})])
def test_a_uuid_stands_for_its_data_within_one_salt(mimo, file, nothing):
    whole = part(file) | {"uuid": f"my-{file}"}
    bare = whole | {whole["type"]: nothing}
    salt = uuid.uuid4().hex
    assert post(mimo, bare, cache_salt=salt).status_code == 404
    expected = scores(ask(mimo, whole, cache_salt=salt))
    assert scores(ask(mimo, bare, cache_salt=salt)) == pytest.approx(expected, abs=1e-4)
    for other in ("", "another"):
        assert "Send its data" in post(mimo, bare, cache_salt=other).json()["error"]["message"]


def test_new_data_under_a_uuid_replaces_the_old(mimo):
    for file in ("twin_red.png", "twin_green.png"):
        expected = scores(ask(mimo, part(file) | {"uuid": "twin"}, cache_salt="twins"))
    answer = ask(mimo, {"type": "image_url", "uuid": "twin"}, cache_salt="twins")
    assert scores(answer) == pytest.approx(expected, abs=1e-4)


def test_a_bad_document_is_refused_by_name(mimo):
    for data, reason in [
        (make_locked_pdf(), "password"),
        (make_pdf(["One"])[:300], "damaged"),
        (make_pdf([""] * 501), "--max-document-pages"),
        (b"Plain words.", "not an image, a video, a recording or a PDF"),
    ]:
        file = upload(mimo, data)
        assert reason in file["status_details"]
        assert reason in refusal(post(mimo, by_id(file))) and reason in refusal(post(mimo, inline(data)))


def test_bad_uploads_say_what_is_wrong(mimo):
    url = f"{mimo.url}/v1/files"
    for response, reason in [
        (HTTP.post(url, json={}), "multipart"),
        (HTTP.post(url, files={"other": b"?"}), "named file"),
        (HTTP.post(url, files={"file": b""}), "empty"),
        (HTTP.post(url, files={"file": b"?"}, data={"expires_after[seconds]": "soon"}), "expires_after"),
        (HTTP.get(url, params={"limit": 0}), "limit"),
        (post(mimo, {"type": "file", "file": {}}), "one of file_id"),
    ]:
        assert reason in refusal(response, index=None)
    for method, path in (("POST", ""), ("GET", ""), ("GET", "/a"), ("GET", "/a/content"), ("DELETE", "/a")):
        assert HTTP.request(method, url + path, headers={"Authorization": ""}).status_code == 401


def test_a_stream_s_first_chunk_has_the_transcripts(server_of):
    first = post(server_of("kimi"), part("speech.wav"), stream=True).text.partition("\n\n")[0]
    assert '"transcripts":["' in first
