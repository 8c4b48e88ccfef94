"""Ranks on separate hosts find each other."""

import os

import pytest

from hosts.job import STORE_PORT, Job, check_sums
from hosts.sockets import LISTENING, tcp_sockets


def listeners(rank):
    check_sums()
    return [local for local, _ in tcp_sockets(LISTENING) if local[1] != STORE_PORT]


def addresses(job):
    return [[address for address, _ in found] for found in job.results()]


@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize("interface", ["eth0", "eth1"])
def test_ranks_listen_only_on_the_route_to_the_store(network, interface, ipv6):
    if ipv6 and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("this kernel has no IPv6")
    net = network(2)
    placement = [*net.hosts, net.hosts[1]]
    master = net.hosts[0].address(interface, ipv6=ipv6)
    store = f"tcp://{f'[{master}]' if ipv6 else master}:{STORE_PORT}"
    job = Job(net, placement, listeners, store=store)
    assert addresses(job) == [[host.address(interface, ipv6=ipv6)] for host in placement]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_host_name_that_resolves_to_loopback_does_no_harm(network, transport):
    net = network(2)
    placement = [net.hosts[0], *net.hosts]
    assert net.hosts[0].run("getent", "hosts", "node0").startswith("127.0.1.1")
    store = f"tcp://node0:{STORE_PORT}"
    job = Job(net, placement, listeners, store=store, RINGLET_TRANSPORT=transport)
    assert addresses(job) == [[host.address()] for host in placement]


def test_with_a_file_store_the_default_route_decides(network, tmp_path):
    net = network(2)
    net.hosts[1].ip("route replace default dev eth1")
    job = Job(net, net.hosts, listeners, store=f"file://{tmp_path}/store")
    assert addresses(job) == [[net.hosts[0].address("eth0")], [net.hosts[1].address("eth1")]]


def test_with_no_default_route_either_the_only_interface_decides(network, tmp_path):
    net = network(2)
    for host in net.hosts:
        host.ip("link delete eth0")
    job = Job(net, net.hosts, listeners, store=f"file://{tmp_path}/store")
    assert addresses(job) == [[host.address("eth1")] for host in net.hosts]


@pytest.mark.parametrize(
    "variables",
    [
        {"GLOO_SOCKET_IFNAME": "ib0,eth1"},
        {"RINGLET_SOCKET_IFNAME": "eth1", "GLOO_SOCKET_IFNAME": "eth0"},
    ],
)
def test_an_interface_can_be_named(network, variables):
    net = network(2)
    job = Job(net, net.hosts, listeners, **variables)
    assert addresses(job) == [[host.address("eth1")] for host in net.hosts]


def test_an_unknown_interface_is_refused_with_those_that_exist(network):
    net = network(2)
    job = Job(net, net.hosts, listeners, RINGLET_SOCKET_IFNAME="ib7")
    for host, failure in zip(net.hosts, job.outcomes(), strict=True):
        assert '"ib7"' in failure.text
        assert f"eth1 ({host.address('eth1')})" in failure.text


def test_ranks_keep_to_the_port_range(network):
    net = network(2)
    found = Job(net, net.hosts * 2, listeners, RINGLET_PORT_RANGE="31000-31001").results()
    assert sorted(end for ends in found for end in ends) == [
        (host.address(), port) for host in net.hosts for port in (31000, 31001)
    ]


def test_a_port_range_that_is_too_small_fails_on_every_rank(network):
    net = network(2)
    job = Job(net, [*net.hosts, net.hosts[1]], listeners, RINGLET_PORT_RANGE="31000-31000")
    for failure in job.outcomes():
        assert "every port from 31000 to 31000 is taken" in failure.text


def test_a_job_on_one_host_opens_no_port(network):
    net = network(1)
    assert Job(net, net.hosts * 2, listeners).results() == [[], []]
