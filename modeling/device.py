"""Turns `--device` and `--dtype` into torch's terms."""

import glob
import os

import torch

from modeling.cores import num_cores
from protocol.errors import SetupError

# oneDNN compiles a CPU's product for each count of rows. It and torch each keep 1,024 of them: hundreds of megabytes.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
_GPU_NODES = "/dev/nvidia[0-9]*"  # a container has only those of the cards that it was given


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if name != "auto" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise SetupError(f"--device {name} is not understood. Use auto, cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        if _has_gpu():
            raise SetupError(f"This machine has a GPU that torch cannot use. {_cuda_fault()} Or give --device cpu.")
        if name == "auto":
            return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise SetupError(f"--device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", int(index or 0))


def _has_gpu() -> bool:
    """Hiding every card with CUDA_VISIBLE_DEVICES asks for the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return torch.cuda.device_count() > 0 or bool(glob.glob(_GPU_NODES))


def _cuda_fault() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA: install a CUDA build."
    cause = "CUDA finds no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().rstrip(".")
    return f"{cause}. This torch needs a driver for CUDA {torch.version.cuda}, which `nvidia-smi` shows as its version."


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Also sets torch up for it, so this comes before the process's first product."""
    for variable, capacity in _ONEDNN_CACHES.items():
        os.environ.setdefault(variable, capacity)
    if "OMP_NUM_THREADS" not in os.environ and num_cores() < torch.get_num_threads():  # it ignores a CPU limit
        torch.set_num_threads(num_cores())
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
