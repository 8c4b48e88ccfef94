import os
import subprocess
import sys
from pathlib import Path

from hosts.job import WAIT_LIMIT


def test_ddp_trains_under_two_torchrun_agents_with_no_setting(network):
    net = network(2)
    environment = {k: v for k, v in os.environ.items() if "RINGLET_" not in k and "GLOO_" not in k}
    agents = []
    for host, ranks in zip(net.hosts, [2, 1], strict=True):
        command = host.command(
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"),
            *(f"--node-rank={host.number}", f"--nproc-per-node={ranks}"),
            Path(__file__).with_name("ddp.py"),
        )
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        agents.append(net.enter_context(subprocess.Popen(command, env=environment, **output)))
        net.callback(agents[-1].terminate)
    output = "".join(agent.communicate(timeout=2 * WAIT_LIMIT)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert all(f"rank {rank} of 3 matches" in output for rank in range(3)), output
