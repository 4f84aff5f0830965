import json
import os
import subprocess
import sys

import pytest

from tests.modeling.kernels.compiling import SHARED_BYTES

TENSOR_COLUMNS = 512  # of a B200's tensor memory


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_for_the_card_and_fit_it(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0", "DISABLE_PTXAS_OPT": "1"}
    command = [sys.executable, "-m", "tests.modeling.kernels.compiling", str(capability)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert {"attend", "project_sorted", "_matmul", "_gate_up"} <= {kernel["kernel"] for kernel in kernels}
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels if kernel["tensor_columns"] > TENSOR_COLUMNS] == []
