import os

import pytest
import torch
from hypothesis import settings

from tests.goldens import TEXT_GOLDENS
from tests.paths import REFERENCE

pytest_plugins = ["tests.llm_service.recording"]

NO_REFERENCE = "EPD_TEST_REFERENCE is not set: it names the folder of goldens that the repository does not hold"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin for a core held by another worker are many times slower
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share servers stay in one worker. The long files at the top go first, so that none is left to last."""
    items.sort(key=lambda item: item.path.parent.name not in ("tests", "uploads"))
    for item in items:
        shares_servers = item.path.parent.name in ("uploads", "api")
        group = item.path.parent.name if shares_servers else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def device():
    """The GPU where there is one, so that the same tests cover the Triton path."""
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def reference():
    if REFERENCE is None:
        pytest.skip(NO_REFERENCE)
    return REFERENCE


@pytest.fixture
def reports_absent_goldens(subtests):
    """For a test that runs every golden at hand: each of the others is reported as skipped."""
    for name in () if REFERENCE else TEXT_GOLDENS:
        with subtests.test(name):
            pytest.skip(f"{name}: {NO_REFERENCE}")
