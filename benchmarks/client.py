"""What the fleet benchmarks send, and a strict reading of what comes back."""

import asyncio
import base64
import io
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import httpx
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.goldens import LOGPROB_TOLERANCE
from tests.servers import Server

Json = dict[str, Any]
ROUTE = "/v1/chat/completions"


def noise(seed: int, width: int = 96, height: int = 64) -> bytes:
    """A PNG of coloured blocks that no other seed gives."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def about(kind: str, data: bytes, max_tokens: int = 8, **fields: Any) -> Json:
    media = {"type": f"{kind}_url", f"{kind}_url": {"url": "data:;base64," + base64.b64encode(data).decode()}}
    messages = [{"role": "user", "content": [media, {"type": "text", "text": "What is this?"}]}]
    exact = {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    return {"messages": messages, "max_tokens": max_tokens} | exact | fields


@dataclass
class Answer:
    status: int
    ttft: float  # the status is held until the first token, so for a stream this is when it came
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    endings: list[str] = field(default_factory=list)  # every finish reason and error; there must be one
    units: dict[str, int] = field(default_factory=dict)

    def read(self, chunk: Json) -> None:
        if "error" in chunk:
            self.endings.append(chunk["error"]["message"])
        self.units = chunk.get("epd", {}).get("units", self.units)
        for choice in chunk.get("choices", ()):
            self.token_ids += choice.get("token_ids") or ()
            self.logprobs += [entry["logprob"] for entry in (choice.get("logprobs") or {}).get("content", ())]
            self.text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            self.endings += filter(None, [choice.get("finish_reason")])

    @property
    def is_whole(self) -> bool:
        return self.status == 200 and self.endings == ["length"]

    def gives(self, token_ids: list[int], logprobs: list[float]) -> bool:
        return (
            self.is_whole
            and self.token_ids == token_ids
            and np.allclose(self.logprobs, logprobs, rtol=0, atol=LOGPROB_TOLERANCE)
        )


def connect(timeout: float = 120) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.AsyncClient(trust_env=False, timeout=timeout, limits=limits)


async def ask(http: httpx.AsyncClient, server: Server, body: Json) -> Answer:
    content = json.dumps(body)
    start = time.perf_counter()
    async with http.stream("POST", server.url + ROUTE, content=content) as response:
        answer = Answer(response.status_code, time.perf_counter() - start)
        await response.aread()
    if not response.headers["content-type"].startswith("text/event-stream"):
        answer.read(response.json())
        return answer
    *events, last = (event.removeprefix("data: ") for event in response.text.strip().split("\n\n"))
    for event in events:
        answer.read(json.loads(event))
    if last != "[DONE]":
        answer.endings.append(last)
    return answer


async def ask_and_leave(server: Server, body: Json, seconds: float) -> None:
    """Sends the whole request, so that the server is sure to count it, and hangs up a little later."""
    url = httpx.URL(server.url)
    content = json.dumps(body).encode()
    _, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(f"POST {ROUTE} HTTP/1.1\r\nHost: epd\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content)
    await asyncio.sleep(seconds)
    writer.close()


async def metrics(http: httpx.AsyncClient, server: Server) -> dict[str, float]:
    """By name, summed over labels."""
    values: dict[str, float] = {}
    for family in text_string_to_metric_families((await http.get(f"{server.http_url}/metrics")).text):
        for sample in family.samples:
            values[sample.name] = values.get(sample.name, 0) + sample.value
    return values


async def until(
    http: httpx.AsyncClient, server: Server, condition: Callable[[dict[str, float]], bool], seconds: float = 240
) -> None:
    """Waits for a condition on the server's metrics."""
    async with asyncio.timeout(seconds):
        while True:
            if server.process.poll() is not None:
                raise RuntimeError(f"A server exited with status {server.process.returncode}.")
            try:
                if condition(await metrics(http, server)):
                    return
            except httpx.TransportError:
                await asyncio.sleep(0.2)
            await asyncio.sleep(0.05)
