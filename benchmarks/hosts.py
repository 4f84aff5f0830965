"""One model under torchrun across two network namespaces, with its encoder in a third. Then one host is cut off.

python -m benchmarks.hosts [--tp 1 --pp 2] [other flags of epd llm]
"""

import argparse
import secrets
import sys
import time
from contextlib import ExitStack

import openai

from benchmarks import network
from tests import goldens, servers
from tests.paths import MIMO_CHECKPOINT

LIMIT_SECONDS = 30


def start_group(stack: ExitStack, far: network.FarSide, tp: int, pp: int, *flags: str) -> list[servers.Server]:
    hosts = []
    port = servers.free_port()
    for number, (prefix, link) in enumerate([((), far.near_link), (far.prefix, "far")]):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
        torchrun += [f"--nproc-per-node={tp * pp // 2}", f"--master-addr={far.near_host}", f"--master-port={port}"]
        settings = {"env": {"GLOO_SOCKET_IFNAME": link}, "prefix": prefix, "runner": torchrun, "wait": False}
        hosts.append(stack.enter_context(servers.llm(MIMO_CHECKPOINT, f"--tp={tp}", f"--pp={pp}", *flags, **settings)))
    hosts[0].wait_until(lambda: hosts[0].is_ready(encoders=1))
    return hosts


def check_goldens(llm: servers.Server) -> None:
    for case in (cases := goldens.cases("mimo")):
        case.check(llm.client.chat.completions.create(model=llm.model, **case.request(ignore_eos=True)))
    print(f"{len(cases)} goldens are right, with {llm.metric('epd_pool_units_total'):.0f} units from the third host.")


def cut_off(far: network.FarSide, hosts: list[servers.Server]) -> None:
    llm = hosts[0]
    extra = {"ignore_eos": True}
    stream = llm.client.completions.create(model=llm.model, prompt="a", max_tokens=8000, stream=True, extra_body=extra)
    next(stream)
    far.set_link("down")
    start = time.monotonic()
    try:
        sys.exit(f"The request went on for {len(list(stream))} chunks and ended without an error.")
    except openai.APIError as error:
        print(f"The request ended after {(seconds := time.monotonic() - start):.1f} s with: {error.message}")
    statuses = [host.process.wait(60) for host in hosts]
    print(f"Both hosts had exited after {time.monotonic() - start:.1f} s, with statuses {statuses}.")
    if seconds > LIMIT_SECONDS or not all(statuses):
        sys.exit(f"The error must come within {LIMIT_SECONDS} s, and both hosts must fail.")
    far.set_link("up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=2)
    parser.add_argument("--restart", action="store_true", help="then start the group again, as an orchestrator would")
    arguments, flags = parser.parse_known_args()
    if not network.isolate("benchmarks.hosts"):
        sys.exit("Network namespaces are not permitted here.")
    with ExitStack() as stack:
        second, third = (stack.enter_context(network.far_side(number)) for number in range(2))
        shared = ["--dtype=float32", "--device=cpu", f"--shared-key={secrets.token_hex()}"]
        place = {"prefix": third.prefix, "host": third.host, "wait": False}
        encoder = stack.enter_context(servers.encoder(MIMO_CHECKPOINT, *shared, **place))
        group = second, arguments.tp, arguments.pp, *flags, *shared, f"--encoder={encoder.url}", "--no-local-encode"
        check_goldens((hosts := start_group(stack, *group))[0])
        cut_off(second, hosts)
        if arguments.restart:
            check_goldens(start_group(stack, *group)[0])


if __name__ == "__main__":
    main()
