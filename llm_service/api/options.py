"""Settings of the HTTP API."""

from dataclasses import dataclass, field
from typing import Annotated


@dataclass(frozen=True)
class ApiOptions:
    host: Annotated[str, "The address that the API listens on."] = "127.0.0.1"
    port: Annotated[int, "The port that the API listens on."] = 8000
    served_model_name: Annotated[str | None, "The name that requests use for the model; by default, MODEL."] = None
    api_key: Annotated[str | None, "A bearer token that every request under /v1 must carry."] = field(
        default=None, repr=False
    )
    max_body_bytes: Annotated[int, "The largest request body, base64 media included."] = 3 << 30
    max_json_depth: Annotated[int, "The deepest nesting of objects and arrays in a request body."] = 64
    max_json_values: Annotated[int, "The most values in a request body, counted by commas and brackets."] = 2_000_000
    max_media_parts: Annotated[int, "The most images, videos and recordings in one request."] = 256
