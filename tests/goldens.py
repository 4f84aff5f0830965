"""The goldens, as requests with their expected answers."""

import base64
import copy
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

from tests.paths import KIMI, MIMO, MIMO_CHECKPOINT

CHECKPOINTS = {"mimo": MIMO_CHECKPOINT, "kimi": KIMI}
LOGPROB_TOLERANCE = 1e-3
# In the optional reference folder, each with its README's median logit error from bfloat16 and from FP8 KV.
TEXT_GOLDENS = {
    "mimo-v2-flash-tiny": {"auto": 0.12, "fp8": 0.39},
    "mimo-v2-flash-fp8-tiny": {"auto": 0.086, "fp8": 0.36},
    "mimo-v2.5-pro-tiny": {"auto": 0.084, "fp8": 0.38},
    "minimax-m2-tiny": {"auto": 0.062, "fp8": 0.2},
    "minimax-text-01-tiny": {"auto": 0.31, "fp8": 0.36},
}
QWEN_GOLDENS = ["qwen2.5-vl-tiny", "qwen3-vl-tiny", "qwen3.5-tiny"]  # there too


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    messages: list  # media is named by file
    prompt_token_ids: list
    token_ids: list
    logprobs: list
    logits: object  # at the last prompt position
    extra: dict

    @property
    def media(self):
        parts = [part for m in self.messages if isinstance(m["content"], list) for part in m["content"]]
        return [part[part["type"]] for part in parts if part["type"] != "text"]

    def request(self, **extra):
        """Arguments for the `openai` client."""
        case = copy.copy(self)
        object.__setattr__(case, "messages", copy.deepcopy(self.messages))
        for media in case.media:
            field = "url" if "url" in media else "data"
            text = base64.b64encode((self.folder / media[field]).read_bytes()).decode()
            media[field] = f"data:application/octet-stream;base64,{text}" if field == "url" else text
        body = {"return_token_ids": True, **self.extra, **extra}
        return {"messages": case.messages, "max_tokens": 8, "temperature": 0, "logprobs": True, "extra_body": body}

    def check(self, response):
        choice = response.choices[0]
        assert response.prompt_token_ids == self.prompt_token_ids, self.name
        assert choice.token_ids[:8] == self.token_ids, self.name
        errors = [abs(got.logprob - want) for got, want in zip(choice.logprobs.content[:8], self.logprobs, strict=True)]
        assert max(errors) <= LOGPROB_TOLERANCE, self.name


@cache
def tensors(family):
    return load_file((MIMO if family == "mimo" else KIMI) / "expected.safetensors")


@cache
def cases(family):
    if family == "mimo":
        return [
            Case(
                case["name"],
                MIMO,
                case["request"]["messages"],
                case["prompt_token_ids"],
                case["greedy_token_ids"],
                case["greedy_logprobs"],
                tensors(family)[case["logits"]],
                {},
            )
            for case in json.loads((MIMO / "cases.json").read_text())["cases"]
        ]
    return media_cases(KIMI)


@cache
def media_cases(folder):
    """Of Kimi's golden, or of one of `QWEN_GOLDENS`."""
    expected = load_file(folder / "expected.safetensors")
    return [
        Case(
            case["name"],
            folder,
            case["messages"],
            case["prompt_token_ids"],
            case["greedy_token_ids"],
            case["logprobs"],
            expected[f"{case['name']}.logits"],
            {"mm_processor_kwargs": {"alpha": "discard"}} if case["name"] == "image_alpha" else {},
        )
        for case in json.loads((folder / "cases.json").read_text())
    ]


def text_cases(folder):
    return json.loads((folder / "cases.json").read_text()), load_file(folder / "expected.safetensors")
