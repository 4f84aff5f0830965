"""`epd chat`: one question about some files. The answer streams to stdout, and everything else goes to stderr."""

import base64
import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from epd.options import ChatOptions, ClientOptions
from processors.media.kinds import Kind, find_kind
from protocol.errors import SetupError
from protocol.units import MediaError, Modality

Json = dict[str, Any]

_SLICE = 3 << 14  # a multiple of three needs no padding
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these


@dataclass
class File:
    kind: Kind
    data: bytes
    id: str | None = None  # once it is uploaded


class _FileGone(Exception):
    pass


def run(target: ClientOptions, options: ChatOptions) -> int:
    if not options.question:
        raise SetupError('Give a question first: epd chat "What is this?" photo.jpg')
    files = [_read(file) for file in options.files]
    fields: Json = {"temperature": options.temperature, "max_tokens": options.max_tokens, "stream": True}
    url = (target.url if "://" in target.url else f"http://{target.url}").rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {target.api_key}".encode()} if target.api_key else {}
    try:
        # Encoding a long video can take minutes, in which nothing is sent.
        with httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=httpx.Timeout(None, connect=10)) as client:
            fields["model"] = target.served_model_name or _check(client.get("models")).json()["data"][0]["id"]
            _ask(client, fields, options, files)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise SetupError(f"No server answers at {url}. Start one with `epd serve`, or give its --url.") from None
    except httpx.TransportError:
        raise SetupError(f"The connection to {url} broke. The server's log may say why.") from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{url} does not answer as an OpenAI-compatible server does. Check --url.") from None
    except BrokenPipeError:  # as with `| head`
        with suppress(BrokenPipeError):
            sys.stdout.close()
    return 0


def kind_of(data: bytes) -> Modality:
    """A document counts as an image."""
    kind = find_kind(data)
    return "image" if kind == "document" else kind


def _read(file: str) -> File:
    try:
        data = Path(file).read_bytes()
        kind = find_kind(data)
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None
    except MediaError as error:
        reason = str(error)
        named = reason.replace("The file", file, 1) if reason.startswith("The file") else f"{file}: {reason}"
        raise SetupError(named) from None
    return File(kind, data)


def _ask(client: httpx.Client, fields: Json, options: ChatOptions, files: list[File]) -> None:
    """The server encodes each file while the next is uploaded. Where it keeps none, they go with the question."""
    try:
        for file in files:
            file.id = _upload(client, file)
        try:
            _stream(client, fields, options, files)
        except _FileGone:  # a router has sent the question to another replica
            _stream(client, fields, options, [File(file.kind, file.data) for file in files])
    finally:
        for file in files:
            if file.id:
                with suppress(httpx.HTTPError):  # it expires anyway
                    client.delete(f"files/{file.id}", timeout=10)


def _upload(client: httpx.Client, file: File) -> str | None:
    with suppress(httpx.TransportError, ValueError, LookupError):
        response = client.post("files", data={"purpose": "user_data"}, files={"file": io.BytesIO(file.data)})
        return response.json()["id"]
    return None


def _stream(client: httpx.Client, fields: Json, options: ChatOptions, files: list[File]) -> None:
    body = partial(_body, fields, options.question or "", files)
    stated = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, body())))}
    with client.stream("POST", "chat/completions", content=body(), headers=stated) as response:
        if response.status_code == 404 and any(file.id for file in files):
            raise _FileGone
        _show(_deltas(_check(response, options.files)))


def _body(fields: Json, question: str, files: list[File]) -> Iterator[bytes]:
    """In pieces, so that a long video is not held three more times as text."""
    yield json.dumps(fields)[:-1].encode() + b', "messages": [{"role": "user", "content": ['
    for file in files:
        if file.id:
            yield json.dumps({"type": "file", "file": {"file_id": file.id}}).encode() + b", "
            continue
        part, key = ("file", "file_data") if file.kind == "document" else (f"{file.kind}_url", "url")
        yield f'{{"type": "{part}", "{part}": {{"{key}": "data:application/octet-stream;base64,'.encode()
        yield from (base64.b64encode(file.data[start : start + _SLICE]) for start in range(0, len(file.data), _SLICE))
        yield b'"}}, '
    yield json.dumps({"type": "text", "text": question}).encode() + b"]}]}"


def _check(response: httpx.Response, files: tuple[str, ...] = ()) -> httpx.Response:
    if response.is_success:
        return response
    message = "Check --url."
    with suppress(ValueError, LookupError, TypeError):
        message = _CONTROLS.sub("", json.loads(response.read())["error"]["message"])
    for index, file in enumerate(files):
        message = message.replace(f"messages[0].content[{index}]", file)
    advice = " Give it with --api-key or EPD_API_KEY." if response.status_code == 401 else ""
    raise SetupError(f"The server refused (HTTP {response.status_code}). {message}{advice}")


def _deltas(response: httpx.Response) -> Iterator[tuple[bool, str]]:
    """Each piece of text, with whether it is an aside rather than the answer."""
    ending = None
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")  # `iter_lines` would also break at a U+2028 in the text
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            if error := (chunk := json.loads(line[5:])).get("error"):
                raise SetupError(f"The answer broke off. {error['message']}")
            for choice in chunk["choices"]:
                yield True, choice["delta"].get("reasoning_content") or ""
                yield False, choice["delta"].get("content") or ""
                ending = choice.get("finish_reason") or ending
    if ending is None:
        raise SetupError("The answer broke off. The server's log may say why.")
    if ending == "length":
        yield True, "(The answer reached --max-tokens, or the end of the model's context.)"


def _show(deltas: Iterator[tuple[bool, str]]) -> None:
    current = None
    try:
        for aside, text in deltas:
            stream = sys.stderr if aside else sys.stdout
            if not (text := text if stream is current else text.lstrip()):
                continue
            if current not in (None, stream):
                print(file=current, flush=True)
            if stream.isatty():
                text = ("\x1b[2m{}\x1b[0m" if aside else "{}").format(_CONTROLS.sub("", text))
            print(text, end="", file=(current := stream), flush=True)
    finally:
        if current:
            print(file=current, flush=True)
