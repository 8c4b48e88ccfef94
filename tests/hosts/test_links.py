"""A peer that cannot be reached, from the start or later."""

import time

import pytest
import torch
import torch.distributed as dist

from hosts.job import FORK, WAIT_LIMIT, Job, check_sums

QUICK = {"RINGLET_HOST_TIMEOUT": "5s"}


def test_an_unreachable_peer_is_reported_with_its_address_and_the_setting_to_try(network):
    net = network(2)
    net.unplug(net.hosts[1], "eth1")
    job = Job(net, net.hosts, lambda rank: check_sums(), RINGLET_SOCKET_IFNAME="eth1", **QUICK)
    for peer, failure in zip([1, 0], job.outcomes(), strict=True):
        assert (failure.kind, failure.ranks) == ("PeerLostError", [peer]), failure.trace
        assert net.hosts[peer].address("eth1") in failure.text
        assert "RINGLET_SOCKET_IFNAME" in failure.text


@pytest.mark.parametrize(("hosts", "victim"), [([0, 1, 2, 3, 4], 3), ([0, 0, 1, 1, 2], 0)])
def test_a_host_that_falls_off_the_network_is_named_by_all_others(network, hosts, victim):
    running = FORK.Barrier(len(hosts) + 1, timeout=WAIT_LIMIT)

    def work(rank):
        check_sums()
        running.wait()
        for _ in range(100_000):
            dist.all_reduce(torch.zeros(500_000))

    net = network(max(hosts) + 1)
    job = Job(net, [net.hosts[host] for host in hosts], work, **QUICK)
    running.wait()
    net.unplug(net.hosts[victim])
    lost = {rank for rank, host in enumerate(hosts) if host == victim}
    for rank, failure in enumerate(job.outcomes()):
        assert failure.kind == "PeerLostError", failure.trace
        assert failure.ranks
        assert lost.isdisjoint(failure.ranks) if rank in lost else lost.issuperset(failure.ranks)


def test_a_cut_between_two_live_hosts_names_one_of_its_ends(network):
    cut = FORK.Barrier(5, timeout=WAIT_LIMIT)

    def work(rank):
        check_sums()
        cut.wait()
        cut.wait()
        check_sums()

    net = network(4)
    job = Job(net, net.hosts, work, **QUICK)
    cut.wait()
    for one, other in [(1, 3), (3, 1)]:
        nobody = "lladdr 02:00:00:00:00:99"
        net.hosts[one].ip(f"neighbour replace {net.hosts[other].address()} dev eth0 {nobody}")
    cut.wait()
    for failure in job.outcomes():
        assert failure.kind == "PeerLostError", failure.trace
        assert failure.ranks in ([1], [3])


def test_a_rank_that_is_slow_to_read_is_not_lost(network):
    def work(rank):
        values = torch.full((8 << 20,), float(rank))
        if rank == 0:
            sending = dist.isend(values, 1)
        else:
            time.sleep(4)
            dist.recv(values, 0)
        check_sums()
        if rank == 0:
            sending.wait()
        return values.sum().item()

    net = network(2)
    assert Job(net, net.hosts, work, RINGLET_HOST_TIMEOUT="3s").results() == [0, 0]
