"""The checks that start this host's ranks: timed collectives, and a tiny random model against one rank."""

import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from epd.doctor.finding import Finding
from epd.doctor.machine import num_host_ranks
from epd.offline.service import Call, Service
from epd.options import HostOptions, LaunchOptions, LogOptions
from epd.settings import OFFLINE_OPTIONS, Settings
from llm_service.engine.options import EngineOptions
from llm_service.parallel.layout import ParallelLayout
from modeling.options import ModelOptions
from protocol.errors import SetupError, Unavailable

_COLLECTIVE_SECONDS = 120
_TOLERANCE = 0.01  # of a log-probability, in float32
_PROMPTS = [[(7 * place + length) % 256 for place in range(length)] for length in (5, 40, 90)]
_NCCL_ADVICE = (
    "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures it, peer access is broken: turn off PCIe ACS and the "
    "IOMMU. NVSwitch systems need nvidia-fabricmanager to be running."
)


def check_collectives(settings: Settings) -> Finding:
    size = num_host_ranks(settings)
    if size == 1:
        return Finding("This host has one rank. The links between hosts are not tried.")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="epd-doctor-"))
        log = stack.enter_context(open(Path(folder, "log"), "a+", errors="replace"))
        command = [sys.executable, "-P", "-m", "epd.doctor.collectives", settings[ModelOptions].device, folder]
        if settings[EngineOptions].disable_custom_all_reduce:
            command.append("--disable-custom-all-reduce")
        ranks = []
        for rank in range(size):
            environment = _environment(rank, size)
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + _COLLECTIVE_SECONDS
        while (statuses := {rank.poll() for rank in ranks}) != {0}:
            if statuses - {0, None} or time.monotonic() > deadline:
                log.seek(0)
                lines = ["An all-reduce failed, or hung.", *log.read().splitlines()[-4:], _NCCL_ADVICE]
                raise SetupError("\n".join(lines))
            time.sleep(0.1)
        return Finding(Path(folder, "result").read_text())


def _environment(rank: int, size: int) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    ours = {name: str(value) for name, value in place.items()} | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return loopback | dict(os.environ) | ours


def check_layout(settings: Settings) -> Finding:
    """The ranks generate, so that decode steps and their graphs are tried. One rank then scores the same tokens."""
    layout = _host_layout(settings)
    options: ModelOptions = settings[ModelOptions]
    small = EngineOptions(max_model_len=128, max_num_seqs=4, max_num_batched_tokens=64, kv_cache_memory_bytes=32 << 20)
    with tempfile.TemporaryDirectory(prefix="epd-doctor-") as folder:
        _write_tiny_model(Path(folder), layout)
        model = ModelOptions(folder, dtype="float32", load_format="dummy", speech_to_text="none")
        model = replace(model, device=options.device, share_gpus=options.share_gpus)
        try:
            engine = replace(small, **asdict(layout), enforce_eager=settings[EngineOptions].enforce_eager)
            greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            written = _complete(model, engine, prompt=_PROMPTS, **greedy)
            texts = [prompt + choice["token_ids"] for prompt, choice in zip(_PROMPTS, written, strict=True)]
            scored = _complete(model, replace(small, enforce_eager=True), prompt=texts, echo=True, max_tokens=0)
        except (SetupError, Unavailable) as cause:
            raise SetupError(f"A tiny model did not run: {cause}\nTry --enforce-eager. {_NCCL_ADVICE}") from None
    error = _largest_error(written, scored)
    name = _describe(layout)
    if not error <= _TOLERANCE:
        raise SetupError(
            f"At {name}, a tiny model's log-probabilities differ from one rank's by {error:.2g}. "
            f"Do not serve in this layout: try --enforce-eager, or --tp alone. {_NCCL_ADVICE}"
        )
    return Finding(f"At {name}, a tiny model's log-probabilities are one rank's, within {error:.0e}.")


def _describe(layout: ParallelLayout) -> str:
    features = {
        "DP attention": layout.dp_attention,
        "all-to-all": layout.is_all_to_all,
        "expert balancing": layout.enable_eplb,
        "two-batch overlap": layout.enable_dbo,
    }
    sizes = f"TP {layout.tp}, PP {layout.pp}, EP {layout.ep}"
    return ", ".join([sizes, *(name for name, is_on in features.items() if is_on)])


def _complete(model: ModelOptions, engine: EngineOptions, **body: Any) -> list[dict[str, Any]]:
    """The choices, from a service with none of the user's other settings."""
    chosen = (model, engine, LaunchOptions(encoders=0), LogOptions("warning"))
    settings = {group: group() for group in OFFLINE_OPTIONS} | {type(options): options for options in chosen}
    with closing(Service(settings)) as service:
        result = service.post(Call(0, "/v1/completions", json.dumps(body | {"logprobs": 0}).encode()))
    if result.status != 200:
        raise SetupError(result.body["error"]["message"])
    return result.body["choices"]


def _largest_error(written: list[dict[str, Any]], scored: list[dict[str, Any]]) -> float:
    errors = []
    for answer, whole in zip(written, scored, strict=True):
        got = answer["logprobs"]["token_logprobs"]
        expected = whole["logprobs"]["token_logprobs"][-len(got) :]
        errors.append(np.abs(np.array(got, float) - np.array(expected, float)))  # JSON's null becomes NaN
    return float(np.max(errors))


def _host_layout(settings: Settings) -> ParallelLayout:
    """The layout itself, or where it spans hosts, the like of it on this host's ranks."""
    engine: EngineOptions = settings[EngineOptions]
    layout = ParallelLayout(**{field.name: getattr(engine, field.name) for field in fields(ParallelLayout)})
    if settings[HostOptions].nnodes > 1:
        size = num_host_ranks(settings)
        if (ep := math.gcd(size, layout.ep)) == 1:
            return ParallelLayout(tp=size, dp_attention=layout.dp_attention)
        layout = replace(layout, tp=size, pp=1, ep=ep)
    # So that a few short steps are halved, and move experts.
    layout = replace(layout, dbo_decode_token_threshold=1, dbo_prefill_token_threshold=1)
    if layout.enable_eplb:
        often = {"step_interval": 2, "window_size": 2, "num_redundant_experts": layout.ep}
        layout = replace(layout, eplb_config=json.dumps(often))
    return layout


def _write_tiny_model(folder: Path, layout: ParallelLayout) -> None:
    """A mixture of experts whose sizes divide by the layout, with one token for each byte."""
    config = {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "num_hidden_layers": max(2, layout.pp),
        "hidden_size": 256,
        "vocab_size": 256,
        "max_position_embeddings": 128,
        "num_attention_heads": 2 * layout.tp,
        "num_key_value_heads": layout.tp,
        "head_dim": 64,
        "rotary_dim": 32,
        "rope_theta": 10000,
        "rms_norm_eps": 1e-6,
        "num_local_experts": 4 * layout.ep,
        "num_experts_per_tok": 2,
        "intermediate_size": 64 * layout.tp,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
