"""A service that writes what a test tells it to, with the tiny Kimi's tokenizer and template; and requests for it."""

import asyncio
import base64
import json
import socket
import threading
from contextlib import closing, contextmanager

import httpx
import uvicorn
from prometheus_client import CollectorRegistry

from llm_service.api.app import create_app
from llm_service.api.connection import Connection
from llm_service.front.admission import Admission
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.options import MediaLimits
from processors.text.tokenizer import load_tokenizer
from protocol.generation import Output
from tests.paths import KIMI, MEDIA

HELLO = [{"role": "user", "content": "Hello"}]
KEY = {"Authorization": "Bearer secret"}
HANG = object()


class ScriptedService:
    max_model_len, vocab_size, prefillers = 512, 768, None

    def __init__(self):
        self.checkpoint = Checkpoint(ModelOptions(str(KIMI)))
        self.limits = MediaLimits(allowed_media_network=("127.0.0.1",))
        self.processor = load_processor(self.checkpoint, "float32", self.limits)
        self.tokenizer = load_tokenizer(self.checkpoint)
        self.registry = CollectorRegistry()
        self.admission = Admission(100, 1 << 30, 600)
        self.play()

    def play(self, *steps):
        self.steps, self.prompts, self.samplings = steps, [], []
        self.hung, self.released = threading.Semaphore(0), threading.Semaphore(0)

    def say(self, text, finish_reason="stop", then=None):
        """A token a step. With `then`, that step takes the place of the end."""
        steps = [Output("r", [token_id]) for token_id in self.tokenizer.encode(text)]
        self.play(*steps, then or Output("r", [], finish_reason=finish_reason))

    def prompt_text(self):
        return self.tokenizer.decode(self.prompts[-1].token_ids)

    def why_not_healthy(self):
        return None

    def why_not_ready(self):
        return "The engine is loading."

    async def generate(self, request_id, prompt, sampling, tally, cache_salt, is_first, priority):
        self.prompts.append(prompt)
        self.samplings.append(sampling)
        for step in self.steps:
            yield await self._take(step)

    async def transcribe(self, request_id, work, tally):
        return await self._take(HANG if self.steps == (HANG,) else " A word <|im_end|>")

    async def _take(self, step):
        if isinstance(step, Exception):
            raise step
        if step is HANG:
            self.hung.release()
            try:
                await asyncio.Event().wait()
            finally:
                self.released.release()
        return step


def chat(http, **fields):
    return http.post("/v1/chat/completions", json={"messages": HELLO} | fields)


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


def recording(name):
    return {"type": "input_audio", "input_audio": {"data": inline(name)}}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def begin(http, **fields):
    """Sends a request, and returns its socket without waiting for an answer."""
    body = json.dumps({"messages": HELLO} | fields)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: test\r\nAuthorization: {KEY['Authorization']}\r\n"
    connection = socket.create_connection(("127.0.0.1", http.base_url.port))
    connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return closing(connection)


def kimi_call(name, arguments, number=0):
    call = f"<|tool_call_begin|>functions.{name}:{number}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    return f"<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"


def inline(name):
    return base64.b64encode((MEDIA / name).read_bytes()).decode()


def prompt_of(service, http, route, **body):
    """The token ids and the media that a request puts before the model."""
    service.say("")
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return service.prompts[0].token_ids, service.prompts[0].spans


@contextmanager
def serving(service, options):
    """An HTTP client, with the key, for the API over `service`."""
    config = uvicorn.Config(create_app(service, options), http=Connection, log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, headers=KEY, trust_env=False, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()
