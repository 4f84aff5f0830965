"""Settings of the HTTP API."""

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from protocol.errors import SetupError
from protocol.units import Modality


class _CountedLimit(msgspec.Struct):
    """vLLM's longer form of a media limit. Its other fields are hints for memory profiling."""

    count: Annotated[int, msgspec.Meta(ge=0)] = 999


_JSON_OPTIONS: dict[str, Any] = {
    "limit_mm_per_prompt": dict[Modality, Annotated[int, msgspec.Meta(ge=0)] | _CountedLimit],
    "override_generation_config": dict[str, Any],
    "default_chat_template_kwargs": dict[str, Any],
    "mm_processor_kwargs": dict[str, Any],
    "media_io_kwargs": dict[str, Any],
}


@dataclass(frozen=True)
class ApiOptions:
    host: Annotated[str, "The address that the API listens on."] = "127.0.0.1"
    port: Annotated[int, "The port that the API listens on."] = 8000
    served_model_name: Annotated[str | None, "The name that requests use for the model; by default, MODEL."] = None
    api_key: Annotated[str | None, "A key that every request to the model must carry."] = field(
        default=None, repr=False
    )
    max_body_bytes: Annotated[int, "The largest request body, base64 media included."] = 3 << 30
    max_json_depth: Annotated[int, "The deepest nesting of objects and arrays in a request body."] = 64
    max_json_values: Annotated[int, "The most values in a request body, counted by commas and brackets."] = 2_000_000
    max_media_parts: Annotated[int, "The most images, videos and recordings in one request."] = 256

    uds: Annotated[str | None, "A Unix socket to listen on, in place of --host and --port."] = None
    drain_timeout: Annotated[float, "Seconds that requests in progress get to finish after SIGTERM."] = 25.0
    served_model_alias: Annotated[tuple[str, ...], "Another name that requests may use for the model."] = ()
    limit_mm_per_prompt: Annotated[str | None, 'The most of each kind in a request: {"image": 4, "video": 0}.'] = None
    mm_processor_kwargs: Annotated[str | None, "Defaults for the request field of this name, as JSON."] = None
    media_io_kwargs: Annotated[str | None, "Defaults for the request field of this name, as JSON."] = None
    generation_config: Annotated[
        str, "Sampling defaults: auto (the checkpoint's), none or vllm, or a folder with a generation_config.json."
    ] = "auto"
    override_generation_config: Annotated[str | None, 'Changes to those defaults: {"temperature": 0.6}.'] = None
    chat_template: Annotated[str | None, "A Jinja file, or its text, in place of the checkpoint's template."] = None
    default_chat_template_kwargs: Annotated[str | None, "Template variables for every request, as JSON."] = None
    strict_requests: Annotated[bool, "Refuse an unknown request field, rather than ignore it."] = False
    access_log: Annotated[bool, "Log one line for each request to the model. It never holds a prompt."] = True

    allowed_origins: Annotated[tuple[str, ...], "An origin whose pages may call the API, or *. Default: none."] = ()
    allowed_methods: Annotated[tuple[str, ...], "A method that those pages may use. Default: all."] = ()
    allowed_headers: Annotated[tuple[str, ...], "A header that those pages may send. Default: all."] = ()
    allow_credentials: Annotated[bool, "Let those pages send cookies."] = False
    root_path: Annotated[str | None, "The path prefix under which a proxy serves the API."] = None

    ssl_certfile: Annotated[str | None, "A PEM certificate chain. With it, the API is served over HTTPS."] = None
    ssl_keyfile: Annotated[str | None, "The certificate's private key, unless that file holds it."] = None
    ssl_keyfile_password: Annotated[str | None, "The private key's password."] = field(default=None, repr=False)
    ssl_ca_certs: Annotated[str | None, "The authorities that clients' certificates are checked against."] = None
    ssl_cert_reqs: Annotated[Literal[0, 1, 2], "A client's certificate is 0 unread, 1 optional or 2 required."] = 0
    ssl_ciphers: Annotated[str | None, "OpenSSL's list of ciphers for TLS 1.2."] = None

    api_server_count: Annotated[int, "Processes that serve the API, on one port and over one engine."] = 1
    file_cache_bytes: Annotated[int, "The disk space for uploaded files. The least recently used make room."] = 4 << 30
    file_expiry_seconds: Annotated[float, "The longest that an uploaded file is kept."] = 86_400.0
    file_cache_dir: Annotated[str | None, "A folder where uploads outlast the server. Default: a temporary one."] = None

    def __post_init__(self) -> None:
        if self.file_cache_bytes < 0 or not 0 < self.file_expiry_seconds < 2**31:
            raise SetupError("--file-cache-bytes must be 0 or more, and --file-expiry-seconds above 0 and finite.")
        if self.file_cache_dir and not os.path.isdir(self.file_cache_dir):
            raise SetupError(f"--file-cache-dir {self.file_cache_dir} is not a folder. Create it, or name another.")
        for name in _JSON_OPTIONS:
            self.json(name)
        if self.api_server_count < 1:
            raise SetupError("--api-server-count must be 1 or more.")
        if not self.drain_timeout >= 0:
            raise SetupError("--drain-timeout must be 0 or more.")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise SetupError("The --ssl flags need --ssl-certfile.")
        if self.ssl_cert_reqs != ssl.CERT_NONE and not self.ssl_ca_certs:
            raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs.")
        for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
            if (path := getattr(self, name)) and not Path(path).is_file():
                raise SetupError(f"{_flag(name)} {path} is not a file.")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def json(self, name: str) -> dict[str, Any]:
        """The value of an option that is written as a JSON object."""
        try:
            return msgspec.json.decode(getattr(self, name) or "{}", type=_JSON_OPTIONS[name])
        except msgspec.DecodeError as error:
            raise SetupError(f"{_flag(name)} must be a JSON object: {error}.") from None

    def media_limits(self) -> dict[str, int]:
        limits = self.json("limit_mm_per_prompt")
        return {modality: getattr(limit, "count", limit) for modality, limit in limits.items()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
