"""Loaded by schemathesis. No generated URL reaches the server, so it never resolves or fetches anything."""

import base64
import zlib

import schemathesis

from tests.paths import MEDIA

FILES = ("twin_red.png", "one_frame.mp4", "blip_10ms.wav", "truncated.jpg")
URLS = [f"data:;base64,{base64.b64encode((MEDIA / name).read_bytes()).decode()}" for name in FILES]


def confine(value, key=""):
    if isinstance(value, dict):
        return {name: confine(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [confine(item, key) for item in value]
    if isinstance(value, str) and str(key).endswith(("url", "data", "video")):
        place = zlib.crc32(ascii(value).encode()) % (len(URLS) + 1)
        return URLS[place] if place < len(URLS) else f"data:{value}"
    return value


@schemathesis.hook
def before_call(context, case, kwargs):
    case.body = confine(case.body)
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]  # a random name would end nearly every request at once
