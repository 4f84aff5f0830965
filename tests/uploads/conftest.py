"""One server for each family, started when a test first asks for it and shared by this folder."""

import json
from contextlib import ExitStack
from functools import cache

import pytest

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from tests import servers
from tests.paths import KIMI, MIMO_CHECKPOINT, SMOLVLM
from tests.uploads.asking import KEY

WHISPER = "openai/whisper-tiny"
# No embedding is kept, so a new `cache_salt` makes a request start from nothing.
ENCODING = ["--dtype=float32", "--embedding-cache-mb=0"]
# Steps and pages end inside most items.
SERVING = ["--max-num-batched-tokens=97", "--block-size=4", "--max-model-len=4096", f"--api-key={KEY}"]
SMALL_SMOLVLM = {
    "vision_config": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1},
    "text_config": {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 3},
}
SMALL_WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 8}


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """Whose files the servers may read."""
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="package")
def server_of(folder, tmp_path_factory):
    """MiMo has a remote encoder, as `server.encoder`; Kimi a real Whisper; SmolVLM2 small random weights."""
    flags = [*ENCODING, *SERVING, f"--allowed-local-media-path={folder}", "--max-request-media-bytes=12000000"]
    flags.append("--allowed-media-network=127.0.0.2")  # and so not 127.0.0.1

    @cache
    def start(family):
        if family == "mimo":
            encoder = stack.enter_context(servers.encoder(MIMO_CHECKPOINT, *ENCODING, wait=False))
            server = stack.enter_context(servers.llm(MIMO_CHECKPOINT, *flags, "--no-local-encode", encoders=[encoder]))
            server.encoder = encoder
            return server
        if family == "kimi":
            return stack.enter_context(servers.llm(KIMI, *flags, f"--speech-to-text={WHISPER}"))
        whisper, speech = Checkpoint(ModelOptions(model=WHISPER)), tmp_path_factory.mktemp("whisper")
        (speech / "config.json").write_text(json.dumps(whisper.config | SMALL_WHISPER))
        for name in ("preprocessor_config.json", "tokenizer.json"):
            (speech / name).symlink_to(whisper.file(name))
        random = ["--load-format=dummy", f"--hf-overrides={json.dumps(SMALL_SMOLVLM)}", f"--speech-to-text={speech}"]
        return stack.enter_context(servers.llm(SMOLVLM, *flags, *random))

    with ExitStack() as stack:
        yield start


@pytest.fixture(params=["mimo", "kimi", "smolvlm"])
def family(request):
    return request.param


@pytest.fixture
def server(server_of, family):
    return server_of(family)
