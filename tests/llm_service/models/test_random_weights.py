"""Random weights must load the experts as evenly as trained ones, or a step would look cheaper than it is."""

import json
import random

import torch

from benchmarks import sizes
from llm_service.engine.build import build_engine
from llm_service.engine.options import EngineOptions
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Sampling, Submit
from tests.llm_service import engines

NARROW = {"hidden_size": 128, "intermediate_size": 8, "num_local_experts": 32, "num_experts_per_tok": 2}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "quantization_config": None}


def test_a_prompt_reaches_every_expert_of_a_deep_model(tmp_path):
    source = ModelOptions(str(sizes.minimax_m2(tmp_path, 30)), load_format="dummy", hf_overrides=json.dumps(NARROW))
    options = EngineOptions(max_num_seqs=1, max_num_batched_tokens=1024, kv_cache_memory_bytes=64 << 20)
    engine = build_engine(Checkpoint(source), options, Ranks(torch.device("cpu"))).engine
    engines.run(engine, [Submit("a", random.Random(0).sample(range(200_000), 1024), [], Sampling(1))])
    assert [len(block.feed_forward.chosen.unique()) for block in engine.executor.runner.model.blocks] == [32] * 30
