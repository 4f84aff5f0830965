"""The fault run's bad clients. Each returns what was wrong with how the server met it, or None."""

import asyncio
import json
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing

import httpx

from benchmarks import client
from tests import heavy_requests as heavy
from tests.servers import Server

Request = tuple[str, client.Json]  # a route and a body
PATIENCE_SECONDS = 900


class BadClients:
    def __init__(self, http: httpx.AsyncClient, llm: Server, vocab_size: int) -> None:
        self.num_requests = 0
        self._http = http
        self._llm = llm
        self._vocab_size = vocab_size
        self.kinds: dict[str, Callable[[int], Awaitable[str | None]]] = {
            "long text": self._long_text,
            "large enum": self._large_enum,
            "slow schemas": self._slow_schemas,
            "many biases": self._many_biases,
            "unread stream": self._unread_stream,
            "scored prompts": self._scored_prompts,
            "overlong prompts": self._overlong_prompts,
            "many prompts": self._many_prompts,
            "other tenant": self._other_tenant,
            "half an upload": self._half_an_upload,
        }

    async def _long_text(self, _: int) -> str | None:
        return await self._expect(heavy.long_text(), status=400)

    async def _large_enum(self, _: int) -> str | None:
        return await self._expect(heavy.large_enum(), num_choices=64)

    async def _slow_schemas(self, number: int) -> str | None:
        schemas = [heavy.slow_schema(number + place) for place in range(8)]
        faults = await asyncio.gather(*(self._expect(schema, status=400) for schema in schemas))
        return next(filter(None, faults), None)

    async def _many_biases(self, _: int) -> str | None:
        """The checkpoint has fewer than 150,000 tokens, so a bias for each of its own follows."""
        refused = await self._expect(heavy.many_biases(), status=400)
        return refused or await self._expect(heavy.many_biases(self._vocab_size), num_choices=16)

    async def _scored_prompts(self, _: int) -> str | None:
        return await self._expect(heavy.scored_prompts(length=20), num_choices=500)

    async def _overlong_prompts(self, _: int) -> str | None:
        models = (await self._http.get(f"{self._llm.url}/v1/models")).json()
        return await self._expect(heavy.overlong_prompts(models["data"][0]["max_model_len"]), status=400)

    async def _many_prompts(self, _: int) -> str | None:
        return await self._expect(heavy.many_prompts(), num_choices=1024)

    async def _other_tenant(self, number: int) -> str | None:
        for tenant in ("first", "second"):
            self.num_requests += 1
            body = client.about("image", client.noise(number), cache_salt=f"{tenant} {number}")
            answer = await client.ask(self._http, self._llm, body)
        if answer.is_whole and not answer.units["cached"] + answer.units["skipped"]:
            return None
        return f"{answer.endings} {answer.units}"

    async def _unread_stream(self, number: int) -> str | None:
        """With small buffers, so that they fill within a few hundred tokens."""
        _, body = heavy.chat(stream=True, max_tokens=2000, ignore_eos=True, logprobs=True, top_logprobs=20)
        with closing(socket.socket()) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            await self._send_raw(connection, f"unread-{number}", json.dumps(body).encode())
            line = await self._access_line(f"unread-{number}")
        num_tokens = re.search(r"output_tokens=(\d+)", line)
        return None if num_tokens and int(num_tokens[1]) < body["max_tokens"] else line

    async def _half_an_upload(self, number: int) -> str | None:
        with closing(socket.socket()) as connection:
            await self._send_raw(connection, f"half-{number}", b"{" + b" " * 50_000, num_missing=50_000)
            await asyncio.sleep(1)
        line = await self._access_line(f"half-{number}")
        return None if "status=499" in line else line

    async def _expect(self, request: Request, *, status: int = 200, num_choices: int = 0) -> str | None:
        route, body = request
        self.num_requests += 1
        response = await self._http.post(self._llm.url + route, json=body, timeout=PATIENCE_SECONDS)
        choices = response.json().get("choices", [])
        if response.status_code == status and sum(bool(choice["finish_reason"]) for choice in choices) == num_choices:
            return None
        return f"{response.status_code} {response.text[:200]}"

    async def _send_raw(self, connection: socket.socket, name: str, content: bytes, num_missing: int = 0) -> None:
        self.num_requests += 1
        url = httpx.URL(self._llm.url)
        headers = f"Host: epd\r\nX-Request-Id: {name}\r\nContent-Length: {len(content) + num_missing}"
        connection.setblocking(False)
        loop = asyncio.get_running_loop()
        await loop.sock_connect(connection, (url.host, url.port))
        await loop.sock_sendall(connection, f"POST {client.ROUTE} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + content)

    async def _access_line(self, name: str) -> str:
        """Once the server has ended that request."""
        for _ in range(PATIENCE_SECONDS // 3):
            await asyncio.sleep(3)
            if line := re.search(f"id={name} .*", self._llm.log):
                return line[0]
        return "it never ended"
