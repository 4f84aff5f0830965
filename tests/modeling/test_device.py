import os
import subprocess
import sys

from tests.servers import ROOT

MANY_SHAPES = """
import psutil, torch
from encoder_service.towers.dense import dense
from modeling.device import choose_dtype
from modeling.linear import Linear
from modeling.matrix import Matrix

choose_dtype("float32", torch.device("cpu"))
layer = Linear(Matrix("plain", torch.ones(192, 64)))

def resident_after(counts):
    for count in counts:
        dense(torch.ones(count, 64), layer)
    return psutil.Process().memory_info().rss

before = resident_after(range(1063, 863, -1))
print(resident_after(range(863, 63, -1)) - before)
"""


def test_memory_does_not_grow_with_the_batch_sizes_seen():
    environment = {name: text for name, text in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    output = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], cwd=ROOT, env=environment)
    assert int(output) < 20e6
