"""The flags of vLLM and SGLang that act, but are more than another spelling of one of epd's."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from epd.peers import table
from protocol.errors import SetupError


@dataclass
class Draft:
    """A command on its way to epd's spelling. Each rule takes their flags out, and puts ours in."""

    flags: dict[str, list[str]]  # a switch has no values
    variables: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def take(self, name: str) -> str | None:
        values = self.flags.pop(name, None)
        return values[-1] if values else None

    def take_switch(self, name: str) -> bool:
        is_off = self.flags.pop(f"no-{name}", None) is not None
        return self.flags.pop(name, None) is not None and not is_off

    def take_count(self, name: str) -> int:
        text = self.take(name) or "1"
        if not text.isdecimal() or not int(text):
            raise SetupError(f"--{name} must be a whole number above 0, not {text}.")
        return int(text)

    def take_json(self, name: str) -> dict[str, Any]:
        return json_object(name, self.take(name) or "{}")

    def put(self, name: str, *values: object) -> None:
        self.flags[name] = [str(value) for value in values]


def json_object(name: str, text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise SetupError(f"--{name} must be a JSON object, not {text[:200]}. A shell needs single quotes around it.")


def _ranks(draft: Draft) -> None:
    """SGLang's --tp counts every rank of DP attention. Without that switch, and in vLLM, there are DP times TP."""
    dp = draft.take_count("dp")
    is_inside_tp = draft.take_switch("enable-dp-attention")
    attention_dp = draft.take_count("attn-dp-size")
    if dp > 1 and not is_inside_tp:
        draft.put("tp", dp * draft.take_count("tp"))
    if max(dp, attention_dp) > 1:
        draft.put("dp-attention")
        draft.notes.append("Data parallelism is --dp-attention: each --tp rank attends for its own requests.")
    exchanges_tokens = "moe-a2a-backend" in draft.flags
    if (draft.take_switch("enable-expert-parallel") or exchanges_tokens) and "tp" in draft.flags:
        draft.put("ep", *draft.flags["tp"])


def _exchange(draft: Draft) -> None:
    """Their back ends and overlap act where ranks have tokens of their own. epd's own spellings pass unchanged."""
    has_own_tokens = "dp-attention" in draft.flags
    for name in ("moe-a2a-backend", "all2all-backend"):
        backend = draft.take(name)
        if backend in ("allgather_reducescatter", "all_to_all"):
            draft.put("all2all-backend", backend)
        elif backend and backend != "naive" and has_own_tokens and draft.flags.get("ep", ["1"]) != ["1"]:
            draft.put("all2all-backend", "all_to_all")
            draft.notes.append(f"--{name} {backend} is --all2all-backend all_to_all, which runs on torch.distributed.")
        elif backend:
            draft.notes.append(f"No effect: --{name} {backend}. In this layout every rank gets every token.")
    if draft.take_switch("enable-two-batch-overlap"):
        if has_own_tokens:
            draft.put("enable-dbo")
        else:
            draft.notes.append("No effect: --enable-two-batch-overlap. Only DP attention has an exchange to overlap.")


def _balancing(draft: Draft) -> None:
    """SGLang and older vLLM have a flag for each key of --eplb-config."""
    keys = {
        "num-redundant-experts": "num_redundant_experts",
        "eplb-step-interval": "step_interval",
        "eplb-window-size": "window_size",
    }
    config: dict[str, Any] = {}
    for name, key in keys.items():
        if text := draft.take(name):
            config[key] = int(text) if text.isdecimal() else text
    if draft.take_switch("eplb-log-balancedness"):
        config["log_balancedness"] = True
    if config and "enable-eplb" not in draft.flags:
        draft.notes.append(f"No effect without --enable-eplb: {', '.join(config)}.")
        config = {}
    config |= draft.take_json("eplb-config")
    if idle := [key for key in config if key in ("use_async", "policy", "communicator", "log_balancedness_interval")]:
        draft.notes.append(f"In --eplb-config, these have no effect: {', '.join(idle)}.")
    if acting := {key: value for key, value in config.items() if key not in idle}:
        draft.put("eplb-config", json.dumps(acting))


def _hosts(draft: Draft) -> None:
    if address := draft.take("dist-init-addr"):
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        if not host:
            raise SetupError(f"--dist-init-addr must be HOST:PORT, not {address}.")
        draft.put("master-addr", host.strip("[]"))
        draft.put("master-port", port)
    if (first := draft.take("base-gpu-id")) not in (None, "0"):
        draft.put("device", f"cuda:{first}")


def _speculation(draft: Draft) -> None:
    config = draft.take_json("speculative-config")
    ours = {"method": "speculative", "model": "draft-model", "num_speculative_tokens": "num-speculative-tokens"}
    for key, name in ours.items():
        if (value := config.pop(key, None)) is not None:
            draft.put(name, table.our_value(name, str(value)))
    if config:
        draft.notes.append(f"In --speculative-config, these have no effect: {', '.join(config)}.")
    if draft.take_switch("enable-mtp"):
        draft.put("speculative", "mtp")
    (method,) = draft.flags.get("speculative", [""])
    (model,) = draft.flags.get("draft-model", [""])
    if not method and (named := re.search("eagle3|dflash", model.lower())):  # vLLM goes by the name too
        method = named[0]
        draft.put("speculative", method)
    elif method and (verdict := table.judge_value("speculative", method)):
        raise SetupError(f"There is no speculative method {method}. {verdict.reason}")
    if method == "dflash" and "speculative-num-draft-tokens" in draft.flags:  # SGLang counts the whole block
        draft.put("num-speculative-tokens", draft.take_count("speculative-num-draft-tokens") - 1)
    elif draft.take("speculative-num-draft-tokens"):
        draft.notes.append("No effect: --speculative-num-draft-tokens. epd checks one chain of draft tokens.")


def _priority(draft: Draft) -> None:
    is_low_first = draft.take_switch("schedule-low-priority-values-first")
    if draft.take_switch("enable-priority-scheduling") and not is_low_first:
        raise SetupError(
            "--enable-priority-scheduling would run the highest `priority` first, and epd runs the lowest first. "
            "Negate your priorities, and add --schedule-low-priority-values-first."
        )


def _checkpoint(draft: Draft) -> None:
    for name, variable in (("hf-token", "HF_TOKEN"), ("download-dir", "HF_HUB_CACHE")):
        if value := draft.take(name):
            draft.variables[variable] = value
    for theirs, ours in (("tokenizer", "model"), ("tokenizer-revision", "revision")):
        if (value := draft.take(theirs)) and [value] != draft.flags.get(ours, ["main"]):
            raise SetupError(
                f"--{theirs} {value} differs from the model's, and epd reads all files from one checkpoint. "
                "Put them in one folder, and serve that."
            )
    rotary: dict[str, Any] = {}
    if scaling := draft.take_json("rope-scaling"):
        rotary["rope_scaling"] = scaling
    if theta := draft.take("rope-theta"):
        rotary["rope_theta"] = theta
    if rotary:
        draft.put("hf-overrides", json.dumps(draft.take_json("hf-overrides") | rotary))


def _http(draft: Draft) -> None:
    names = draft.flags.get("served-model-name", [])
    if len(names) > 1:
        draft.put("served-model-name", names[0])
        draft.put("served-model-alias", *draft.flags.get("served-model-alias", []), *names[1:])
    if len(draft.flags.get("api-key", [])) > 1:
        raise SetupError("epd takes one --api-key. For several, put a gateway in front of it.")
    for name in ("allowed-origins", "allowed-methods", "allowed-headers"):
        if (values := draft.flags.get(name)) and values[0].startswith("["):
            draft.put(name, *_json_list(name, values[0]))
    config = draft.take_json("structured-outputs-config")
    if unknown := [key for key, value in config.items() if value and key not in ("backend", "reasoning_parser")]:
        raise SetupError(f"--structured-outputs-config has no {unknown[0]} here. A request's own format decides.")
    if config:
        draft.notes.append("--structured-outputs-config has no effect. Formats are enforced with llguidance.")


def _json_list(name: str, text: str) -> list[Any]:
    try:
        return list(json.loads(text))
    except ValueError:
        raise SetupError(f"--{name} must be a JSON list, not {text}. A shell needs single quotes around it.") from None


def _media(draft: Draft) -> None:
    limits = draft.flags.get("limit-mm-per-prompt")
    if limits and (pairs := re.findall(r"(\w+)=(\d+)", limits[0])):  # the older form: image=4,video=1
        draft.put("limit-mm-per-prompt", json.dumps({kind: int(count) for kind, count in pairs}))
    if draft.take_switch("language-model-only"):
        draft.put("limit-mm-per-prompt", json.dumps({"image": 0, "video": 0, "audio": 0}))
        draft.put("speech-to-text", "none")
    if "media-url-max-file-size-mb" in draft.flags:
        draft.put("max-media-bytes", draft.take_count("media-url-max-file-size-mb") << 20)


RULES = (_ranks, _exchange, _balancing, _hosts, _speculation, _priority, _checkpoint, _http, _media)
