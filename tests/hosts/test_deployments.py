"""The containers and firewalls that docs/several-hosts.md speaks of, built from namespaces."""

import shutil

import pytest
import torch
import torch.distributed as dist

import ringlet
from hosts.job import STORE_PORT, Job, check_sums
from hosts.namespaces import SEARCH_PATH
from machines import confine

NFT = shutil.which("nft", path=SEARCH_PATH)


class Container:
    """On `host`'s network. Its one process is pid 1, as all the others' are."""

    forking = staticmethod(confine.new_pid_namespace)

    def __init__(self, host, name):
        self.host, self.name, self.address = host, name, host.address

    def enter(self):
        self.host.enter()
        confine.contain(self.name)


def transports(rank):
    check_sums()
    size, inbox = dist.get_world_size(), torch.empty(300_000)
    sent = dist.isend(torch.full_like(inbox, rank), (rank + 1) % size)
    dist.recv(inbox, (rank - 1) % size)
    sent.wait()
    assert inbox.unique().tolist() == [(rank - 1) % size]
    return [peer.transport for peer in ringlet.status().peers.values()]


def test_containers_of_one_pod_or_with_host_networking_share_memory(network):
    net = network(1)
    [host] = net.hosts
    placement = [Container(host, "a"), Container(host, "b"), host]
    assert Job(net, placement, transports, LOCAL_WORLD_SIZE="1").results() == [["shm"] * 2] * 3


def test_containers_with_networks_of_their_own_use_tcp_even_under_one_name(network):
    net = network(2)
    placement = [Container(host, "same") for host in (*net.hosts, net.hosts[1])]
    found = Job(net, placement, transports).results()
    assert found == [["tcp", "tcp"], ["tcp", "shm"], ["tcp", "shm"]]


def guard(host, open_ports):
    rules = f"ct state established accept; iif lo accept; tcp dport {{ {open_ports} }} accept;"
    chain = f"type filter hook input priority 0; policy drop; {rules}"
    host.run(NFT, "-f", "-", script=f"table ip guard {{ chain in {{ {chain} }}; }}")


@pytest.mark.parametrize("is_range_open", [True, False])
def test_a_firewall_needs_only_the_range_and_the_stores_port(network, is_range_open):
    net = network(2)
    for host in net.hosts:
        guard(host, f"{STORE_PORT}, 30000-30001" if is_range_open else STORE_PORT)
    settings = {"RINGLET_PORT_RANGE": "30000-30001", "RINGLET_HOST_TIMEOUT": "3s"}
    job = Job(net, net.hosts * 2, transports, **settings)
    if is_range_open:
        assert job.results()[0] == ["tcp", "shm", "tcp"]
    else:
        for failure in job.outcomes():
            assert (failure.kind, ":3000" in failure.text) == ("PeerLostError", True), failure.text
