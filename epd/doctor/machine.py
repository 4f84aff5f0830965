"""The checks that need no model: software, cards, compiler, shared memory, folders and ports."""

import ctypes.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import psutil
import torch

from epd import __version__, preflight
from epd.doctor.finding import Finding
from epd.inspection import size_text
from epd.launcher import socket_folder
from epd.options import HostOptions
from epd.settings import Settings
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from modeling.cores import num_cores
from modeling.device import choose_device
from modeling.options import ModelOptions
from protocol.errors import SetupError

_TORCH_RUN_ON_GPUS = "2.11"
_COMPILED_FOR = ((8, 0), (8, 6), (8, 9), (10, 0), (12, 0))  # and never run on
_RUN_ON = (9, 0)
_SHARED_BYTES_A_RANK = 128 << 20  # NCCL's buffers between cards without peer access
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_software() -> Finding:
    return Finding(f"epd {__version__}, Python {platform.python_version()}, torch {torch.__version__}")


def check_cpu() -> Finding:
    return Finding(f"{num_cores()} of {os.cpu_count()} cores and {size_text(host_memory())} of memory may be used.")


def host_memory() -> int:
    """What is free, within a container's limit."""
    limits = [Path(path).read_text().strip() for path in _MEMORY_LIMITS if os.path.exists(path)]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdecimal())])


def num_host_ranks(settings: Settings) -> int:
    return settings[HostOptions].ranks_on_each(settings[EngineOptions].num_ranks)


def check_gpus(settings: Settings) -> Finding:
    if choose_device(settings[ModelOptions].device).type == "cpu":
        return Finding("None is used: the model runs on the CPU.")
    preflight.check_gpus(settings)
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    lines = [
        f"{index}: {card.name}, sm{card.major}{card.minor}, {size_text(card.total_memory)}"
        for index, card in enumerate(cards)
    ]
    warnings = []
    for version in sorted({(card.major, card.minor) for card in cards} - {_RUN_ON}):
        if version < min(_COMPILED_FOR):
            raise SetupError("\n".join([*lines, "The kernels need sm80 (A100) or newer. Give --device cpu."]))
        tested = "have been compiled for, but never run on" if version in _COMPILED_FOR else "were never compiled for"
        warnings.append(f"The kernels {tested} sm{version[0]}{version[1]}.")
    if not torch.__version__.startswith(f"{_TORCH_RUN_ON_GPUS}."):
        warnings.append(f"On GPUs, epd has run only with torch {_TORCH_RUN_ON_GPUS}. Install that if a kernel fails.")
    return Finding("\n".join([*lines, f"The driver runs CUDA {torch.version.cuda}.", *warnings]), bool(warnings))


def check_compiler(settings: Settings) -> Finding:
    """Triton builds a C stub at run time, against Python's headers and the driver's library."""
    if (device := choose_device(settings[ModelOptions].device)).type == "cpu":
        return Finding("A CPU needs none.")
    compiler = shutil.which(os.environ.get("CC") or "gcc") or shutil.which(os.environ.get("CC") or "clang")
    if compiler is None:
        raise SetupError("Triton needs a C compiler. Install gcc and libc6-dev, or name one in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise SetupError("Triton needs Python's headers. Install python3-dev.")
    try_kernel(device)
    return Finding(f"Triton {metadata.version('triton')} built a kernel with {compiler}, and its result is right.")


def try_kernel(device: torch.device) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", "epd.doctor.kernel", str(device)]
    if (trial := subprocess.run(command, env=environment, capture_output=True, text=True)).returncode:
        raise SetupError(
            "\n".join(["A Triton kernel did not run:", *trial.stderr.splitlines()[-3:]])
            + "\nCheck that TRITON_CACHE_DIR or the home folder can be written, and that Triton is torch's own version."
        )


def check_shared_memory(settings: Settings) -> Finding:
    if not os.path.isdir("/dev/shm"):
        return Finding("This system has no /dev/shm.")
    free = shutil.disk_usage("/dev/shm").free
    num_ranks = num_host_ranks(settings)
    needed = num_ranks * _SHARED_BYTES_A_RANK
    if num_ranks > 1 and free < needed and settings[ModelOptions].device != "cpu" and torch.cuda.is_available():
        raise SetupError(
            f"/dev/shm has {size_text(free)} free, and {num_ranks} ranks may need {size_text(needed)}. "
            "Give the container --shm-size 2g, or mount an emptyDir of medium Memory there."
        )
    return Finding(f"/dev/shm has {size_text(free)} free.")


def check_temporary_folder() -> Finding:
    with socket_folder() as folder:
        return Finding(f"{os.path.dirname(folder)} can hold the stages' sockets.")


def check_network(settings: Settings) -> Finding:
    api: ApiOptions = settings[ApiOptions]
    preflight.check_links(settings)
    if settings[HostOptions].nnodes > 1 and not (
        os.path.isdir("/dev/infiniband") and ctypes.util.find_library("ibverbs")
    ):
        advice = "For RDMA it needs /dev/infiniband, libibverbs1 and ibverbs-providers."
        return Finding(f"NCCL will use TCP between hosts, which is slow. {advice}", is_warning=True)
    if api.uds:
        return Finding(f"The API will listen on {api.uds}.")
    try:
        preflight.check_port(api.host, api.port, "--port or --host")
    except SetupError as error:  # perhaps by the very server that is being looked into
        return Finding(str(error), is_warning=True)
    return Finding(f"{api.host}:{api.port} is free.")
