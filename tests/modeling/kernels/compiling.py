"""Compiles the kernels for a card that is not here, at published sizes, and prints what each asks of it as JSON lines.

python -m tests.modeling.kernels.compiling CAPABILITY

A stand-in for Triton's driver names the card, tensors are on the meta device, and launches only compile.
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from modeling.kernels import activation, delta, experts, lightning, matmul, norm, paged, sampling, tower_attention
from tests.modeling.kernels.matrices import random_matrix

# The most shared memory that one program can have, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
FP8 = torch.float8_e4m3fn
SPECIAL_INSTRUCTIONS = "e4m3|bf16x2|wgmma.wait|griddepcontrol|bulk"  # of our own assembly, and of FP8


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


integers = partial(empty, dtype=torch.int32)
floats = partial(empty, dtype=torch.float32)
matrix = partial(random_matrix, dtype=torch.bfloat16, device="meta")


def step(num_short, num_new, max_short=1):
    """Short sequences, then one long one unless `num_new` is 0. Returns its tokens, page table and sequences."""
    count = num_short + bool(num_new)
    extents = (paged.Extent(num_short * max_short, num_new, length=32768),) if num_new else ()
    sequences = paged.Sequences(
        integers(count + 1), integers(count), num_short, max(num_new, max_short), max_short, extents
    )
    return num_short * max_short + num_new, integers(count, 2048), sequences


def attend(heads, kv_heads, key_width, value_width, cache_dtype, *shape, window=None):
    num_tokens, table, sequences = step(*shape)
    caches = (empty(99, 16, kv_heads, width, dtype=cache_dtype) for width in (key_width, value_width))
    paged.paged_attention.triton(empty(num_tokens, heads, key_width), *caches, table, sequences, 0.1, window)


def attend_padded():
    caches = empty(99, 16, 1, 192), empty(99, 16, 1, 128)
    sequences = paged.PaddedSequences(integers(258), integers(257), integers(257))
    paged.padded_window_attention.triton(empty(512, 8, 192), *caches, integers(257, 2048), sequences, 0.1, 128)


def attend_latent(heads, cache_dtype, *shape):
    num_tokens, table, sequences = step(*shape)
    queries = empty(num_tokens, heads, 512), empty(num_tokens, heads, 64)
    paged.latent_attention.triton(*queries, empty(99, 16, 1, 576, dtype=cache_dtype), table, sequences, 0.1)


def attend_expanded():
    _, _, sequences = step(0, 8192)
    keys = empty(1, 32768, 8, 128)
    paged.expanded_attention.triton(empty(8192, 8, 192), keys, empty(1, 32768, 1, 64), keys, sequences, 0.1, 1.0)


def store_fp8():
    caches = empty(99, 16, 1, 192, dtype=FP8), empty(99, 16, 1, 128, dtype=FP8)
    heads = empty(4, 8, 192), empty(4, 1, 192), empty(4, 1, 128)
    paged.rotate_and_store.triton(*heads, floats(4, 64), *caches, integers(4))


def run_experts(format, width, tokens_each, **options):
    pair = matrix(format, 64, 2 * width, 4096), matrix(format, 64, 4096, width)
    if format == "fp8":
        pair = [replace(one, in_blocks=True) for one in pair]
    num_tokens = max(1, tokens_each * 8)
    experts.run_experts.triton(
        empty(num_tokens, 4096), *pair, integers(num_tokens, 8), floats(num_tokens, 8), **options
    )


def route(num_tokens):
    experts.route.triton(empty(num_tokens, 4096), floats(256, 4096), None, 8, softmax=False, normalise=True, factor=1)


def multiply(format, num_tokens, group=None, outputs=8192):
    matmul.packed_matmul.triton(empty(num_tokens, 4096), matrix(format, outputs, 4096, group=group))


def attend_tower(size, window):
    q = empty(4096, 16, size)
    tower_attention.tower_attention.triton(q, q, q, tower_attention.Packing((4096,), integers(2)), window, window)


def recur():
    num_tokens, _, sequences = step(4, 500)
    states = floats(9, 32, 128, 128)
    lightning.lightning_attention.triton(empty(num_tokens, 32, 384), floats(32), states, integers(5), sequences)
    inputs = empty(num_tokens, 16, 512), empty(num_tokens, 64), floats(2, 32)
    delta.delta_rule.triton(*inputs, delta.DeltaMemory(states), integers(5), sequences)


def run_small_kernels():
    norm.add_rms_norm.triton(empty(4, 7168), empty(4, 7168), empty(7168), 1e-5)
    activation.silu_gate.triton(empty(4, 4096))
    sampling.draw_tokens.triton(floats(4, 152576), floats(4, 4), floats(4))


def cases(capability):
    """The largest tile of each kind, and each way of reading FP8."""
    yield partial(attend, 8, 1, 192, 128, torch.bfloat16, 4, 512)
    yield partial(attend, 8, 1, 192, 128, FP8, 4, 512)
    yield partial(attend, 64, 4, 192, 128, torch.bfloat16, 4, 0, 4)
    yield partial(attend, 8, 1, 192, 128, torch.bfloat16, 0, 512, window=128)
    yield partial(attend, 16, 4, 256, 256, torch.bfloat16, 4, 512)
    yield partial(attend_latent, 8, FP8, 4, 0)
    yield partial(attend_latent, 64, torch.bfloat16, 4, 100)
    yield attend_padded
    yield attend_expanded
    yield store_fp8
    yield partial(run_experts, "fp8", 256, 0)
    for format in ("fp8", "int4"):
        yield partial(run_experts, format, 256, 16)
        yield partial(run_experts, format, 256, 256)
        yield partial(run_experts, format, 256, 64)
    yield partial(run_experts, "int4", 256, 1)
    yield partial(run_experts, "fp8", 2048, 256)
    yield partial(run_experts, "plain", 2048, 256)
    if capability >= 89:  # `--fp8-activations` is refused below it
        yield partial(run_experts, "fp8", 256, 256, fp8_activations=True)
    yield partial(route, 256)
    yield partial(multiply, "plain", 8, outputs=4096)
    yield partial(multiply, "fp8", 256)
    yield partial(multiply, "int4", 256, group=128)
    yield partial(multiply, "int4", 32, group=4096)
    yield partial(multiply, "nvfp4", 256)
    yield partial(multiply, "nvfp4", 8)
    yield partial(multiply, "fp8", 1024)
    yield partial(attend_tower, 128, None)
    yield recur
    yield run_small_kernels


def stand_in_for(capability, on_compiled):
    properties = {"max_shared_mem": SHARED_BYTES[capability], "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, warp_size=32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        on_compiled(run(function, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only


def assemble_only_new_instructions():
    """ptxas takes most of the time. It is needed to refuse an instruction that the card lacks, so it sees each once."""
    assemble = CUDABackend.make_cubin
    seen = set()

    def make_cubin(backend, ptx, *args):
        instructions = set(re.findall(r"(?:^|[;{])\s*(?:@\S+\s+)?([a-z]\w*\.[\w.:]+)", ptx, re.MULTILINE))
        special = {name for name in instructions if re.search(SPECIAL_INSTRUCTIONS, name)}
        if special <= seen:
            return b""
        seen.update(special)
        return assemble(backend, ptx, *args)

    CUDABackend.make_cubin = make_cubin


def main(capability):
    def report(kernel):
        needs = {"shared_bytes": kernel.metadata.shared, "tensor_columns": kernel.metadata.tmem_size or 0}
        print(json.dumps({"kernel": kernel.name, "case": repr(case), **needs}), flush=True)

    stand_in_for(capability, report)
    assemble_only_new_instructions()
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:  # most of its entries cannot run
        for case in cases(capability):
            case()


if __name__ == "__main__":
    main(int(sys.argv[1]))
