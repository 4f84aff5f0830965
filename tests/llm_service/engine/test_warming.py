import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import qwen, sizes
from llm_service.engine.options import EngineOptions
from llm_service.engine.warming import warm_and_measure
from llm_service.parallel.ranks import Ranks
from protocol.generation import Sampling, Submit
from tests.llm_service import drafts, engines
from tests.llm_service.dflash import QWEN_STYLE, DFlash
from tests.llm_service.models.made import prompt_of
from tests.llm_service.models.made_qwen import matrices_of, random_model, save

EVERY_OPTION = {"speculative": "mtp", "num_speculative_tokens": 3, "fp8_activations": True, "kv_cache_dtype": "fp8"}


def four_qwen_layers(folder):
    config = qwen.CONFIGS["qwen3.5-9b"]
    text = config["text_config"] | {"num_hidden_layers": 4, "layer_types": config["text_config"]["layer_types"][:4]}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text}))
    return folder


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (lambda folder: sizes.one_rank("mimo", folder, num_layers=2), EVERY_OPTION),
        (lambda folder: sizes.one_rank("kimi", folder, num_layers=2), {"enforce_eager": True}),
        (four_qwen_layers, {}),
    ],
    ids=["mimo", "kimi", "qwen3.5"],
)
def test_no_request_waits_for_a_kernel_to_compile(write, options, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "EPD_KERNELS": "triton"}
    command = [sys.executable, "-m", "tests.llm_service.engine.dry_run", write(tmp_path), json.dumps(options)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    variants = json.loads(run.stdout)
    assert variants["num_warmed"] > 20
    assert variants["late"] == []


def with_mtp(folder):
    return drafts.mimo_with_mtp(folder), {"speculative": "mtp", "num_speculative_tokens": 3}


def recurrent_with_dflash(folder):
    model = random_model("Qwen3_5")
    save(model, folder, dict(matrices_of(model)))
    return folder, DFlash(model.get_input_embeddings().embedding_dim, QWEN_STYLE).save(folder / "draft")


@pytest.mark.parametrize("write", [with_mtp, recurrent_with_dflash])
@pytest.mark.parametrize("max_model_len", [33, 600])
def test_warm_up_runs_within_any_context_and_changes_no_answer(write, max_model_len, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 2 << 30))
    folder, options = write(tmp_path)
    options |= {"max_model_len": max_model_len, "max_num_batched_tokens": 64}
    submit = Submit("a", prompt_of(20), [], Sampling(8))
    (cold,) = engines.run(engines.start(folder, device, **options), [submit])

    engine = engines.start(folder, device, **options)
    with torch.inference_mode():
        warm_and_measure(engine.executor.runner, Ranks(device), EngineOptions())
    (warm,) = engines.run(engine, [submit])
    assert warm.token_ids == cold.token_ids
