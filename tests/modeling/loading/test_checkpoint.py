"""A model's files from a hub of the test's own."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from llm_service.models.load import load_decoder
from llm_service.parallel.group import Group
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.errors import SetupError
from tests import hubs
from tests.paths import KIMI

MODEL = ModelOptions("owner/model")
CPU = torch.device("cpu")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hubs.serve(tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_failing_hub_is_not_taken_for_an_absent_file(hub, status):
    checkpoint, hub.failure = Checkpoint(MODEL), status
    with pytest.raises(SetupError, match=f"HTTP {status} for generation_config.json"):
        checkpoint.json("generation_config.json", optional=True)
    with pytest.raises(SetupError, match=f"HTTP {status} for config.json"):
        Checkpoint(ModelOptions("owner/other"))


def test_a_model_that_has_started_once_starts_while_the_hub_fails(hub):
    assert not Checkpoint(MODEL).has("generation_config.json")
    hub.failure = 503
    assert not Checkpoint(MODEL).has("generation_config.json")


def test_an_unreachable_hub_is_named_with_the_cause(hub):
    hub.stop()
    with pytest.raises(SetupError, match=f"hub at {hub.url} cannot be reached .*refused.*HF_ENDPOINT"):
        Checkpoint(MODEL)


def test_without_the_hub_a_cached_model_starts_and_a_lacking_shard_is_explained(hub):
    hub.files |= {"one.safetensors": b"1", "two.safetensors": b"2"}
    Checkpoint(MODEL).download(["one.safetensors"])
    hub.stop()
    checkpoint = Checkpoint(MODEL)
    assert checkpoint.file("one.safetensors").read_bytes() == b"1"
    with pytest.raises(SetupError, match=f"two.safetensors of owner/model is not cached. The hub at {hub.url}"):
        checkpoint.file("two.safetensors")


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "GatedRepo", "gated. Accept its terms"),
        (404, "RevisionNotFound", "no --revision v2"),
        (404, "RepoNotFound", "No model found .* HF_TOKEN"),
        (407, None, "127.0.0.1 answered HTTP 407"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_advice(hub, status, code, advice):
    hub.failure, hub.error_code = status, code
    with pytest.raises(SetupError, match=advice):
        Checkpoint(replace(MODEL, revision="v2"))


def test_a_cache_that_cannot_be_written_is_explained(hub):
    checkpoint = Checkpoint(MODEL)
    locks = Path(constants.HF_HUB_CACHE, ".locks")
    locks.rename(locks.with_name("old"))
    locks.touch()
    with pytest.raises(SetupError, match="Set HF_HOME"):
        checkpoint.download(["one.safetensors"])


def test_the_ranks_of_a_host_fetch_each_shard_once_and_several_at_a_time(hub, caplog):
    hub.publish(KIMI)
    caplog.set_level(logging.INFO)

    def load(rank):
        return load_decoder(Checkpoint(MODEL), Ranks(CPU, Group(rank, 2)), torch.float32)

    with ThreadPoolExecutor() as threads:
        list(threads.map(load, range(2)))
    shards = hub.shards_sent()
    assert sorted(shards) == sorted(hubs.shards_of(KIMI, "language_model."))
    assert hub.most_at_once == len(shards) > 1
    assert caplog.text.count(f"Downloaded {len(shards)}/{len(shards)} shards") == 1


def test_a_pipeline_stage_fetches_only_the_shards_of_its_own_layers(hub):
    hub.publish(KIMI)
    decoder = load_decoder(Checkpoint(MODEL), Ranks(CPU, stage=Group(2, 3)), torch.float32)
    assert list(decoder.layers) == [2]
    assert set(hub.shards_sent()) == hubs.shards_of(KIMI, "language_model.model.layers.2.", "language_model.model.norm")
