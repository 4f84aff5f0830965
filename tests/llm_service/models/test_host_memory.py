"""Loading takes the model's own memory and about one shard more."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from llm_service.models.load import load_decoder
from llm_service.parallel.ranks import Ranks
from modeling.loading.outline import Outline
from modeling.options import ModelOptions
from tests import servers

NUM_SHARDS = 6
CONFIG = {"architectures": ["MiniMaxM2ForCausalLM"], "num_hidden_layers": NUM_SHARDS, "rms_norm_eps": 1e-6}
CONFIG |= {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": 24, "num_experts_per_tok": 2}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "rope_theta": 1e4}
CONFIG |= {"vocab_size": 256, "max_position_embeddings": 64}
# In a process of its own, whose peak is this load's. Mapped pages of a shard count towards it.
LOAD = """
import re, sys, torch
from llm_service.models.load import load_decoder
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions

def memory(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def load(**options):
    return load_decoder(Checkpoint(ModelOptions(sys.argv[1], **options)), Ranks(torch.device("cpu")), torch.bfloat16)

load(load_format="dummy", hf_overrides='{"hidden_size": 16, "intermediate_size": 16}')  # pages the code in
before = memory("VmRSS")
model = load()
print(memory("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak from /proc")
def test_loading_holds_about_one_shard(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    outline = Outline(ModelOptions(str(tmp_path)))
    load_decoder(outline, Ranks(torch.device("meta")), torch.bfloat16)
    shapes = outline.take_listing(CONFIG["num_local_experts"]).shapes
    files = {name: f"{name.split('.')[2] if 'layers' in name else 0}.safetensors" for name in shapes}
    for file in set(files.values()):
        tensors = {name: torch.ones(shapes[name], dtype=torch.bfloat16) for name in shapes if files[name] == file}
        save_file(tensors, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shard_bytes = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors")) / NUM_SHARDS

    # malloc keeps freed blocks of up to 32 MiB, which is nothing beside a real shard but most of one of these.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    growth = int(subprocess.check_output([sys.executable, "-c", LOAD, tmp_path], cwd=servers.ROOT, env=environment))
    print(f"Beyond the model: {growth / shard_bytes - NUM_SHARDS:.2f} shards of {shard_bytes / 2**20:.0f} MiB")
    assert NUM_SHARDS * 0.9 < growth / shard_bytes < NUM_SHARDS + 1.5
    for file in tmp_path.glob("*.safetensors"):
        file.unlink()
