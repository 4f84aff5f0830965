"""Turns `--device` and `--dtype` into torch's terms."""

import os

import torch

from protocol.errors import SetupError

# oneDNN compiles a CPU's product for each count of rows. It and torch each keep 1,024 of them: hundreds of megabytes.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise SetupError(f"--device {name} is not understood. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise SetupError(f"--device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Also sets torch up for it, so this comes before the process's first product."""
    for variable, capacity in _ONEDNN_CACHES.items():
        os.environ.setdefault(variable, capacity)
    if name == "auto":
        # Without the instructions, a CPU multiplies bfloat16 matrices several times slower than float32 ones.
        native = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        name = "bfloat16" if native else "float32"
    if name == "float32":
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
    return torch.float32 if name == "float32" else torch.bfloat16


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
