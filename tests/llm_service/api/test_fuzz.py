"""Seeded requests made from the OpenAPI document. `EPD_TEST_FUZZ_EXAMPLES` makes the run longer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import servers

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.timeout(1800)
def test_no_request_breaks_the_server(server, tmp_path):
    examples = os.environ.get("EPD_TEST_FUZZ_EXAMPLES")
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{server.url}/openapi.json", f"--checks={CHECKS}"]
    command += ["--seed=1", "--generation-database=none", "--suppress-health-check=all", "--request-timeout=240"]
    command += [f"--max-examples={examples or 25}", f"--phases={'coverage,fuzzing' if examples else 'fuzzing'}"]
    hooks = {"SCHEMATHESIS_HOOKS": "tests.llm_service.api.fuzz_hooks", "PYTHONPATH": str(servers.ROOT)}
    run = subprocess.run(command, cwd=tmp_path, env=os.environ | hooks | {"NO_PROXY": "127.0.0.1"}, check=False)
    assert run.returncode == 0
    assert server.is_ready() and "Traceback" not in server.log
