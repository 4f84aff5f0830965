import os
import resource
import socket
import subprocess
import sys
import time
from contextlib import closing

import pytest

from protocol.transport import memory
from protocol.transport.channel import Channel
from protocol.transport.memory import allocate, descriptor_of, share
from tests.servers import ROOT
from tests.stand_ins import in_loop

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared memory needs Linux")

HOLD = """
import socket, sys
from protocol.transport.channel import Channel
payload = Channel(socket.socket(fileno=int(sys.argv[1]))).receive()
while input() == "show":
    print(sorted(set(payload)), flush=True)
"""


@pytest.fixture(autouse=True)
def no_kept_files(monkeypatch):
    monkeypatch.setattr(memory, "_made", memory._KeptFiles())
    monkeypatch.setattr(memory, "_adopted", memory._KeptFiles())


def file_of(payload):
    return os.fstat(descriptor_of(payload)).st_ino


def test_a_file_is_used_again_only_when_its_last_holder_has_gone():
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", HOLD, str(theirs.fileno())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()], **pipes) as holder, theirs:

        def shown():
            print("show", file=holder.stdin, flush=True)
            return holder.stdout.readline().strip()

        with closing(Channel(ours)) as channel:
            first = share(b"\1" * 70_000)
            file = file_of(first)
            channel.send(first)
            assert shown() == "[1]"
            first[0] = 2
            assert shown() == "[1, 2]"  # the same memory, not a copy
        del first
        second = share(b"\3" * 70_000)
        assert file_of(second) != file and shown() == "[1, 2]"
        holder.kill()
    assert file_of(allocate(69_000)) == file


def test_a_payload_takes_the_smallest_used_file_unless_it_is_far_too_large():
    held = [allocate(1 << 16), allocate(1 << 17)]
    small, large = map(file_of, held)
    del held
    first, second = allocate(1 << 15), allocate(1 << 15)
    assert (file_of(first), file_of(second)) == (small, large)
    del first, second
    assert file_of(allocate(1 << 13)) not in (small, large)


def test_a_slice_keeps_its_file():
    rows = share(b"\1" * 8192)[100:200]
    share(b"\2" * 8192)
    assert rows == b"\1" * 100 and descriptor_of(rows) is None


def test_held_payloads_leave_half_of_the_descriptors_and_give_the_rest_back(monkeypatch):
    for kept in (memory._made, memory._adopted):  # earlier tests' files would count, and close half way
        with kept.lock:
            kept.files.clear()
    before, limits = len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * highest + 100, limits[1]))
    try:
        sender, receiver = map(Channel, socket.socketpair())
        with closing(sender), closing(receiver):
            held = []
            for number in range(250):
                sender.send(bytes([number]) * 5000)
                held.append(receiver.receive())
            assert len(os.listdir("/proc/self/fd")) < highest + 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert held == [bytes([number]) * 5000 for number in range(250)]
    assert descriptor_of(held[0]) is not None and descriptor_of(held[-1]) is None
    held.clear()
    deadline = time.monotonic() + memory.KEEP_SECONDS
    monkeypatch.setattr(memory, "KEEP_SECONDS", 0.5)  # only now: a sweep during the sending would free descriptors
    while len(os.listdir("/proc/self/fd")) > before:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@in_loop
async def test_shared_payloads_keep_their_place_among_others_even_when_the_socket_is_full():
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    shared = [share(bytes([number]) * 5000) for number in range(40)]
    payloads = [*shared[:30], b"small", shared[30], b"private" * 100_000, *shared[31:]]
    with closing(Channel(ours)) as sender, closing(Channel(theirs)) as receiver:
        for payload in payloads:
            sender.send(payload)
        assert [bytes(await receiver.receive_async()) for _ in payloads] == [bytes(payload) for payload in payloads]
