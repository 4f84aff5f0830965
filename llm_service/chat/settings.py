"""What the operator has chosen for every chat."""

from dataclasses import dataclass, field
from typing import Any

from llm_service.chat.conversation import ProcessorKwargs


@dataclass(frozen=True)
class ChatSettings:
    media_limits: dict[str, int] = field(default_factory=dict)  # parts in one request, by modality
    processor_kwargs: ProcessorKwargs = field(default_factory=ProcessorKwargs)  # under each request's own
    template: str | None = None  # Jinja, in place of the checkpoint's
    template_variables: dict[str, Any] = field(default_factory=dict)
    reads_generation_config: bool = True  # the checkpoint's
    generation_config: dict[str, Any] = field(default_factory=dict)  # over the checkpoint's
    file_cache_bytes: int = 4 << 30
    file_expiry_seconds: float = 86_400
    file_cache_dir: str | None = None
