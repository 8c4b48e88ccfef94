"""`ProcessGroupRinglet` under torchft's Manager. `./nox -s torchft` installs that and runs this."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import ringlet
from harness import FORK, die, eventually, run_processes
from ports import vacant_port
from ringlet.torchft import ProcessGroupRinglet

TIMEOUT = timedelta(seconds=20)


def replica(name, lighthouse, is_done, after_backward):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.manual_seed(name)
    model = torch.nn.Linear(4, 1)
    inner = torch.optim.Adam(model.parameters(), lr=0.01)

    def load(saved):
        model.load_state_dict(saved["model"])
        inner.load_state_dict(saved["optimizer"])

    group = ProcessGroupRinglet(TIMEOUT)
    manager = torchft.Manager(
        group,
        load,
        lambda: {"model": model.state_dict(), "optimizer": inner.state_dict()},
        min_replica_size=2,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(name),
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, inner)
    history = {}
    while not is_done(manager.current_step()):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        after_backward(manager)
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()
        history[manager.current_step()] = manager.num_participants(), model.weight.tolist()
    manager.shutdown(wait=False)
    group.shutdown()
    return history


def test_replicas_go_on_without_one_and_heal_its_replacement():
    port, last_step = vacant_port(), FORK.RawValue("i", 10**9)
    serving, has_shrunk, ended = FORK.Event(), FORK.Event(), FORK.Semaphore(0)

    def main(process):
        if process == 4:
            server = LighthouseServer(f"127.0.0.1:{port}", 2, 2000, heartbeat_timeout_ms=1000)
            serving.set()
            assert all(ended.acquire(timeout=100) for _ in range(3))
            return server.shutdown()

        def after_backward(manager):
            manager.wait_quorum()
            step, size = manager.current_step(), manager.num_participants()
            if process == 0 and size == 3 and step >= 5:
                killed_at.value = step
                die()
            if size == 2 and step > killed_at.value:
                has_shrunk.set()
            if process == 3 and size == 3:
                last_step.value = min(last_step.value, step + 5)

        assert (has_shrunk if process == 3 else serving).wait(60)
        history = replica(
            process, f"http://127.0.0.1:{port}", lambda s: s >= last_step.value, after_backward
        )
        ended.release()
        return history

    killed_at = FORK.RawValue("i", 10**9)
    _, one, other, replacement, _ = run_processes(5, main, may_die=[0])
    last = last_step.value
    assert one[last] == other[last] == replacement[last]
    assert one[last][0] == 3
    assert 2 in {size for step, (size, _) in one.items() if step > killed_at.value}
    assert one[last][1] != one[last - 1][1]


def test_a_group_says_when_it_is_broken_and_holds_nothing_of_its_past():
    port = vacant_port()

    def main(rank):
        store = ringlet.Store("127.0.0.1", port, is_master=rank == 0)
        group, descriptors = ProcessGroupRinglet(TIMEOUT), []
        for quorum in range(4):
            group.configure(f"127.0.0.1:{port}/{quorum}", str(rank), rank, 2)
            group.allreduce([total := torch.ones(2)], dist.ReduceOp.SUM).wait()
            assert (total.tolist(), group.size(), group.errored()) == ([2, 2], 2, None)
            descriptors.append(len(os.listdir("/proc/self/fd")))
        assert descriptors[-1] <= descriptors[0] + 2
        store.barrier("done", 2)
        if rank == 0:
            return group.abort()
        with pytest.raises(ringlet.AbortedError):
            group.barrier().wait()
        eventually(lambda: isinstance(group.errored(), ringlet.AbortedError))

    run_processes(2, main)
