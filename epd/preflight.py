"""Finds mistakes in keys, addresses and GPU counts at once, where the stage that uses them would first load a model."""

import os
import socket

from encoder_service.server.options import ServerOptions
from epd.gpus import visible_gpus
from epd.options import HostOptions
from epd.settings import Settings
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.prefill.options import PrefillOptions
from llm_service.parallel.hosts import num_local_ranks, torchrun_rank
from llm_service.prefill.options import WorkerOptions
from modeling.options import ModelOptions
from protocol.addresses import Address
from protocol.errors import SetupError
from protocol.keys import SharedKey
from protocol.options import LinkOptions


def check_stage(settings: Settings) -> None:
    check_links(settings)
    if EngineOptions in settings:
        check_gpus(settings)


def check_links(settings: Settings) -> None:
    key = SharedKey(settings[LinkOptions])
    encoders = settings.get(PoolOptions, PoolOptions()).encoder
    for text in (*encoders, *settings.get(PrefillOptions, PrefillOptions()).prefill):
        Address.parse(text)
    if (server := settings.get(ServerOptions) or settings.get(WorkerOptions)) is None or torchrun_rank():
        return
    address = key.bindable(server.bind)
    if address.port is not None:
        check_port(address.host, address.port, "--bind")
    elif not address.host.startswith("@") and not os.path.isdir(folder := os.path.dirname(address.host) or "."):
        raise SetupError(f"Cannot listen on {server.bind}: there is no folder {folder}. Choose another --bind.")
    if server.metrics_port is not None:
        check_port(address.host if address.port else "127.0.0.1", server.metrics_port, "--metrics-port")


def check_gpus(settings: Settings) -> None:
    model: ModelOptions = settings[ModelOptions]
    num_ranks = settings.get(HostOptions, HostOptions()).ranks_on_each(num_local_ranks(settings[EngineOptions]))
    if num_ranks == 1 or model.device == "cpu" or model.share_gpus:
        return
    _, _, first = model.device.partition(":")
    num_gpus = len(visible_gpus()[int(first) if first.isdecimal() else 0 :])
    if 0 < num_gpus < num_ranks:
        raise SetupError(
            f"--tp and --pp put {num_ranks} ranks on this host, each with a GPU of its own, but it can use {num_gpus}. "
            "Lower them, check CUDA_VISIBLE_DEVICES, span hosts with --nnodes, or give --share-gpus."
        )


def check_port(host: str, port: int, flags: str) -> None:
    if not 0 <= port < 65536:
        raise SetupError(f"There is no port {port}. Choose another {flags}.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise SetupError(f"Cannot listen on {host}:{port}: {reason}. Choose another {flags}.") from None
