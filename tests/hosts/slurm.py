"""The manual's recipes for Slurm, on a cluster of the test's own. `nox -s slurm` runs them.

Debian's packages are slurmctld, slurmd and slurm-client.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import eventually
from hosts.job import WAIT_LIMIT
from hosts.namespaces import SEARCH_PATH

ROOT = Path(__file__).parents[2]
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0({controller})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
SUM = """
import os, sys, time, numpy, ringlet
time.sleep(2 * (os.environ["SLURM_PROCID"] == "1"))
with ringlet.connect(timeout=60) as comm:
    comm.all_reduce(total := numpy.array([int(sys.argv[1])]))
    print("total", total[0])
"""


class Cluster:
    """With one node, everything is on its loopback."""

    def __init__(self, net):
        self.net, self.folder = net, net.directory
        is_alone = len(net.hosts) == 1
        addresses = ["127.0.0.1" if is_alone else host.address() for host in net.hosts]
        nodes = [f"NodeName=node{n} NodeAddr={at} CPUs=8" for n, at in enumerate(addresses)]
        facts = {"controller": addresses[0], "folder": self.folder, "nodes": "\n".join(nodes)}
        (self.folder / "slurm.conf").write_text(CONFIGURATION.format(**facts))
        (self.folder / "sum.py").write_text(SUM)
        self.environment = os.environ | {
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{SEARCH_PATH}",
        }
        self.start("slurmctld -D", stdout=subprocess.DEVNULL)
        for host in net.hosts:
            self.start(f"slurmd -D -N {host.name}", host, stdout=subprocess.DEVNULL)
        eventually(lambda: self.run("sinfo -h -t idle -o %D").split() == [str(len(nodes))], 60)

    def start(self, line, host=None, stdout=subprocess.PIPE):
        command = (host or self.net.hosts[0]).command("sh", "-c", f"cd {self.folder}; exec {line}")
        how = {"stdout": stdout, "stderr": subprocess.STDOUT, "text": True}
        process = self.net.enter_context(subprocess.Popen(command, env=self.environment, **how))
        self.net.callback(process.terminate)
        return process

    def run(self, line):
        return self.start(line).communicate(timeout=3 * WAIT_LIMIT)[0]

    def submit(self, script):
        (self.folder / "job.sh").write_text(f"#!/bin/sh\n{script}")
        return self.run("sbatch --wait -o out job.sh") + (self.folder / "out").read_text()


@pytest.fixture(params=[1, 2], ids=["one node", "two nodes"])
def cluster(request, network):
    assert shutil.which("slurmctld", path=SEARCH_PATH), __doc__
    return Cluster(network(request.param))


def test_the_sbatch_recipe(cluster):
    [recipe] = re.findall(r"(#SBATCH.*?)```", (ROOT / "docs/several-hosts.md").read_text(), re.S)
    nodes = len(cluster.net.hosts)
    shutil.copy(Path(__file__).with_name("ddp.py"), cluster.folder / "train.py")
    recipe = recipe.replace("--nodes 4", f"--nodes {nodes}").replace("-node 8", "-node 2")
    output = cluster.submit(recipe)
    assert all(f"rank {r} of {2 * nodes} matches" in output for r in range(2 * nodes)), output


def test_srun_alone_starts_a_default_group(cluster):
    script = Path(__file__).with_name("ddp.py")
    output = cluster.run(f"srun -N {len(cluster.net.hosts)} -n 3 python {script}")
    assert all(f"rank {rank} of 3 matches" in output for rank in range(3)), output


def test_two_jobs_under_srun_do_not_mix(cluster):
    nodes = len(cluster.net.hosts)
    jobs = [cluster.start(f"srun -N {nodes} -n 3 python sum.py {term}") for term in (1, 100)]
    outputs = [job.communicate(timeout=WAIT_LIMIT)[0] for job in jobs]
    assert "queued" not in "".join(outputs), "they did not run at once"
    assert [re.findall(r"total (\d+)", output) for output in outputs] == [["3"] * 3, ["300"] * 3]


def test_two_steps_of_one_job_do_not_mix(cluster):
    step = "srun --overlap -n 2 python sum.py"
    output = cluster.submit(f"#SBATCH -n 2\n{step} 1 &\n{step} 100\nwait\n")
    assert sorted(re.findall(r"total (\d+)", output)) == ["2", "2", "200", "200"], output


def test_a_batch_script_is_not_taken_for_a_launcher(cluster):
    output = cluster.submit("#SBATCH -n 2\npython sum.py 1\n")
    assert "srun" in output
    assert "Timed out" not in output
