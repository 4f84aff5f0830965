"""Sends requests and times their streams. aiohttp, whose parser is in C, keeps a chunk cheap."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from epd.bench import stages
from epd.bench.trace import Trace
from epd.bench.workload import Dialect, Json, Request, request
from protocol.errors import SetupError

# Ordinary tokens of a real vocabulary, then of the smallest one: bytes.
_TOKEN_IDS = ((1000, 29_999), (32, 255))
_EXTENSIONS = {"stream_options": {"include_usage": True}, "ignore_eos": True, "return_token_ids": True}
_METRICS_SECONDS = 10
_REFUSALS = {f"HTTP {status}" for status in (400, 404, 405, 422, 500, 501)} | {"error in stream"}


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._session = aiohttp.ClientSession(
            # An idle connection is dropped before the server drops it, which could fail the request that reuses it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, request: Request) -> Trace:
        clock = time.perf_counter
        trace = Trace(request.kind, clock())
        try:
            async with self._session.post(f"{self.url}/{request.route}", data=request.body) as response:
                if response.status != 200:
                    trace.fail(f"HTTP {response.status}", await response.text(errors="replace"), clock())
                async for data in response.content.iter_any():
                    trace.feed(data, clock())
        except TimeoutError:
            trace.fail("timeout", "The server was silent for --request-timeout.", clock())
        except aiohttp.ClientConnectorError as error:
            trace.fail("no connection", str(error), clock())
        except (aiohttp.ClientError, OSError) as error:
            trace.fail("connection lost", str(error), clock())
        trace.close(clock())
        return trace

    async def read_metrics(self) -> stages.Reading | None:
        """None unless it is an epd server whose metrics can be reached."""
        url = self.url.removesuffix("/v1") + "/metrics"
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with asyncio.timeout(_METRICS_SECONDS), self._session.get(url, raise_for_status=True) as response:
                return stages.read(text_string_to_metric_families(await response.text()))
        return None

    async def negotiate(self, model: str | None) -> Dialect:
        """Finds what the server takes by trying each thing in a one-token request."""
        dialect = Dialect(model or await self._first_model())
        prompt: Json = {"messages": [{"role": "user", "content": "Hello"}]}
        for token_ids in _TOKEN_IDS:
            if await self._takes(dialect, {"prompt": token_ids}):
                dialect = dataclasses.replace(dialect, token_ids=token_ids)
                prompt = {"prompt": token_ids}
                break
        taken = {key: value for key, value in _EXTENSIONS.items() if await self._takes(dialect, prompt | {key: value})}
        return dataclasses.replace(dialect, extensions=taken)

    async def _takes(self, dialect: Dialect, fields: Json) -> bool:
        trace = await self.send(request(dialect, "text", fields | {"max_tokens": 1}))
        if trace.cause and trace.cause not in _REFUSALS:
            raise SetupError(f"A first request to {self.url} failed ({trace.cause}): {trace.message}")
        return trace.cause is None

    async def _first_model(self) -> str:
        try:
            async with self._session.get(f"{self.url}/models", raise_for_status=True) as response:
                return str((await response.json())["data"][0]["id"])
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            hint = "Check --url and --api-key, or name the model with --served-model-name."
            raise SetupError(f"Cannot list the models at {self.url}: {error}. {hint}") from None

    async def load(
        self,
        requests: Sequence[Request],
        arrivals: Sequence[float],
        concurrency: int | None,
        stop: asyncio.Event,
        on_end: Callable[[Trace], object],
    ) -> list[Trace]:
        """Sends each request once it is due and a slot is free. After `stop`, only waits for those in flight."""
        slots = asyncio.Semaphore(concurrency or len(requests))

        async def send(request: Request) -> Trace:
            trace = await self.send(request)
            slots.release()
            on_end(trace)
            return trace

        start = time.perf_counter()
        tasks = []
        async with asyncio.TaskGroup() as group:
            for one, arrival in zip(requests, arrivals, strict=True):
                if (wait := start + arrival - time.perf_counter()) > 0:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(stop.wait(), wait)
                await slots.acquire()
                if stop.is_set():
                    break
                tasks.append(group.create_task(send(one)))
        return [task.result() for task in tasks]
