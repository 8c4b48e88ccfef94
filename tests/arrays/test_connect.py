"""How ranks find each other, and what becomes of a Communicator."""

import os
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import die, run_processes
from ports import vacant_address, vacant_port
from ringlet import _launchers as launchers


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("RANK", "WORLD_", "MASTER_", "OMPI_", "PMI", "SLURM_", "TORCHELASTIC")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RINGLET_SOCKET_IFNAME", "lo")


def total(comm):
    array = np.array([comm.rank + 1])
    comm.all_reduce(array)
    return array.item()


def run(size, function, timeout=60, options=None, **how):
    address = vacant_address()

    def main(rank):
        where = {"rank": rank, "size": size, "address": address}
        with ringlet.connect(**where, timeout=timeout, options=options) as comm:
            return function(comm)

    return run_processes(size, main, **how)


def set_variables(monkeypatch, text):
    for assignment in text.split():
        monkeypatch.setenv(*assignment.split("="))


SLURM = "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_ID=0 "
SLURM_OUTSIDE = "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 "


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=a " + SLURM_OUTSIDE, "a"),
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=4 " + SLURM_OUTSIDE, "127.0.0.1"),
        ("PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=4", "127.0.0.1"),
        (OPEN_MPI + "RANK= WORLD_SIZE= MASTER_ADDR='[::1]'", "::1"),
        (SLURM + "SLURM_STEP_NODELIST=a SLURM_STEP_NUM_NODES=1", "127.0.0.1"),
        (SLURM + "SLURM_STEP_NODELIST=gpu[03-08,11],big", "gpu03"),
        (SLURM + "SLURM_STEP_NODELIST=r[1,4]n[07-09]", "r1n07"),
        (SLURM + "SLURM_STEP_NODELIST=big,gpu[1-2]", "big"),
    ],
)
def test_what_launchers_say(monkeypatch, variables, host):
    set_variables(monkeypatch, variables)
    assert launchers.find_rank(None, None) == (1, 4)
    assert launchers.find_rank(3, None) == (3, 4)
    assert launchers.find_store(None, 4)[0] == host
    assert (launchers.find_store(None, 4)[1] == 29500) == (launchers.job_name(4) is None)
    assert launchers.find_store("[::1]:7", 4) == ("::1", 7)


def test_jobs_that_share_a_host_get_ports_of_their_own(monkeypatch):
    ports = set()
    for step in range(5):
        set_variables(monkeypatch, f"{SLURM} MASTER_ADDR=a SLURM_JOB_ID=7 SLURM_STEP_ID={step}")
        ports.add(launchers.find_store(None, 4)[1])
    assert len(ports) == 5


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        ("", {}, "no launcher"),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4", {}, "sbatch and salloc start no tasks"),
        (SLURM + "SLURM_STEP_ID=4294967290", {}, "sbatch and salloc start no tasks"),
        ("RANK=x WORLD_SIZE=2", {}, "RANK is 'x'"),
        (OPEN_MPI + "MASTER_ADDR=tcp://127.0.0.1", {}, "MASTER_ADDR is 'tcp:"),
        (OPEN_MPI + "MASTER_ADDR=127.0.0.1:7", {}, "MASTER_ADDR.*no port"),
        (OPEN_MPI + "MASTER_ADDR=[::1]:7", {}, "MASTER_ADDR.*no port"),
        (OPEN_MPI + "MASTER_ADDR=127.0.0.1 MASTER_PORT=0", {}, "MASTER_PORT is 0"),
        (OPEN_MPI + "OMPI_COMM_WORLD_LOCAL_SIZE=2", {}, "set MASTER_ADDR"),
        ("", {"rank": 2, "size": 2}, "`rank` is 2"),
        ("", {"rank": 0, "size": 2, "address": "localhost"}, "`address`"),
        ("", {"rank": 0, "size": 2, "address": "localhost:x"}, "`address`"),
        ("", {"rank": 0, "size": 1, "timeout": -1}, "`timeout`"),
    ],
)
def test_what_is_missing_or_wrong_is_named(monkeypatch, variables, arguments, message):
    set_variables(monkeypatch, variables)
    with pytest.raises(ValueError, match=message):
        ringlet.connect(**arguments)


def test_torch_is_never_imported():
    script = """
        import array, sys, ringlet
        with ringlet.connect(timeout=60) as comm:
            comm.all_reduce(values := array.array("d", [1]), async_op=True).wait()
            ringlet.shrink(comm.split(0)).barrier()
            assert values[0] == 2 and str(ringlet.status(comm))
        assert not {"torch", "numpy"} & sys.modules.keys()
    """
    shared = {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "MASTER_PORT": str(vacant_port())}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"PMI_RANK": r}) for r in "01"]
    assert [process.wait() for process in ranks] == [0, 0]


def test_meetings_may_follow_each_other_and_leave_the_port_free():
    address = vacant_address()

    def main(rank):
        comms = [ringlet.connect(rank=rank, size=3, address=address, timeout=60) for _ in range(8)]
        if rank == 1:
            socket.create_server(("127.0.0.1", int(address.split(":")[1]))).close()
        return [total(comm) for comm in comms]

    assert run_processes(3, main) == [[6] * 8] * 3


@pytest.mark.parametrize("host", ["torchrun's agent", "torch's rank 0"])
def test_a_store_is_shared_with_torchs_group(host):
    port = str(vacant_port())

    def main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        if agent:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        dist.init_process_group("ringlet")
        comms = [ringlet.connect(timeout=60), ringlet.connect(timeout=60)]
        dist.all_reduce(tensor := torch.ones(1))
        return [tensor.item(), *map(total, comms)]

    agent = host == "torchrun's agent" and ringlet.Store("127.0.0.1", int(port), is_master=True)
    assert run_processes(2, main) == [[2, 3, 3]] * 2


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_is_named(rank):
    address = vacant_address()
    with pytest.raises(ringlet.PeerTimeoutError) as caught:
        ringlet.connect(rank=rank, size=2, address=address, timeout=0.3)
    assert caught.value.ranks == [1 - rank]
    socket.create_server(("127.0.0.1", int(address.split(":")[1]))).close()


def test_split_orders_by_key_and_keeps_the_options():
    def main(comm):
        part = comm.split(None if comm.rank == 4 else comm.rank % 2, key=-comm.rank)
        if part is None:
            return None
        part.all_gather(members := np.empty(2, int), np.array(comm.rank))
        assert [peer.transport for peer in ringlet.status(part).peers.values()] == ["tcp"]
        assert ringlet.status(part.split(0)).rank == comm.rank
        return members.tolist()

    results = run(5, main, options=ringlet.Options(transport="tcp"))
    assert results == [[2, 0], [3, 1], [2, 0], [3, 1], None]


def test_survivors_shrink_and_go_on_without_the_host_of_the_store():
    def main(comm):
        comm.barrier()
        if comm.rank == 0:
            die()
        with pytest.raises(ringlet.PeerLostError) as caught:
            total(comm)
        assert caught.value.ranks == ringlet.status(comm).error.ranks == [0]
        with ringlet.shrink(comm) as survivors:
            return (
                survivors.rank,
                total(survivors),
                ringlet.status(survivors).totals.keys() & {"all_reduce"},
            )

    assert run(3, main, may_die=[0])[1:] == [(0, 3, {"all_reduce"}), (1, 3, {"all_reduce"})]


def test_a_closed_communicator_says_so():
    with ringlet.connect(rank=0, size=1) as comm:
        assert total(comm) == 1
    comm.close()
    with pytest.raises(ringlet.AbortedError, match="destroyed"):
        comm.barrier()


def test_threads_connect_too_and_one_that_returns_is_missed():
    kept = []

    def main(rank):
        kept.append(comm := ringlet.connect())
        assert (comm.rank, total(comm)) == (rank, 6)
        return rank == 1 or total(comm)

    with pytest.raises(ringlet.PeerLostError) as caught:
        ringlet.run_threads(3, main)
    assert caught.value.ranks == [1]


def test_a_timeout_of_threads_knows_who_waits_in_a_communicator():
    def main(rank):
        comm = ringlet.connect()
        comm.recv(np.ones(1), 1 - rank)

    with pytest.raises(ringlet.PeerTimeoutError, match="rank 0 waits for rank 1"):
        ringlet.run_threads(2, main, timeout=1)
