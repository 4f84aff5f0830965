"""The CPU that `epd bench` spends on a token, against a server that only replays chunks.

python -m benchmarks.load_client
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from aiohttp import web

STREAMS = 128
TOKENS = 512
STEP_SECONDS = 0.008


def event(finish_reason: str | None) -> bytes:
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": finish_reason, "token_ids": [1234]}
    chunk = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 0, "model": "m", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def complete(request: web.Request) -> web.StreamResponse:
    num_tokens = (await request.json())["max_tokens"]
    response = web.StreamResponse()
    token = event(None)
    await response.prepare(request)
    clock = asyncio.get_running_loop().time
    start = clock()
    for i in range(1, num_tokens + 1):
        await asyncio.sleep(start + i * STEP_SECONDS - clock())
        await response.write(token if i < num_tokens else event("length"))
    return response


async def main() -> None:
    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.json"
        flags = [f"--url=http://127.0.0.1:{runner.addresses[0][1]}", "--served-model-name=m", f"--output-json={path}"]
        flags += [f"--num-prompts={STREAMS}", f"--output-len={TOKENS}", "--input-len=1024", "--num-warmups=0"]
        await (await asyncio.create_subprocess_exec(sys.executable, "-m", "epd", "bench", *flags)).wait()
        report = json.loads(path.read_text())
    await runner.cleanup()
    print(f"\nOffered {STREAMS / STEP_SECONDS:,.0f} tokens/s, a token every {1000 * STEP_SECONDS:g} ms in each stream.")
    print(f"The client spent {1e6 * report['client_cpu_s'] / report['output_tokens']:.1f} µs of CPU a token.")


if __name__ == "__main__":
    asyncio.run(main())
