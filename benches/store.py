"""ringlet.Store beside torch's TCPStore: `python benches/store.py`, with a release build.

Each store's client calls its own server, which runs in another process. Rounds alternate between
the two, every answer is checked, and a ratio is the median over the rounds of torch's time
divided by ours. Then a crowd of clients connects to each server and passes a barrier.
"""

import argparse
import contextlib
import itertools
import resource
import socket
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist

from ringlet import Store

HOST = "127.0.0.1"
SERVERS = {
    "torch": [
        "-c",
        "import signal, socket, torch.distributed as dist\n"
        f"listener = socket.create_server(({HOST!r}, 0))\n"
        "port = listener.getsockname()[1]\n"
        f"store = dist.TCPStore({HOST!r}, port, None, True, master_listen_fd=listener.detach())\n"
        "print(store.port, flush=True)\n"
        "signal.pause()",
    ],
    "ringlet": ["-m", "ringlet", "store", "--host", HOST, "--port", "0"],
}
CLIENTS = {"torch": dist.TCPStore, "ringlet": Store}
SMALL, LARGE = b"s" * 64, b"L" * (1 << 20)
KEYS = [f"rank/{rank}" for rank in range(64)]
VALUES = [key.encode() for key in KEYS]


@contextlib.contextmanager
def server(name):
    with subprocess.Popen([sys.executable, *SERVERS[name]], stdout=subprocess.PIPE) as process:
        try:
            yield process.pid, int(process.stdout.readline().rpartition(b":")[2])
        finally:
            process.terminate()


def expect(answer, right):
    if answer != right:
        raise SystemExit(f"wrong answer: {answer!r:.100} in place of {right!r:.100}")


def cases(store):
    """Yield a name, the calls in a round, and one call that checks its own answer."""
    store.multi_set(["small", "large", *KEYS], [SMALL, LARGE, *VALUES])
    counter, fresh = itertools.count(1), map("fresh/{}".format, itertools.count())

    def set_then_get():
        store.set(key := next(fresh), SMALL)
        expect(store.get(key), SMALL)

    def set_then_delete():
        store.set("doomed", SMALL)
        expect(store.delete_key("doomed"), True)

    def push_then_pop():
        store.queue_push("queue", SMALL)
        expect(store.queue_pop("queue"), SMALL)

    def append_then_reset():
        for _ in range(10):
            store.append("log", SMALL)
        expect(store.compare_set("log", SMALL * 10, ""), b"")

    yield "list_keys, 66", 300, lambda: expect(len(store.list_keys()), 66)
    yield "num_keys", 1000, lambda: expect(store.num_keys(), 66)
    yield "set", 3000, lambda: store.set("small", SMALL)
    yield "get", 1000, lambda: expect(store.get("small"), SMALL)
    yield "set, 1 MiB", 30, lambda: store.set("large", LARGE)
    yield "get, 1 MiB", 30, lambda: expect(store.get("large"), LARGE)
    yield "multi_set, 64", 300, lambda: store.multi_set(KEYS, VALUES)
    yield "multi_get, 64", 300, lambda: expect(store.multi_get(KEYS), VALUES)
    yield "add", 1000, lambda: expect(store.add("counter", 1), next(counter))
    yield "compare_set", 1000, lambda: expect(store.compare_set("small", SMALL, SMALL), SMALL)
    yield "check", 1000, lambda: expect(store.check(["small"]), True)
    yield "wait", 1000, lambda: store.wait(["small"])
    yield "queue_len", 1000, lambda: expect(store.queue_len("queue"), 0)
    yield "set + get", 1000, set_then_get
    yield "set + delete_key", 1000, set_then_delete
    yield "queue_push + queue_pop", 1000, push_then_pop
    yield "10 append + compare_set", 200, append_then_reset
    if hasattr(dist.TCPStore, "barrier"):
        yield "barrier", 1000, lambda: store.barrier(next(fresh), 1)
    yield "clone", 30, lambda: expect(store.clone().check(["small"]), True)


def microseconds_per_call(store, calls, call):
    start = time.perf_counter()
    for _ in range(calls):
        call()
    # A write counts once the server has applied it.
    store.check([])
    return (time.perf_counter() - start) / calls * 1e6


def alternate(rounds, measure):
    """Return each store's samples. Which store goes first changes with each round."""
    samples = {name: [] for name in SERVERS}
    for number in range(rounds):
        for name in sorted(SERVERS, reverse=number % 2):
            samples[name].append(measure(name))
    return samples


def report(label, samples):
    theirs, ours = samples["torch"], samples["ringlet"]
    ratio = statistics.median(a / b for a, b in zip(theirs, ours, strict=True))
    medians = "".join(f"{statistics.median(times):10.1f}" for times in (theirs, ours))
    print(f"{label:34}{medians}{ratio:8.2f}x", flush=True)


def compare_calls(ports, rounds):
    stores = {name: CLIENTS[name](HOST, port) for name, port in ports.items()}
    for pair in zip(*map(cases, stores.values()), strict=True):
        label, calls, _ = pair[0]
        work = {
            name: (stores[name], calls, case[2]) for name, case in zip(stores, pair, strict=True)
        }
        samples = alternate(rounds, lambda name, work=work: microseconds_per_call(*work[name]))
        report(f"{label} (us)", samples)


def crowd_milliseconds(port, clients, key):
    """Connect as torch's client does, with bare sockets so that the server is what is timed."""
    nonce = struct.pack("<I", 7)
    opening = struct.pack("<BIB", 0, 0x3C85F7CE, 13) + nonce
    barrier = struct.pack("<BQ", 18, len(key)) + key + struct.pack("<q", clients)
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        crowd = []
        # In waves that fit any listen queue, so that no attempt waits for a retransmission.
        for first in range(0, clients, 100):
            wave = [stack.enter_context(socket.socket()) for _ in range(min(100, clients - first))]
            for client in wave:
                # Close with a reset, or the next round would run short of ports.
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.connect((HOST, port))
                client.sendall(opening)
            for client in wave:
                expect(client.recv(4, socket.MSG_WAITALL), nonce)
                client.sendall(barrier)
            crowd += wave
        for client in crowd:
            expect(client.recv(1), b"\0")
        return (time.perf_counter() - start) * 1e3


def peak_mebibytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def compare_crowds(servers, rounds, clients):
    keys = (b"/crowd/%d" % number for number in itertools.count())

    def measure(name):
        time.sleep(1)  # For the last crowd's server to see it leave.
        return crowd_milliseconds(servers[name][1], clients, next(keys))

    report(f"{clients} connect + barrier (ms)", alternate(rounds, measure))
    peaks = {name: [peak_mebibytes(pid)] for name, (pid, _) in servers.items()}
    report("server process's peak (MiB)", peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--clients", type=int, default=10_000, help="in the crowd; 0 skips it")
    arguments = parser.parse_args()
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors < arguments.clients + 100:
        parser.error(f"this process may open only {descriptors} descriptors; lower --clients")
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with server("torch") as theirs, server("ringlet") as ours:
        servers = {"torch": theirs, "ringlet": ours}
        print(f"{'':34}{'TCPStore':>10}{'ringlet':>10}{'ratio':>9}")
        compare_calls({name: port for name, (_, port) in servers.items()}, arguments.rounds)
        if arguments.clients and hasattr(dist.TCPStore, "barrier"):
            compare_crowds(servers, max(1, arguments.rounds // 3), arguments.clients)


if __name__ == "__main__":
    main()
