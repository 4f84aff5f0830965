"""Chat requests about files, sent as plain HTTP so that the status and the headers can be seen."""

import base64
import json
import mimetypes
import re
import uuid

import httpx

from tests.paths import MEDIA

KEY = "open-sesame"
ENTRIES = json.loads((MEDIA / "manifest.json").read_text())
KINDS = {entry["file"]: entry["kind"] for entry in ENTRIES}
LEAKS = re.compile(r"0x[0-9a-f]{4}|Errno|Traceback|Error\b|BytesIO|\.py\b|(?<![\w:/])/\w+/")
HTTP = httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False)


def link(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def part(file, data=None):
    """A sample file, or other bytes in its place, under the MIME type that its name suggests."""
    text = base64.b64encode((MEDIA / file).read_bytes() if data is None else data).decode()
    return link(KINDS[file], f"data:{mimetypes.guess_type(file)[0] or ''};base64,{text}")


def post(server, *parts, **fields):
    content = [{"type": "text", "text": "Look."}, *parts, {"type": "text", "text": "What is it that you were shown?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 2, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 5, "cache_salt": uuid.uuid4().hex}
    return HTTP.post(f"{server.url}/v1/chat/completions", json=body | fields)


def ask(server, *parts, **fields):
    response = post(server, *parts, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def scores(answer):
    """Stands for all that the model saw: random weights often give one token whatever they are shown."""
    return [top["logprob"] for token in answer["choices"][0]["logprobs"]["content"] for top in token["top_logprobs"]]


def refusal(response, index=1):
    """The message of a 400 that names the part and nothing of the server's."""
    assert (response.status_code, response.headers["content-type"]) == (400, "application/json"), response.text
    error = response.json()["error"]
    assert index is None or error["param"] == f"messages[0].content[{index}]"
    assert not LEAKS.search(error["message"]), error["message"]
    return error["message"]
