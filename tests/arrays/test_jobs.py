"""Jobs never mix, under any launcher that lets them be told apart."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, eventually, logged_warnings, run_processes
from ports import vacant_address, vacant_port
from ringlet import _core, _launchers, _options

# As torch 2.16, Open MPI 5.0, Intel MPI 2021 and Slurm set them.
LAUNCHERS = {
    "torchrun": "RANK={rank} WORLD_SIZE={size} TORCHELASTIC_RUN_ID=run-{job}",
    "openmpi": "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} "
    "PMIX_NAMESPACE=prterun-a-{job}@1",
    "intel": "PMI_RANK={rank} PMI_SIZE={size} I_MPI_HYDRA_UUID=7d750000-{job}",
    "srun": "SLURM_PROCID={rank} SLURM_NTASKS={size} SLURM_JOB_ID=7 SLURM_STEP_ID={job}",
    "exported": "RANK={rank} WORLD_SIZE={size} "
    "SLURM_PROCID={rank} SLURM_NTASKS={size} SLURM_JOB_ID={job} SLURM_STEP_ID=0",
}


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    prefixes = "RANK", "WORLD_", "MASTER_", "OMPI_", "PMI", "I_MPI", "SLURM_", "TORCHELASTIC"
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RINGLET_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(vacant_port()))


def launch(variables, rank=0, size=2, job=0):
    text = LAUNCHERS.get(variables, variables).format(rank=rank, size=size, job=job)
    os.environ.update(assignment.split("=") for assignment in text.split())


def total(comm, value):
    comm.all_reduce(array := np.array([value]))
    return array.item()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_jobs_at_one_port_are_kept_apart(launcher):
    """Rank 0 of one job and rank 1 of the other come first. The first job's store then closes."""
    first_pair = FORK.Barrier(4)

    def main(process):
        job, rank = divmod(process, 2)
        launch(launcher, rank, job=job)
        first_pair.wait()
        if rank != job:
            time.sleep(0.5 * (1 + job))
        return total(ringlet.connect(timeout=60), 100**job)

    assert run_processes(4, main) == [2, 2, 200, 200]


@pytest.mark.parametrize("launcher", ["openmpi", "intel", "srun"])
def test_two_jobs_that_pass_their_launchers_ranks_are_kept_apart(launcher):
    address, first_pair = vacant_address(), FORK.Barrier(4)

    def main(process):
        job, rank = divmod(process, 2)
        launch(launcher, rank, job=job)
        first_pair.wait()
        time.sleep(0.5 * (1 + job) * (rank != job))
        return total(ringlet.connect(rank=rank, size=2, address=address, timeout=60), 100**job)

    assert run_processes(4, main) == [2, 2, 200, 200]


def test_a_job_goes_on_when_the_store_that_it_had_borrowed_closes():
    port, closed = int(os.environ["MASTER_PORT"]), FORK.Event()
    serving = FORK.Barrier(3)

    def main(process):
        if process == 3:
            server = _core.StoreServer("127.0.0.1", port)
            serving.wait()
            client = _core.StoreClient("127.0.0.1", port, 60)
            # Rank 0's two keys and its counter, and rank 1's entry.
            eventually(lambda: client.num_keys() >= 4, 60)
            del server
            return closed.set()
        launch("srun", process, size=3)
        closed.wait() if process == 2 else serving.wait()
        return total(ringlet.connect(timeout=60), 1)

    assert run_processes(4, main)[:3] == [3, 3, 3]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_default_group_refuses_a_rank_of_another_job(launcher, tmp_path):
    refused = FORK.Event()

    def main(process):
        job, rank = [(0, 0), (1, 1), (0, 1)][process]
        launch(launcher, rank, job=job)
        place = {"store": dist.FileStore(f"{tmp_path}/store", -1), "rank": rank, "world_size": 2}
        if job == 1:
            with pytest.raises(ringlet.MismatchError, match="give each job its own store"):
                dist.init_process_group("ringlet", **place)
            return refused.set()
        assert rank == 0 or refused.wait(60)
        dist.init_process_group("ringlet", **place, timeout=timedelta(seconds=60))
        dist.all_reduce(tensor := torch.tensor(process))
        return tensor.item()

    assert run_processes(3, main) == [2, None, 2]


def test_a_world_may_be_made_of_several_launches(tmp_path):
    """As when a script runs one srun for each node, or names every rank's place itself."""
    address = vacant_address()

    def main(rank):
        launch("srun", 0, size=1, job=rank)
        launch("RANK={rank} WORLD_SIZE={size}", rank)
        dist.init_process_group(
            "ringlet", init_method=f"file://{tmp_path}/s", rank=rank, world_size=2
        )
        by_variables = ringlet.connect(timeout=60)
        launch("torchrun", rank, job=rank)
        by_arguments = ringlet.connect(rank=rank, size=2, address=address, timeout=60)
        return total(by_variables, 1), total(by_arguments, 1)

    assert run_processes(2, main) == [(2, 2)] * 2


def name_under(*launcher):
    """The job's name in a grandchild of a process with these arguments, as under a wrapper."""
    script = "from ringlet import _launchers; print(_launchers.job_name(2))"
    wrapper = f'"$PYTHON" -c "{script}"; :'
    variables = {"PMI_RANK": "0", "PMI_SIZE": "2", "PYTHON": sys.executable, "WRAPPER": wrapper}
    command = [launcher[0], "-c", 'sh -c "$WRAPPER"; :', *launcher]
    output = subprocess.check_output(command, executable="sh", env=os.environ | variables)
    return output.decode().strip()


def test_an_mpich_job_is_known_by_the_proxy_that_started_it():
    def under_proxy(port, number):
        arguments = f"--control-port a:{port} --rmk user --launcher ssh --proxy-id {number}"
        return name_under("/opt/bin/hydra_pmi_proxy", *arguments.split())

    assert under_proxy(33225, 0) == under_proxy(33225, 1) != under_proxy(33226, 0)
    assert name_under("/opt/bin/mpiexec.gforker") != name_under("/opt/bin/mpiexec.gforker")
    assert name_under("/bin/unknown") == "None"


MPIEXEC, SRUN = "PMI_RANK=1 PMI_SIZE=3 ", "SLURM_PROCID=1 SLURM_NTASKS=3 SLURM_STEP_ID=0 "
ALONE = "RANK=0 WORLD_SIZE=1 "


@pytest.mark.parametrize("front", ["connect", "torch"])
@pytest.mark.parametrize(
    ("variables", "contradiction"),
    [
        (ALONE + MPIEXEC, "PMI_RANK=1 PMI_SIZE=3"),
        (ALONE + SRUN, "SLURM_PROCID=1 SLURM_NTASKS=3"),
        (ALONE + "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=3", "OMPI_COMM_WORLD_SIZE=3"),
        (ALONE + MPIEXEC + "TORCHELASTIC_RUN_ID=none", None),
        (ALONE + SRUN + "TORCHELASTIC_RUN_ID=none", None),
        (ALONE + "SLURM_PROCID=0 SLURM_NTASKS=3", None),
        (ALONE + "PMI_RANK=0 PMI_SIZE=1", None),
    ],
)
def test_variables_that_are_left_in_the_shell_are_warned_of(front, variables, contradiction):
    def main(_):
        launch(variables)
        _options.warn_once.cache_clear()
        with logged_warnings() as warnings:
            ringlet.connect() if front == "connect" else dist.init_process_group("ringlet")
        return warnings

    [warnings] = run_processes(1, main)
    assert len(warnings) == bool(contradiction)
    assert all("RANK=0 WORLD_SIZE=1" in line and contradiction in line for line in warnings)


# As they are on one host, where nobody has to name the store.
ONE_HOST = {
    "openmpi": "OMPI_COMM_WORLD_LOCAL_SIZE=2",
    "intel": "MPI_LOCALNRANKS=2",
    "srun": "SLURM_STEP_NODELIST=node7 SLURM_STEP_NUM_NODES=1",
}


@pytest.mark.parametrize("launcher", ONE_HOST)
def test_a_default_group_starts_from_the_launchers_variables(launcher):
    def main(rank):
        del os.environ["MASTER_ADDR"]
        launch(f"{LAUNCHERS[launcher]} {ONE_HOST[launcher]}", rank)
        with pytest.raises(ValueError, match="RANK expected"):
            dist.init_process_group("gloo")
        totals = []
        for place in [{}, {"rank": rank, "world_size": 2}]:
            dist.init_process_group("ringlet", timeout=timedelta(seconds=60), **place)
            assert dist.get_rank() == rank
            dist.all_reduce(tensor := torch.tensor(rank + 1))
            totals += tensor.item(), total(ringlet.connect(timeout=60), 10)
            dist.destroy_process_group()
        return totals

    assert run_processes(2, main) == [[3, 20, 3, 20]] * 2


def test_a_default_group_on_several_hosts_asks_for_the_first():
    def main(_):
        del os.environ["MASTER_ADDR"]
        launch(LAUNCHERS["openmpi"] + " OMPI_COMM_WORLD_LOCAL_SIZE=1")
        with pytest.raises(ValueError, match="set MASTER_ADDR to rank 0's host"):
            dist.init_process_group("ringlet")

    run_processes(1, main)


def test_mpiexec_inside_an_srun_is_not_warned_of():
    def main(_):
        launch("PMI_RANK=5 PMI_SIZE=6 " + SRUN)
        with logged_warnings() as warnings:
            return _launchers.find_rank(None, None), warnings

    assert run_processes(1, main) == [((5, 6), [])]
