"""Other servers' request fields, put in our own terms. A known field that would change the answer is never dropped."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llm_service.api.decoding import Json, convert, without_nulls
from llm_service.chat.conversation import Count, FrameCount
from llm_service.chat.request import Index
from processors.options import Areas, Level
from protocol.errors import RequestError

# Accepted and dropped, because they cannot change an answer.
BOOKKEEPING = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "session_id", "custom_labels"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "stream_reasoning"),
    *("guided_decoding_backend", "data_parallel_rank", "routed_dp_rank", "return_cached_tokens_details"),
    *("spaces_between_special_tokens", "length_penalty", "early_stopping"),  # for other tokenizers, and beam search
}
# Not supported, except with the values that ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("none",),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "stop_regex": ([],),
    "logits_processors": ([],),
    "custom_params": ({},),
    "sampling_params": ({},),  # their offline engines take the sampling fields inside this
    "vllm_xargs": ({},),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "return_sampling_mask": (False,),
    "disagg_local_prefill": (False,),
    "enable_search": (False,),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "prompt_embeds", "input_ids", "lora_path"), ()),
    **dict.fromkeys(("logprob_token_ids", "repetition_detection", "custom_logit_processor", "watermark"), ()),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "session_params", "task"), ()),
    **dict.fromkeys(("max_dynamic_patch", "min_dynamic_patch", "images_config", "guided_whitespace_pattern"), ()),
}
# Another name for one of our fields, or for a key inside one.
RENAMED = {
    "rid": "request_id",
    "no_stop_trim": "include_stop_str_in_output",
    "return_prompt_token_ids": "return_token_ids",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "thinking_budget": "thinking_token_budget",
    "reasoning_split": "separate_reasoning",
    "preserve_thinking": "chat_template_kwargs.preserve_thinking",
    "use_audio_in_video": "mm_processor_kwargs.use_audio_in_video",
    "regex": "structured_outputs.regex",
    "ebnf": "structured_outputs.grammar",
    "json_schema": "structured_outputs.json",
    "structural_tag": "structured_outputs.structural_tag",
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
}
# Keys of transformers' processors, in `mm_processor_kwargs`.
_IDLE_PROCESSOR_KEYS = ("device", "use_fast")
_SIZING_KEYS = ("images_kwargs", "videos_kwargs", "total_pixels")
_FRAME_KEYS = {"fps", "num_frames", "max_frames", "do_sample_frames"}


class _Thinking(Struct):
    """Anthropic's, Moonshot's and Xiaomi's."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Index | None = None
    display: str | None = None
    keep: Literal["all"] | None = None  # earlier turns' reasoning


class _Reasoning(Struct):
    """OpenAI's, with OpenRouter's and SGLang's additions."""

    effort: str | None = None
    reasoning_effort: str | None = None
    enabled: bool | None = None
    enable: bool | None = None
    max_tokens: Index | None = None
    exclude: bool | None = None


class _Size(Struct, forbid_unknown_fields=True):
    """Qwen's. These are areas, despite their names."""

    shortest_edge: Count | None = None
    longest_edge: Count | None = None


class _ImageIo(Struct, forbid_unknown_fields=True):
    rgba_background_color: tuple[Level, Level, Level] | None = None


class _VideoIo(Struct, forbid_unknown_fields=True):
    num_frames: FrameCount | None = None
    fps: Annotated[float, Meta(ge=-1, le=1000)] | None = None  # -1 leaves it open
    do_sample_frames: bool | None = None
    frames_indices: list[Index] = []  # of frames that the client took from a video of `fps`
    # These choose a decoder, or describe that video.
    backend: str | None = None
    video_backend: str | None = None
    frame_recovery: bool | None = None
    total_num_frames: int | None = None
    duration: float | None = None


class _MediaIo(Struct, forbid_unknown_fields=True):
    image: _ImageIo = msgspec.field(default_factory=_ImageIo)
    video: _VideoIo = msgspec.field(default_factory=_VideoIo)
    audio: Annotated[dict[str, Any], Meta(max_length=0)] = {}


def _from_thinking(value: Any) -> Json:
    if isinstance(value, bool):
        return {"enable_thinking": value}
    thinking = convert(value, _Thinking, "thinking")
    return {
        "enable_thinking": {"enabled": True, "disabled": False}.get(thinking.type),
        "thinking_token_budget": thinking.budget_tokens,
        "include_reasoning": False if thinking.display == "omitted" else None,
        "chat_template_kwargs.preserve_thinking": True if thinking.keep else None,
    }


def _from_reasoning(value: Any) -> Json:
    reasoning = convert(value, _Reasoning, "reasoning")
    return {
        "reasoning_effort": reasoning.effort or reasoning.reasoning_effort,
        "enable_thinking": reasoning.enable if reasoning.enabled is None else reasoning.enabled,
        "thinking_token_budget": reasoning.max_tokens,
        "include_reasoning": False if reasoning.exclude else None,
    }


def _from_media_io(value: Any) -> Json:
    io = convert(value, _MediaIo, "media_io_kwargs")
    video = io.video
    fps = video.fps if video.fps and video.fps > 0 else None
    if fps and len(indices := video.frames_indices) > 1:
        fps *= (len(indices) - 1) / max(1, max(indices) - min(indices))
    return {
        "mm_processor_kwargs.alpha": io.image.rgba_background_color,
        "mm_processor_kwargs.num_frames": video.num_frames,
        "mm_processor_kwargs.fps": fps,
        "mm_processor_kwargs.do_sample_frames": video.do_sample_frames,
    }


def _from_video_config(value: Any) -> Json:
    return {f"mm_processor_kwargs.{key}": item for key, item in convert(value, dict, "video_config").items()}


def _processor_kwargs(given: Json) -> Json:
    """transformers nests each modality's keys, and Qwen's helper lists a rate for each video."""
    kwargs = {key: item for key, item in without_nulls(given).items() if key not in _IDLE_PROCESSOR_KEYS}
    shared_size = kwargs.pop("size", None)
    for modality, plain_keys in (("image", set()), ("video", _FRAME_KEYS)):
        own = {}
        nested = kwargs.get(name := f"{modality}s_kwargs")
        if isinstance(nested, dict) and nested.keys() <= {"size", *plain_keys}:
            own = dict(kwargs.pop(name))
        if size := own.pop("size", None) or shared_size:
            kwargs[f"{modality}_areas"] = _areas_in(size)
        kwargs |= own
    for key in filter(kwargs.get, _SIZING_KEYS):
        raise RequestError(
            f"mm_processor_kwargs.{key} is not supported in this form. "
            "min_pixels and max_pixels bound each image or frame, and Qwen also takes size.",
            f"mm_processor_kwargs.{key}",
        )
    if isinstance(rates := kwargs.get("fps"), list):
        if any(rate != rates[0] for rate in rates):
            raise RequestError("These videos' rates differ. Give each part its own fps.", "mm_processor_kwargs.fps")
        kwargs["fps"] = rates[0] if rates else None
    return kwargs


def _areas_in(value: Any) -> Areas:
    size = convert(value, _Size, "mm_processor_kwargs.size")
    if size.shortest_edge and size.longest_edge and size.shortest_edge > size.longest_edge:
        raise RequestError("size's shortest_edge is above its longest_edge.", "mm_processor_kwargs.size")
    return size.shortest_edge, size.longest_edge


# Fields that stand for several of ours.
EXPANDED: dict[str, Callable[[Any], Json]] = {
    "thinking": _from_thinking,
    "reasoning": _from_reasoning,
    "media_io_kwargs": _from_media_io,
    "video_config": _from_video_config,
}


def translate(fields: Json) -> Json:
    """Where a setting comes under two names, our own name holds."""
    ours: Json = {}
    implied: Json = {}
    for name, value in fields.items():
        if value is None or name in BOOKKEEPING or value in NEUTRAL.get(name, ()):
            continue
        if name == "session_params" and isinstance(value, dict) and value.keys() <= {"session_id"}:
            continue  # vllm-router's routing hint. SGLang's other keys continue a stored session
        if name in NEUTRAL:
            raise unsupported(name)
        if name == "structured_outputs" and isinstance(value, dict):  # vLLM's unset keys come as null or false
            ours[name] = {key: item for key, item in value.items() if item is not None and item is not False}
        elif name == "mm_processor_kwargs" and isinstance(value, dict):
            ours[name] = _processor_kwargs(value)
        elif name in EXPANDED:
            implied |= {path: item for path, item in EXPANDED[name](value).items() if item is not None}
        elif name in RENAMED:
            _imply(implied, name, value)
        else:
            ours[name] = value
    for path, value in implied.items():
        _set(ours, path, value)
    if (key := ours.pop("extra_key", None)) is not None:  # SGLang keeps caches apart by both
        ours["cache_salt"] = f"{ours.get('cache_salt', '')}\n{key}"
    return ours


def unsupported(name: str) -> RequestError:
    return RequestError(f"The parameter {name[:100]!r} is not supported.", name[:100])


def _imply(implied: Json, name: str, value: Any) -> None:
    if implied.setdefault(RENAMED[name], value) != value:
        raise RequestError(f"{name} contradicts another field that sets {RENAMED[name]}.", name)


def _set(fields: Json, path: str, value: Any) -> None:
    outer, _, inner = path.partition(".")
    if not inner:
        fields.setdefault(outer, value)
    elif isinstance(group := fields.setdefault(outer, {}), dict) and group.get(inner) is None:
        group[inner] = value
