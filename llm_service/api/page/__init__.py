"""The page at `/`: its three files as one response, under a policy that lets nothing else run or load."""

import base64
import hashlib
from importlib.resources import files

from fastapi import Response


def show_page() -> Response:
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; connect-src 'self'; "
        "img-src blob: data:; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    page = page.replace("/* page.css */", style).replace("/* page.js */", script)
    return Response(page, headers={"Content-Security-Policy": policy}, media_type="text/html")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
