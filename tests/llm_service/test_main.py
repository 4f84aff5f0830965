import asyncio
import json
import socket
from types import SimpleNamespace

import httpx
import pytest

from llm_service import main
from llm_service.api.options import ApiOptions
from protocol.generation import Output
from tests.llm_service.api.scripted import HANG, HELLO, ScriptedService
from tests.stand_ins import in_loop, until


@pytest.mark.parametrize("stream", [False, True])
@in_loop
async def test_a_request_that_outlasts_the_drain_is_told_why(stream):
    service = ScriptedService()
    service.play(Output("r", [39]), HANG)
    service.fail = service.admission.end_all

    async def supervise(serving, drain):
        serving = asyncio.create_task(serving)
        await until(lambda: service.hung.acquire(blocking=False))
        drain()
        await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            response, _ = await asyncio.gather(
                http.post(url, json={"messages": HELLO, "stream": stream}),
                main.serve_http(
                    ApiOptions(drain_timeout=0), listener, SimpleNamespace(service=service, supervise=supervise)
                ),
            )
    assert response.status_code == (200 if stream else 503)
    assert "shutting down" in json.loads(response.text.strip().rpartition("data: ")[2])["error"]["message"]
