"""Only the job's own ranks get in."""

import contextlib
import socket
import struct

import torch.distributed as dist

from hosts.job import FORK, STORE_PORT, WAIT_LIMIT, Job, Task, check_sums

PORT = 31000
PREAMBLE = b"ringlet\0"
FUTURE_VERSION = PREAMBLE + struct.pack("<H", 999)


def paused_job(net, placement, **variables):
    """A job on `PORT` that waits at the barrier twice, and then makes new connections."""
    pause = FORK.Barrier(len(placement) + 1, timeout=WAIT_LIMIT)

    def work(rank):
        pause.wait()
        pause.wait()
        check_sums()
        dist.barrier(dist.new_group())
        return "done"

    return Job(net, placement, work, RINGLET_PORT_RANGE=f"{PORT}-{PORT}", **variables), pause


def test_stray_connections_change_nothing(network):
    net = network(3)
    job, pause = paused_job(net, net.hosts[:2])

    def pester():
        def call(host, words):
            line = socket.create_connection((host.address(), PORT), WAIT_LIMIT)
            line.sendall(words)
            return line

        def answer(line):
            with line, contextlib.suppress(ConnectionResetError):
                return line.recv(100)
            return b""

        pause.wait()
        answers, idle = [], []
        for host in net.hosts[:2]:
            call(host, b"").close()
            idle += [call(host, PREAMBLE[:length]) for length in range(8)]
            answers += [answer(call(host, words)) for words in (b"GET / HTTP/1.1", FUTURE_VERSION)]
        pause.wait()
        return answers, [answer(line) for line in idle]

    answers, last_words = Task(net, net.hosts[2], pester).outcome()
    assert job.results() == ["done"] * 2
    assert [answer[:8] for answer in answers] == [b"", PREAMBLE] * 2
    assert not any(last_words)


def test_another_job_that_dials_our_port_is_turned_away(network):
    net = network(4)
    ours, pause = paused_job(net, net.hosts[:2], RINGLET_SOCKET_IFNAME="eth1")
    pause.wait()
    # Their rank 1 has our rank 1's address on a network of its own, so their rank 0 reaches ours.
    net.unplug(net.hosts[3], "eth1")
    taken = net.hosts[1].address("eth1")
    net.hosts[3].ip("address flush dev eth1", f"address add {taken}/24 dev eth1")
    store = f"tcp://{net.hosts[2].address()}:{STORE_PORT}"
    theirs, _ = paused_job(net, net.hosts[2:], store=store, RINGLET_SOCKET_IFNAME="eth1")
    failure = theirs.ranks[0].outcome()
    assert (failure.kind, failure.ranks) == ("PeerLostError", [1]), failure.trace
    assert "another answers" in failure.text
    pause.wait()
    assert ours.results() == ["done"] * 2


def test_a_peer_of_another_version_is_named_as_such(network):
    net = network(3)
    listening = FORK.Event()

    def future_release():
        lines = []
        with socket.create_server(("", PORT)) as server:
            listening.set()
            for _ in range(100):
                lines.append(server.accept()[0])
                lines[-1].sendall(FUTURE_VERSION)

    # Host 2 stands in for rank 1.
    net.unplug(net.hosts[1], "eth1")
    net.hosts[2].ip(f"address add {net.hosts[1].address('eth1')}/24 dev eth1")
    Task(net, net.hosts[2], future_release)
    assert listening.wait(WAIT_LIMIT)
    job, _ = paused_job(net, net.hosts[:2], RINGLET_SOCKET_IFNAME="eth1")
    failure = job.ranks[0].outcome()
    assert "speaks version 999 of ringlet's protocol" in failure.text, failure.trace
