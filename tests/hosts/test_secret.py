"""With RINGLET_SECRET, nothing between hosts can be read or altered, and only its holders join."""

import os
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, eventually, run_processes
from hosts import links
from hosts.job import WAIT_LIMIT, Job, Task
from hosts.sockets import ESTABLISHED, tcp_sockets

SECRET, OTHER = "known to every rank", "known to one rank only"
ALL_PROTOCOLS = 3


def marked(word, count):
    return torch.frombuffer(bytearray(word * count), dtype=torch.uint8)


def asleep_in_a_telling_place(woken):
    woken.wait(WAIT_LIMIT)


@pytest.mark.parametrize("secret", [None, SECRET])
def test_an_eavesdropper_reads_tensors_stacks_and_faults_only_without_it(network, tmp_path, secret):
    words = {b"small collective", b"large collective", b"a small message", b"a large message"}
    words |= {b"asleep_in_a_telling_place", b"all_gather"}
    listening, woken, over = FORK.Event(), FORK.Event(), FORK.Event()

    def eavesdrop():
        found = set()
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ALL_PROTOCOLS)) as wire:
            wire.bind(("eth0", 0))
            wire.settimeout(0.1)
            listening.set()
            while True:
                try:
                    packet = wire.recv(1 << 17)
                except TimeoutError:
                    if over.is_set():
                        return found
                else:
                    found.update(word for word in words if word in packet)

    def work(rank):
        for word, count in [(b"small collective", 1), (b"large collective", 10_000)]:
            values = marked(word, count) * (rank == 0)
            dist.broadcast(values, 0)
            assert torch.equal(values, marked(word, count))
        for word, count in [(b"a small message", 1), (b"a large message", 10_000)]:
            values = marked(word, count) * (rank == 0)
            (dist.recv if rank else dist.send)(values, 1 - rank)
            assert torch.equal(values, marked(word, count))
            # So that the eavesdropper's buffer does not overflow.
            time.sleep(0.2)
        if rank == 1:
            return asleep_in_a_telling_place(woken)
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        with pytest.raises(ringlet.PeerTimeoutError, match="asleep_in_a_telling_place"):
            dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
        woken.set()

    net = network(2)
    eavesdropper = Task(net, net.hosts[1], eavesdrop)
    assert listening.wait(WAIT_LIMIT)
    variables = {"RINGLET_SECRET": secret} if secret else {}
    Job(net, net.hosts, work, store=f"file://{tmp_path}/store", **variables).results()
    over.set()
    assert eavesdropper.outcome() == (set() if secret else words)
    assert SECRET.encode() not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("count", [1000, 1_000_000])
@pytest.mark.parametrize("call", ["all_reduce", "message"])
def test_altered_bytes_are_an_error_and_never_a_value(network, tmp_path, call, count):
    def work(rank):
        values = torch.ones(count)
        if call == "all_reduce":
            dist.all_reduce(values)
        else:
            (dist.recv if rank else dist.send)(values, 1 - rank)
        assert rank == 0, "it was given a value"
        dist.barrier()

    net = network(2)
    links.corrupt(net.hosts[0], 1000)
    job = Job(net, net.hosts, work, store=f"file://{tmp_path}/store", RINGLET_SECRET=SECRET)
    sender, receiver = job.outcomes()
    assert (receiver.kind, receiver.ranks) == ("PeerLostError", [0]), receiver.trace
    assert "bytes were altered" in receiver.text
    assert sender.kind == "PeerLostError", sender.trace


def test_an_altered_control_message_is_an_error(network, tmp_path):
    def work(rank):
        def links_made():
            return len(tcp_sockets(ESTABLISHED)) > 1

        dist.barrier()
        if rank == 1:
            return dist.barrier()
        eventually(links_made)
        time.sleep(1)  # for the link's handshake
        links.corrupt(net.hosts[0], 8)
        dist.group.WORLD.abort()
        time.sleep(1)

    net = network(2)
    job = Job(net, net.hosts, work, store=f"file://{tmp_path}/store", RINGLET_SECRET=SECRET)
    assert "bytes were altered" in job.ranks[1].outcome().text


def test_it_stays_in_force_when_a_program_removes_the_variable():
    def main(rank):
        if rank == 0:
            del os.environ["RINGLET_SECRET"]
        for options in (None, ringlet.Options(transport="tcp")):
            dist.all_reduce(total := torch.ones(1), group=dist.new_group(pg_options=options))
            assert total.item() == 2

    World(env={"RINGLET_SECRET": SECRET}).run(2, main)


@pytest.mark.parametrize(
    "secrets", [(SECRET, OTHER, SECRET), (SECRET, None, SECRET), (None, SECRET, None)]
)
def test_a_rank_with_another_secret_is_refused_and_all_say_why(tmp_path, secrets):
    def main(rank):
        os.environ.update({"RINGLET_SECRET": secrets[rank]} if secrets[rank] else {})
        store = dist.FileStore(f"{tmp_path}/store", -1)
        with pytest.raises(ringlet.MismatchError, match="RINGLET_SECRET") as caught:
            dist.init_process_group("ringlet", store=store, rank=rank, world_size=3)
        assert "known to" not in str(caught.value)
        return caught.value.ranks

    assert run_processes(3, main) == [[1]] * 3


def test_a_store_that_a_job_with_another_secret_has_used_serves_again(tmp_path):
    def run(secret, late):
        def main(rank):
            os.environ["RINGLET_SECRET"] = secret
            time.sleep(0.3 * (rank == late))
            store = dist.FileStore(f"{tmp_path}/store", -1)
            dist.init_process_group("ringlet", store=store, rank=rank, world_size=2)
            dist.all_reduce(total := torch.ones(1))
            return total.item()

        return run_processes(2, main)

    assert run(SECRET, late=1) == run(OTHER, late=0) == [2, 2]


def test_a_rank_that_comes_too_late_to_be_refused_names_the_secret(tmp_path):
    formed, over = FORK.Event(), FORK.Event()

    def main(process):
        os.environ["RINGLET_SECRET"] = OTHER if process == 2 else SECRET
        how = {"store": dist.FileStore(f"{tmp_path}/store", -1), "world_size": 2}
        if process < 2:
            dist.init_process_group("ringlet", rank=process, **how)
            formed.set()
            assert over.wait(WAIT_LIMIT)
            return dist.barrier()
        assert formed.wait(WAIT_LIMIT)
        with pytest.raises(ringlet.Error, match="RINGLET_SECRET"):
            dist.init_process_group("ringlet", rank=1, timeout=timedelta(seconds=5), **how)
        over.set()

    run_processes(3, main)
