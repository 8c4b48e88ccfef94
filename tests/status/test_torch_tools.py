"""torch's profiler and `fr_trace` see whole calls, and the log tells how a group was formed."""

import json
import logging
import logging.handlers
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, eventually, run_processes
from reference import all_gather_single, reduce_scatter_single
from ringlet._torch import profiler_events
from status.job import Job
from status.test_verdicts import hold_the_gil
from versions import needs_dispatcher, needs_torch


@needs_dispatcher
def test_in_the_profiler_an_asynchronous_call_lasts_until_its_end():
    started = FORK.Event()

    def main(rank):
        if rank == 1:
            started.wait()
            time.sleep(0.5)
            return dist.all_reduce(torch.ones(1)), dist.send(torch.ones(1), 0), dist.barrier()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            works = [dist.all_reduce(torch.ones(1), async_op=True), dist.irecv(torch.ones(1), 1)]
            started.set()
            assert all(work.wait() for work in works)
            dist.barrier()
        return {event.name: event.time_range.elapsed_us() for event in profile.events()}

    events = World().run(2, main)[0]
    assert min(events["ringlet:all_reduce"], events["ringlet:recv"]) > 400_000
    assert "ringlet:barrier" in events


@needs_dispatcher
def test_a_call_may_outlast_the_profiler():
    """torch frees an event when the profiler stops, so to end one after that can crash."""

    def main(rank):
        if rank == 1:
            return dist.recv(torch.ones(1), 0), dist.all_reduce(torch.ones(1))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            assert profiler_events._open
        assert not profiler_events._open
        assert not work.is_completed()
        dist.send(torch.ones(1), 1)
        work.wait()
        return [event.name for event in profile.events()]

    assert "ringlet:all_reduce" in World().run(2, main)[0]


@needs_torch("2.16", "torch's recorder retires a call when it is issued")
def test_torchs_own_recorder_does_not_retire_a_stuck_call():
    seen = FORK.Event()

    def main(rank):
        if rank == 1:
            seen.wait()
        work = dist.all_reduce(torch.ones(1), async_op=True)

        def is_retired():
            dump = torch._C._distributed_c10d._dump_fr_trace_json(backend="ringlet")
            return json.loads(dump)["entries"][-1]["retired"]

        assert rank == 1 or not is_retired()
        seen.set()
        work.wait()
        eventually(is_retired)

    World().run(2, main, env={"TORCH_FR_BUFFER_SIZE": "10"})


def test_fr_trace_names_a_rank_that_holds_the_gil_from_its_own_dump(tmp_path):
    def work(rank):
        pair, one = dist.new_group([0, 1]), torch.ones(1)
        # More than the record holds, and not alike on all ranks.
        for _ in range(700):
            dist.barrier(pair) if rank < 2 else None
            dist.all_reduce(one.clone())
        all_gather_single(torch.ones(3), one)
        reduce_scatter_single(one, torch.ones(3))
        dist.all_to_all_single(torch.ones(3), torch.ones(3))
        dist.broadcast(one, 1)
        dist.reduce(one, 1)
        dist.gather(one, [one.clone() for _ in range(3)] if rank == 0 else None)
        dist.scatter(one, [one.clone() for _ in range(3)] if rank == 0 else None)
        dist.send(one, 0) if rank == 1 else dist.recv(one, 1) if rank == 0 else None
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        hold_the_gil() if rank == 2 else dist.all_reduce(torch.ones(5))

    variables = {
        "TORCH_FR_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/new/rank_",
    }
    with Job([None] * 3, work, **variables) as job:
        for rank in (0, 1):
            assert isinstance(job.result(rank), ringlet.PeerTimeoutError)
            stuck = pickle.loads((tmp_path / f"new/rank_{rank}").read_bytes())["entries"][-1]
            assert (stuck["input_sizes"], stuck["retired"]) == ([[5]], False)
        eventually((tmp_path / "new/rank_2").exists)

    def analyse(_):
        from torch.distributed.flight_recorder import fr_trace
        from torch.distributed.flight_recorder.components.fr_logger import FlightRecorderLogger

        FlightRecorderLogger().logger.addHandler(records := logging.handlers.BufferingHandler(1000))
        fr_trace.main([str(tmp_path / "new")])
        return [record.getMessage() for record in records.buffer]

    [lines] = run_processes(1, analyse)
    findings = [line for line in lines if "sequence number" in line]
    assert len(findings) == 1, lines
    assert "Not all ranks joining collective, sequence number: 710" in findings[0]
    assert "missing ranks: {2}" in lines


@pytest.mark.parametrize(
    ("variables", "files"),
    [({}, 0), ({"TORCH_NCCL_DUMP_ON_TIMEOUT": "true"}, 3), ({"TORCH_FR_DUMP_ON_TIMEOUT": "0"}, 0)],
)
def test_a_dump_is_written_only_when_asked_for(tmp_path, variables, files):
    def dumps():
        return sorted(tmp_path.glob("torch/comm_lib_trace_rank_?"))

    def main(rank):
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank < 2:
            with pytest.raises(ringlet.MismatchError):
                dist.all_reduce(torch.ones(1 + rank), group=pair)
        # The rank outside the group writes one too.
        eventually(lambda: len(dumps()) >= files)
        dist.barrier()

    World().run(3, main, env={"XDG_CACHE_HOME": str(tmp_path), **variables})
    assert len(dumps()) == files
    for rank, path in enumerate(dumps()[:2]):
        # The other's request may have it written again, with the last barrier.
        assert pickle.loads(path.read_bytes())["entries"][1]["input_sizes"] == [[1 + rank]]


def test_the_log_tells_how_a_group_was_formed(tmp_path):
    def main(rank):
        os.environ.update(World("mixed").environment(rank))
        logger, records = logging.getLogger("ringlet"), logging.handlers.BufferingHandler(100)
        logger.addHandler(records)
        logger.setLevel(logging.DEBUG)
        dist.init_process_group("ringlet", f"file://{tmp_path}/store", rank=rank, world_size=3)
        dist.destroy_process_group()
        return "\n".join(record.getMessage() for record in records.buffer)

    text = run_processes(3, main)[0]
    for words in ("listens at 127.0.0.1:", "shared memory to rank 2", "TCP to rank 1", "rings"):
        assert words in text
