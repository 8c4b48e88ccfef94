"""Servers, bare sockets and child processes for the store's tests. All stay on loopback."""

import contextlib
import gc
import multiprocessing
import socket
import struct
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ringlet import Store

HOST = "127.0.0.1"
# Never reached by a test that passes.
LONG = timedelta(seconds=60)
SHORT = timedelta(milliseconds=100)
# How late a deadline or a signal may take effect on a busy machine.
SLACK = 10
MIB = 1 << 20
TORCH_HAS_BARRIER = hasattr(dist.TCPStore, "barrier")
VALIDATE = struct.pack("<BI", 0, 0x3C85F7CE)


def master(kind=Store, **options):
    options = {"is_master": True, "timeout": LONG, **options}
    if kind is Store:
        return Store(HOST, 0, **options)
    # Without a socket of ours, torch's server would listen on every interface.
    listener = socket.create_server((HOST, 0))
    return kind(HOST, listener.getsockname()[1], master_listen_fd=listener.detach(), **options)


def client(port, kind=Store, **options):
    return kind(HOST, port, **{"timeout": LONG, **options})


def listening_on(port):
    """The addresses that listen on `port`, in the kernel's hexadecimal."""
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    local = [row[1].split(":") for row in rows if row[3] == "0A"]
    return {address for address, number in local if int(number, 16) == port}


@contextlib.contextmanager
def server_process(*options, port=0):
    """Run `ringlet store`. The process gets the attribute `port`."""
    command = [sys.executable, "-m", "ringlet", "store", "--host", HOST, "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *options], **pipes) as process:
        try:
            process.port = int(process.stdout.readline().rpartition(":")[2])
            yield process
        finally:
            process.kill()


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def bare(port):
    return socket.create_connection((HOST, port), timeout=LONG.total_seconds())


def field(data):
    return struct.pack("<Q", len(data)) + data


@contextlib.contextmanager
def ends_after(seconds):
    """The block must last this long, and then not hang on."""
    start = time.monotonic()
    yield
    assert seconds <= time.monotonic() - start < seconds + SLACK


def in_forks(function, arguments):
    """Call `function` on each argument in a child of its own. An exception is a result too."""
    context = multiprocessing.get_context("fork")

    def run(argument, sender):
        # Collecting the parent's garbage is slow, and hangs on one of torch's servers.
        gc.freeze()
        try:
            sender.send(function(argument))
        except Exception as error:
            sender.send(f"{type(error).__name__}: {error}")

    children = []
    try:
        for argument in arguments:
            receiver, sender = context.Pipe(duplex=False)
            with sender:
                children.append((context.Process(target=run, args=(argument, sender)), receiver))
                children[-1][0].start()
        assert all(receiver.poll(LONG.total_seconds()) for _, receiver in children)
        return [receiver.recv() for _, receiver in children]
    finally:
        for child, _ in children:
            child.kill()
            child.join()
