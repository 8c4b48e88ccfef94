"""Large data goes over several streams, interfaces and ranks, and small data does not."""

import hashlib
import resource
import time

import pytest
import torch
import torch.distributed as dist

from hosts import links
from hosts.job import Job, check_sums
from hosts.sockets import ESTABLISHED, bytes_received, tcp_bytes_sent, tcp_sockets
from reference import all_gather_single, reduce_scatter_single

MIB = 1 << 20
DIALLING_LIMIT = 30


def large_sum(size=4 * MIB, group=None):
    values = torch.arange(size // 8) + dist.get_rank()
    dist.all_reduce(values, group=group)
    assert torch.equal(values, torch.arange(size // 8) * 2 + 1)


def large_message(size=4 * MIB):
    sent, got = torch.arange(size // 8), torch.zeros(size // 8, dtype=torch.int64)
    peer = 1 - dist.get_rank()
    for work in [dist.isend(sent, peer), dist.irecv(got, peer)]:
        work.wait()
    assert torch.equal(got, sent)


def sent_during(call, least=8 << 10):
    """What each of this rank's streams has sent, of those that sent `least` bytes."""
    before = tcp_bytes_sent()
    call()
    sent = {ends: total - before.get(ends, 0) for ends, total in tcp_bytes_sent().items()}
    dist.barrier()  # or a peer might close its streams before they are counted
    return {ends: count for ends, count in sent.items() if count >= least}


def until_all(condition):
    """Streams come when they do, so the ranks repeat a call until each is content."""
    deadline = time.monotonic() + DIALLING_LIMIT
    while True:
        dist.all_reduce(agreed := torch.tensor(bool(condition())), dist.ReduceOp.MIN)
        if agreed:
            return
        assert time.monotonic() < deadline, "it never happened"


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


@pytest.mark.parametrize("call", [large_sum, large_message])
def test_streams_are_added_where_flows_are_capped_and_small_calls_keep_to_one(network, store, call):
    def small_calls():
        for _ in range(20):
            call(16 << 10)

    def work(rank):
        until_all(lambda: len(sent_during(lambda: call(MIB))) > 4)
        return len(sent_during(small_calls))

    net = network(2)
    for host in net.hosts:
        links.limit(host, flow_mbit=40)
    assert Job(net, net.hosts, work, store=store).results() == [1, 1]


@pytest.mark.parametrize("count", [1, 5])
def test_the_number_of_streams_can_be_fixed(network, store, count):
    def work(rank):
        until_all(lambda: len(sent_during(large_sum)) >= count)
        # Each way, and a control link or two.
        assert len(tcp_sockets(ESTABLISHED)) <= 2 * count + 1
        assert len(sent_during(large_sum)) <= count

    net = network(2)
    Job(net, net.hosts, work, store=store, RINGLET_STREAMS=str(count)).results()


def test_every_listed_interface_carries_data(network, store):
    def uses_both(call):
        before = [bytes_received(name) for name in ("eth0", "eth1")]
        call()
        after = [bytes_received(name) for name in ("eth0", "eth1")]
        return all(now - then > MIB / 2 for now, then in zip(after, before, strict=True))

    def work(rank):
        until_all(lambda: uses_both(large_sum))
        until_all(lambda: uses_both(large_message))

    net = network(2)
    Job(net, net.hosts, work, store=store, RINGLET_SOCKET_IFNAME="eth1,ib0,eth0").results()


@pytest.mark.parametrize("dead", ["eth0", "eth1"])
def test_a_listed_interface_that_does_not_reach_the_peer_is_left_out(network, store, dead):
    def work(rank):
        until_all(lambda: len(sent_during(large_sum)) == 4)
        large_message()

    net = network(2)
    net.unplug(net.hosts[1], dead)
    settings = {"RINGLET_STREAMS": "4", "RINGLET_HOST_TIMEOUT": "5s"}
    Job(net, net.hosts, work, store=store, RINGLET_SOCKET_IFNAME="eth0,eth1", **settings).results()


def test_an_address_that_leads_to_the_wrong_host_is_left_out(network, store):
    net = network(2)
    Job(
        net, net.hosts, lambda _: large_sum(), store=store, RINGLET_SOCKET_IFNAME="lo,eth0"
    ).results()


def test_an_address_that_leads_to_the_wrong_host_does_not_make_a_peer_dead(network, store):
    net = network(2)
    net.unplug(net.hosts[1], "eth1")
    settings = {"RINGLET_SOCKET_IFNAME": "eth1,lo", "RINGLET_HOST_TIMEOUT": "3s"}
    for failure in Job(net, net.hosts, lambda _: check_sums(), store=store, **settings).outcomes():
        assert "cannot be reached" in failure.text, failure.trace


def test_a_cut_on_the_second_interface_names_the_peer(network, store):
    def work(rank):
        until_all(lambda: len(sent_during(large_sum)) == 2)
        if rank == 0:
            net.unplug(net.hosts[1], "eth1")
        for _ in range(10_000):
            large_sum()

    net = network(2)
    settings = {"RINGLET_SOCKET_IFNAME": "eth0,eth1", "RINGLET_HOST_TIMEOUT": "4s"}
    for failure in Job(
        net, net.hosts, work, store=store, RINGLET_STREAMS="2", **settings
    ).outcomes():
        assert failure.kind == "PeerLostError", failure.trace


def test_the_ranks_of_a_host_share_its_traffic(network, store):
    size = 16 * MIB

    def work(rank):
        whole, part = torch.ones(size // 4), torch.ones(size // 16)
        calls = {
            "all_reduce": lambda: dist.all_reduce(whole),
            "reduce_scatter": lambda: reduce_scatter_single(part, whole),
            "all_gather": lambda: all_gather_single(whole, part),
            "broadcast": lambda: dist.broadcast(whole, 2),
            "reduce": lambda: dist.reduce(whole, 3),
        }
        sent = {name: sum(sent_during(call).values()) for name, call in calls.items()}
        return {name: round(count / size * 8) / 8 for name, count in sent.items()}

    net = network(2)
    halves = dict.fromkeys(["all_reduce", "broadcast", "reduce"], 0.5)
    quarters = dict.fromkeys(["reduce_scatter", "all_gather"], 0.25)
    assert Job(net, net.hosts * 2, work, store=store).results()[::2] == [halves | quarters] * 2


def test_many_groups_have_a_bounded_number_of_streams_and_the_newest_gets_its_share(network, store):
    limit, groups, streams = 256, 60, 8

    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def work(rank):
        most = 0
        for _ in range(groups):
            group = dist.new_group()
            large_sum(MIB, group)
            most = max(most, len(tcp_sockets(ESTABLISHED)))
        until_all(lambda: len(sent_during(lambda: large_sum(group=group))) == streams)
        check_sums()
        return most

    net = network(2)
    job = Job(net, net.hosts, work, store=store, before=lower_limit, RINGLET_STREAMS=str(streams))
    # A sixteenth of the limit each way, a stream for each group, and those being refused.
    assert max(job.results()) <= 2 * limit // 16 + groups + 2 * streams


@pytest.mark.parametrize("call", [large_sum, large_message])
def test_a_stream_that_is_reset_ends_the_call_and_names_the_peer(network, store, call):
    def work(rank):
        until_all(lambda: len(sent_during(call)) == 3)
        *_, (ours, theirs) = sent_during(call)
        if rank == 0:
            links.reset(net.hosts[0], ours[1], theirs[1])
        for _ in range(10_000):
            call()

    net = network(2)
    outcomes = Job(net, net.hosts, work, store=store, RINGLET_STREAMS="3").outcomes()
    for failure in outcomes:
        assert failure.kind == "PeerLostError", failure.trace
        assert "connection" in failure.text


def test_the_bits_do_not_depend_on_the_streams(network, tmp_path):
    def work(rank):
        values = torch.randn(3 * MIB, generator=torch.Generator().manual_seed(rank))
        part = torch.zeros(len(values) // 6)
        reduce_scatter_single(part, values)
        dist.all_reduce(values)
        return hashlib.sha256(torch.cat([part, values]).numpy()).digest()

    net = network(3)
    one, several = (
        Job(net, net.hosts * 2, work, store=f"file://{tmp_path}/{n}", RINGLET_STREAMS=n).results()
        for n in "14"
    )
    assert one == several
