"""Checks that a deployment names the cat in a photo, through a remote encoder. Needs the standard library only."""

import argparse
import base64
import json
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

PHOTO = Path(__file__).parent.parent / "tests/data/media/photos/cat.jpg"


def fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
        return response.read().decode()


def call(url: str, body: object = None) -> Any:
    return json.loads(fetch(url, body))


def check(url: str, num_encoders: int, num_prefillers: int) -> None:
    deadline = time.monotonic() + 60
    while (ready := call(f"{url}/ready"))["encoders"] < num_encoders or ready.get("prefillers", 0) < num_prefillers:
        if time.monotonic() > deadline:
            sys.exit(f"Not all of {num_encoders} encoders and {num_prefillers} prefill workers connected: {ready}")
        time.sleep(0.5)
    image = {"url": "data:image/jpeg;base64," + base64.b64encode(PHOTO.read_bytes()).decode()}
    if num_prefillers:
        image["detail"] = "high"  # a prompt long enough to be sent to a worker
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What animal is this?"}]
    model = call(f"{url}/v1/models")["data"][0]["id"]
    request = {"model": model, "messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 32}
    reply = call(f"{url}/v1/chat/completions", request)
    answer = reply["choices"][0]["message"]["content"]
    units = reply["epd"]["units"]
    print(f"Answer: {answer.strip()}\nUnits: {units}")
    if "cat" not in answer.lower():
        sys.exit("The answer does not name the cat.")
    if not units["remote"] or units["local"]:
        sys.exit("The image was not encoded remotely.")
    if num_prefillers and "epd_prefill_prompts_total 1.0" not in fetch(f"{url}/metrics"):
        sys.exit("No prefill worker computed the prompt.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("encoders", type=int, help="how many must be connected")
    parser.add_argument("prefillers", type=int, nargs="?", default=0, help="the same for prefill workers")
    arguments = parser.parse_args()
    check(arguments.url, arguments.encoders, arguments.prefillers)
