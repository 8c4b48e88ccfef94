"""The interpreter ends in good order, whatever was left on the GPU."""

import subprocess
import sys

import pytest

SCRIPT = """
import datetime, os, sys, time, torch, torch.distributed as dist, ringlet
rank, store_file, ending = int(sys.argv[1]), *sys.argv[2:]
os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", RINGLET_SOCKET_IFNAME="lo")
limit = datetime.timedelta(seconds=600)
dist.init_process_group("ringlet", f"file://{store_file}", limit, world_size=2, rank=rank)
tensor = torch.ones(4, device="cuda")
dist.all_reduce(tensor)
if ending == "a live graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    graph.replay()
    assert tensor.sum().item() == 16
elif ending == "an unmatched call" and rank == 1:
    while ringlet.status().error is None:
        time.sleep(0.1)
else:
    dist.all_reduce(tensor)
"""


@pytest.mark.usefixtures("on_gpus")
@pytest.mark.parametrize("ending", ["a call in flight", "a live graph", "an unmatched call"])
def test_exit_without_destroy(tmp_path, ending):
    commands = [[sys.executable, "-c", SCRIPT, rank, tmp_path / "store", ending] for rank in "01"]
    ranks = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        logs = [rank.communicate(timeout=60)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], logs
    assert ("are invalid" in logs[0]) == (ending == "an unmatched call"), logs
