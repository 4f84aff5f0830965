import platform
import subprocess
import sys

import pytest

from tests.servers import ROOT

PROGRAM = """
import sys, threading, time, psutil
from llm_service.front import heap

heap.TRIM_SECONDS = 0.05
if sys.argv[1] == "True":
    heap.keep_heap_small()
handled = threading.Barrier(13)
turn = threading.Lock()

def handle():
    with turn:
        b"x" * size
    handled.wait()

size = 20 << 20
before = psutil.Process().memory_info().rss
for _ in range(12):
    threading.Thread(target=handle).start()
handled.wait()
time.sleep(0.2)
print((psutil.Process().memory_info().rss - before) // size)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc keeps a heap for each thread.")
def test_threads_that_have_each_handled_a_large_request_do_not_each_keep_its_memory():
    def num_kept(is_on):
        return int(subprocess.check_output([sys.executable, "-c", PROGRAM, str(is_on)], cwd=ROOT))

    assert num_kept(True) <= 2 < num_kept(False)
