"""Starts a GPU's engine with no GPU, serves a mixed load, and prints each kernel that the load had to compile.

EPD_KERNELS=triton TRITON_INTERPRET=0 python -m tests.llm_service.engine.dry_run FOLDER [OPTIONS AS JSON]

Tensors are on the meta device. Triton works out which variant each launch needs, and nothing is compiled or run.
"""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import triton

from benchmarks.driver import Driver
from llm_service.engine.running import graphs
from llm_service.engine.running.transfer import Download
from llm_service.parallel.ranks import Ranks
from protocol.generation import Sampling, Submit
from tests.modeling.kernels.compiling import stand_in_for

SAMPLINGS = ({}, {"temperature": 1.0, "top_p": 0.9}, {"repetition_penalty": 1.1}, {"logit_bias": {5: 1.0}})


class IdleRecorder:
    session = staticmethod(nullcontext)

    def begin(self):
        pass

    def end(self):
        return lambda: None

    def borrow(self, x):
        return x


def download_zeros(download, tensors):
    download._tensors = [torch.zeros_like(tensor, device="cpu") for tensor in tensors]
    download._done = None


def stand_in_for_cuda():
    empty = torch.empty
    torch.empty = lambda *shape, pin_memory=False, **options: empty(*shape, **options)
    torch.cuda.synchronize = lambda: None
    torch.cuda.mem_get_info = lambda: (40 << 30, 80 << 30)
    graphs.Recorder = IdleRecorder
    torch.Tensor.cpu = lambda tensor: torch.zeros_like(tensor, device="cpu")
    Download.__init__ = download_zeros
    Ranks.can_capture = True


def record_variants():
    """The dictionary that it returns gains an entry for each variant that Triton would compile."""
    variants = {}

    def record(function, key, signature, device, constexprs, options, attributes, warmup):
        names = function.arg_names
        constants = {names[place[0]]: value for place, value in constexprs.items() if value is not None}
        unaligned = [names[place[0]] for place, marks in attributes.items() if not marks and place not in constexprs]
        variants[function.__name__, key] = f"{function.__name__} {constants}, unaligned {unaligned}"

    stand_in_for(90, on_compiled=lambda kernel: None)
    triton.JITFunction._do_compile = record
    return variants


def serve_load(driver):
    """Bursts of few and of many requests, of any length, some of which continue an earlier prompt."""
    rng = random.Random(0)
    prompts = [[]]
    for burst in (1,) * 24 + (2, 3, 5, 8, 16, 40, 100):
        for _ in range(burst):
            length = round(2 ** rng.uniform(0, 14.5 if burst < 16 else 10))
            history = rng.choice(prompts) if rng.random() < 0.3 else []
            prompts.append(history + driver.prompts(1, length)[0])
            sampling = Sampling(rng.randint(1, 3 + burst // 8), **rng.choice(SAMPLINGS))
            driver.engine.receive(Submit(f"request {len(prompts)}", prompts[-1], [], sampling))
            if rng.random() < 4 / burst:
                driver.step()
        while driver.step() is not None:
            pass


def main(folder, options):
    stand_in_for_cuda()
    variants = record_variants()
    driver = Driver(folder, torch.device("meta"), **options)
    warmed = set(variants)
    serve_load(driver)
    late = [description for variant, description in variants.items() if variant not in warmed]
    print(json.dumps({"num_warmed": len(warmed), "late": late}, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]) if sys.argv[2:] else {})
