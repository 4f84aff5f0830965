"""The operator's flags, as the settings of every chat."""

from pathlib import Path

import msgspec

from llm_service.api.decoding import Json, convert, without_nulls
from llm_service.api.fields import translate
from llm_service.api.options import ApiOptions
from llm_service.chat.conversation import Count, ProcessorKwargs
from llm_service.chat.request import Request
from llm_service.chat.sampling import USUAL_SAMPLING
from llm_service.chat.settings import ChatSettings
from protocol.errors import RequestError, SetupError

_GENERATION_KEYS = (*USUAL_SAMPLING, "max_new_tokens", "do_sample")


def read_settings(options: ApiOptions) -> ChatSettings:
    return ChatSettings(
        media_limits=options.media_limits(),
        processor_kwargs=_processor_kwargs(options),
        template=_template(options.chat_template),
        template_variables=options.json("default_chat_template_kwargs"),
        reads_generation_config=options.generation_config == "auto",
        generation_config=_generation_config(options),
        file_cache_bytes=options.file_cache_bytes,
        file_expiry_seconds=options.file_expiry_seconds,
        file_cache_dir=options.file_cache_dir,
    )


def _processor_kwargs(options: ApiOptions) -> ProcessorKwargs:
    try:
        fields = translate({name: options.json(name) for name in ("mm_processor_kwargs", "media_io_kwargs")})
        return convert(fields["mm_processor_kwargs"], ProcessorKwargs, "mm_processor_kwargs")
    except RequestError as error:
        raise SetupError(f"--mm-processor-kwargs or --media-io-kwargs cannot be used: {error}") from None


def _template(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--chat-template takes a Jinja file or its text ({error}).") from None


def _generation_config(options: ApiOptions) -> Json:
    changes = options.json("override_generation_config")
    for name in changes.keys() - _GENERATION_KEYS:
        raise SetupError(f"--override-generation-config cannot set {name}. It sets {', '.join(_GENERATION_KEYS)}.")
    config = without_nulls(_config_in(options.generation_config) | changes)
    try:
        checked = convert({name: config[name] for name in USUAL_SAMPLING if name in config}, Request)
        max_new_tokens = convert(config.get("max_new_tokens"), Count | None, "max_new_tokens")  # type: ignore[arg-type]
    except RequestError as error:
        raise SetupError(f"--generation-config or --override-generation-config cannot be used: {error}.") from None
    sampling = {name: getattr(checked, name) for name in USUAL_SAMPLING}
    return sampling | {"max_new_tokens": max_new_tokens, "do_sample": config.get("do_sample")}


def _config_in(folder: str) -> Json:
    if folder in ("auto", "none", "vllm"):
        return {}
    path = Path(folder).expanduser() / "generation_config.json"
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
    except (OSError, ValueError) as error:
        raise SetupError(f"--generation-config takes auto, none or a folder, and {path} fails: {error}.") from None
