import pytest

from tests import servers
from tests.paths import MIMO_CHECKPOINT


@pytest.fixture(scope="package")
def server():
    with servers.llm(MIMO_CHECKPOINT, "--dtype=float32", "--max-model-len=1024", "--max-queued-requests=12") as running:
        yield running
