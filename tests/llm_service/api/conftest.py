import openai
import pytest

from llm_service.api.options import ApiOptions
from tests import servers
from tests.llm_service.api.scripted import ScriptedService, serving
from tests.paths import MIMO_CHECKPOINT


@pytest.fixture(scope="package")
def server():
    with servers.llm(MIMO_CHECKPOINT, "--dtype=float32", "--max-model-len=1024", "--max-queued-requests=12") as running:
        yield running


@pytest.fixture(scope="package")
def service():
    return ScriptedService()


@pytest.fixture(scope="package")
def http(service):
    limits = {"max_body_bytes": 200_000, "max_media_parts": 2, "max_json_values": 60_000}
    with serving(service, ApiOptions(served_model_name="m", api_key="secret", **limits)) as client:
        yield client


@pytest.fixture(scope="package")
def client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="secret", max_retries=0)
