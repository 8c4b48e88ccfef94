"""What crosses the network, and over which connections."""

import torch
import torch.distributed as dist

from hosts.job import Job, check_sums
from hosts.sockets import ESTABLISHED, bytes_received, tcp_sockets
from reference import all_gather_single, reduce_scatter_single

SIZE = 12 << 20


def test_data_crosses_the_network_once_and_narrow(network):
    def calls():
        whole = torch.ones(SIZE // 4)
        part = whole.chunk(dist.get_world_size())[0].clone()
        return {
            "all_reduce": lambda: dist.all_reduce(whole),
            "bfloat16": lambda: dist.all_reduce(whole.view(torch.bfloat16), dist.ReduceOp.AVG),
            "reduce_scatter": lambda: reduce_scatter_single(part, whole),
            "all_gather": lambda: all_gather_single(whole, part),
            "broadcast": lambda: dist.broadcast(whole, 3),
            "reduce": lambda: dist.reduce(whole, 2),
        }

    def work(rank):
        received = {}
        for name, call in calls().items():
            before = bytes_received()
            dist.barrier()
            call()
            received[name] = round((bytes_received() - before) / SIZE * 4) / 4
            dist.barrier()
        return received

    net = network(2)
    assert Job(net, net.hosts * 3, work).results()[0] == {
        "all_reduce": 1,
        "bfloat16": 1,
        "reduce_scatter": 0.5,
        "all_gather": 0.5,
        "broadcast": 1,
        "reduce": 1,
    }


def test_a_rank_connects_only_to_the_peers_that_it_uses(network, tmp_path):
    def work(rank):
        check_sums()
        peers = {address for _, (address, _) in tcp_sockets(ESTABLISHED)}
        dist.barrier()
        return peers

    net = network(16)
    found = Job(net, net.hosts, work, store=f"file://{tmp_path}/store").results()
    for rank, peers in enumerate(found):
        butterfly = [peer for peer in range(16) if peer // 4 == rank // 4 or peer % 4 == rank % 4]
        used = {*butterfly, (rank - 1) % 16, (rank + 1) % 16} - {rank}
        assert peers == {net.hosts[peer].address() for peer in used}
