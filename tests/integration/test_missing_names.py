"""A private name that torch has lost costs one warning, and the feature that needs it."""

import logging
import operator
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from harness import World, run_processes
from ringlet._torch.gate import OBSERVERS
from training import assert_same_weights, make_model, train
from versions import needs_dispatcher

DYNAMO = ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")
AT_INIT = [
    *((name, "takes the dispatcher") for name in OBSERVERS),
    *((f"_C._dynamo.eval_frame.{name}", "`torch.compile` may fail") for name in DYNAMO),
    ("nn.parallel.DistributedDataParallel._register_builtin_comm_hook", "FP16_COMPRESS"),
    pytest.param(
        "distributed.distributed_c10d._create_shrunk_process_group",
        "shrink_group",
        marks=needs_dispatcher,
    ),
]


def take_away(path):
    """Returns a function that puts it back, and the list that gets ringlet's warnings."""
    module, _, name = path.rpartition(".")
    owner = operator.attrgetter(module)(torch)
    value = vars(owner)[name]
    delattr(owner, name)
    for module in [name for name in sys.modules if name.startswith("ringlet._torch")]:
        del sys.modules[module]
    handler, warnings = logging.Handler(), []
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("ringlet").addHandler(handler)
    return lambda: setattr(owner, name, value), warnings


@pytest.mark.parametrize(("path", "loss"), AT_INIT)
def test_a_job_runs_without(path, loss, tmp_path):
    def main(rank):
        put_back, warnings = take_away(path)
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("ringlet", store=store, rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1))
        dist.all_reduce(total, group=dist.new_group(), async_op=True).wait()
        dist.barrier()
        put_back()  # torch's own modules need some of them
        assert_same_weights(train(DDP(make_model()), rank, 2), train(make_model()))
        return total.item(), warnings

    for total, [warning] in run_processes(2, main):
        assert total == 4
        assert path.rpartition(".")[2] in warning
        assert loss in warning


@pytest.mark.parametrize("name", ["_set_thread_isolation_mode", "_unregister_all_process_groups"])
def test_ranks_that_are_threads_run_without(name, monkeypatch, caplog):
    def main(rank):
        dist.all_reduce(total := torch.ones(1), group=dist.new_group())
        return total.item(), [record.getMessage() for record in caplog.records]

    monkeypatch.delattr(torch._C._distributed_c10d, name)
    for total, [warning] in World("threads").run(2, main):
        assert total == 2
        assert name in warning
