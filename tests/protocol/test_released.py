import subprocess
import sys
from pkgutil import resolve_name

import pytest

from protocol.released import MOVED


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_gives_the_very_object_at_the_new_one(old):
    if "triton" in old:
        pytest.importorskip("triton")
    assert resolve_name(old if ":" in old else f"{old}:") is resolve_name(MOVED[old])


def test_old_paths_work_as_a_program_s_first_import():
    program = (
        "from llm_service.encoders.options import PoolOptions\n"
        "from processors import fetch\n"
        "from encoder_service.server import serve\n"
        "print(PoolOptions.__module__, fetch.__name__, serve.__module__)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert printed == ["llm_service.front.encoders.options", "processors.media.fetch", "encoder_service.server.worker"]


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError, match="nothing"):
        from encoder_service.server import nothing  # noqa: F401
