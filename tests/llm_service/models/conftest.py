from functools import cache

import pytest

from tests.llm_service.models.made import make


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Makes each checkpoint of `made.py` once."""
    return cache(lambda name: make(name, tmp_path_factory.mktemp(name)))
