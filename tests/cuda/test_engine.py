"""What only the fake library can show: failures on demand, and what the engine asks of NCCL."""

import gc
import os
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from cuda_cases.collectives import all_gather_single, data, total
from cuda_cases.faults import next_call_raises, stay_until_rank_0_is_done
from cuda_cases.streams import warm_up
from harness import eventually, logged_warnings, run_processes
from ringlet import _core, _cuda
from ringlet._torch.frontend import FRONTEND

STALL, CUDA_OUT_OF_MEMORY, NCCL_SYSTEM_ERROR = -1, 2, 2


def test_a_job_that_uses_no_gpu_never_touches_cuda(on_gpus):
    @on_gpus(2)
    def _(rig):
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.barrier(dist.new_group([0, 1]))
        assert rig.fake.count("cuInit") == rig.fake.count("ncclGetVersion") == 0


@pytest.mark.parametrize("bound", [False, True])
def test_one_init_makes_each_communicator(on_gpus, bound):
    @on_gpus(2, bound=bound)
    def _(rig):
        assert rig.fake.count("ncclCommInitRank") == bound
        tensor, out, other = rig.put(torch.ones(2)), rig.put(torch.ones(2)), 1 - rig.rank
        ops = [dist.P2POp(dist.isend, tensor, other), dist.P2POp(dist.irecv, out, other)]
        dist.batch_isend_irecv(ops)[0].wait()
        dist.all_reduce(tensor)
        assert rig.fake.count("ncclCommInitRank") == 1
        for _ in range(2):
            (dist.send, dist.recv)[rig.rank](tensor, other)
        assert rig.fake.count("ncclCommInitRank") == 2


def test_contiguous_tensors_are_not_copied_and_events_are_reused(on_gpus):
    @on_gpus(2)
    def _(rig):
        whole = rig.put(data(rig.rank, 8))
        for _ in range(50):
            dist.all_gather(list(whole.chunk(2)), whole.chunk(2)[rig.rank])
            dist.all_reduce(whole, async_op=True).wait()
            dist.barrier(device_ids=[0])
        assert rig.fake.count("cuMemcpyDtoDAsync_v2") + rig.fake.count("cuLaunchKernel") == 0
        assert rig.fake.count("cuEventCreate") < 10


def test_destroying_a_group_frees_all_that_it_had(on_gpus):
    @on_gpus(2)
    def _(rig):
        tensor = rig.put(torch.ones(4, 4))
        warm_up(rig)

        def held():
            gc.collect()
            threads = [Path(task, "comm") for task in Path("/proc/self/task").iterdir()]
            watchdogs = sum(
                name.exists() and "ringlet-watch" in name.read_text() for name in threads
            )
            return [watchdogs, *map(rig.fake.count, ["allocations", "streams", "communicators"])]

        dist.barrier(device_ids=[0])
        before = held()
        for _ in range(5):
            group = dist.new_group([0, 1])
            dist.all_reduce(tensor.t(), dist._make_nccl_premul_sum(0.5), group, async_op=True)
            (dist.send, dist.recv)[rig.rank](tensor, 1 - rig.rank, group)
            dist.destroy_process_group(group)
        del group
        eventually(lambda: held() == before)
        assert rig.fake.count("ncclCommAbort") == 0


def test_destroy_waits_for_a_late_rank_and_a_rank_may_leave_first(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(data(rig.rank, 4))
        time.sleep(0.2 * rig.rank)
        dist.all_reduce(tensor)
        dist.destroy_process_group()
        assert rig.get(tensor).equal(total(rig, 4))


def test_destroy_does_not_wait_for_ever_for_a_receive(on_gpus):
    @on_gpus(2)
    def _(rig):
        tensor = rig.put(torch.ones(1))
        (dist.recv, dist.send)[rig.rank](tensor, 1 - rig.rank)
        dist.barrier(device_ids=[0])
        if rig.rank == 0:
            work = dist.irecv(tensor, 1)
            rig.set_timeout(0.2)
            dist.destroy_process_group()
            assert isinstance(work.exception(), ringlet.AbortedError)
            assert rig.fake.count("communicators") == 0
        stay_until_rank_0_is_done(rig)


def test_calls_that_a_later_batch_displaces_are_warned_of(on_gpus):
    @on_gpus(1)
    def _(rig):
        group, tensor = dist.group.WORLD, rig.put(torch.ones(4))
        with logged_warnings() as warnings:
            group._start_coalescing(rig.device)
            group.broadcast(tensor, 0).synchronize()
            group._start_coalescing(rig.device)
            group._end_coalescing(rig.device).wait()
        [warning] = warnings
        assert "its calls (1) will never run" in warning


def test_a_batch_on_the_cpu_may_lie_inside_one_on_the_gpu(on_gpus):
    @on_gpus(2)
    def _(rig):
        group, cpu = dist.group.WORLD, torch.device("cpu")
        on_gpu, on_cpu = rig.put(torch.ones(1)), torch.ones(1)
        group._start_coalescing(rig.device)
        group.allreduce(on_gpu)
        group._start_coalescing(cpu)
        group.allreduce(on_cpu)
        assert group._end_coalescing(cpu).result() == [2]
        [result] = group._end_coalescing(rig.device).result()
        assert (result is on_gpu, rig.get(on_gpu).item()) == (True, 2)


def test_status_shows_the_gpus_calls_and_who_is_late(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        dist.all_reduce(torch.ones(1))
        if rig.rank == 0:
            dist.all_reduce(tensor)
            eventually(lambda: 1 in ringlet.status().waiting_for)
            assert list(map(str, ringlet.status().pending)) == ["all_reduce #2, 16 B of float32"]
        dist.barrier()
        if rig.rank == 1:
            dist.all_reduce(tensor)
        dist.barrier(device_ids=[0])
        assert ringlet.status().totals["all_reduce"].nbytes == 36


def test_a_second_gpu_is_refused(on_gpus):
    @on_gpus(1)
    def _(rig):
        warm_up(rig)
        first, rig.device = rig.put(torch.ones(1)), torch.device("cuda", 1)
        with pytest.raises(ValueError, match=r"drives cuda:0 .* cannot use cuda:1"):
            dist.all_reduce(rig.put(torch.ones(1)))
        with pytest.raises(ValueError, match="cannot use cuda:1"):
            dist.barrier(device_ids=[1])
        dist.all_reduce(first)


def test_float8_is_refused_on_an_older_gpu(on_gpus):
    @on_gpus(1)
    def _(rig):
        rig.fake.inject("capability", 8)
        with pytest.raises(TypeError, match="float8_e5m2 below compute capability 9"):
            dist.all_reduce(rig.put(torch.ones(1).to(torch.float8_e5m2)))


def test_lack_of_scratch_memory_leaves_the_group_whole(on_gpus):
    @on_gpus(2)
    def _(rig):
        out, part = rig.put(torch.zeros(2, 2).t()), rig.put(data(rig.rank, 2))
        if rig.rank == 0:
            rig.fake.inject("cuMemAllocFromPoolAsync", CUDA_OUT_OF_MEMORY)
            with pytest.raises(ringlet.Error, match="16 bytes of GPU memory"):
                all_gather_single(out, part)
        all_gather_single(out, part)
        assert rig.get(out).equal(torch.stack([data(0, 2), data(1, 2)]))


@pytest.mark.parametrize(
    "failing",
    ["ncclGetUniqueId", "ncclCommInitRank", "ncclAllReduce", "async_error", "cuEventQuery"],
)
def test_an_error_on_one_rank_reaches_all(on_gpus, failing):
    @on_gpus(2)
    def _(rig):
        if failing not in ("ncclGetUniqueId", "ncclCommInitRank"):
            dist.barrier(device_ids=[0])
        dist.barrier()
        if rig.rank == 0:
            rig.fake.inject(failing, NCCL_SYSTEM_ERROR)
        elif failing in ("async_error", "cuEventQuery"):
            stay_until_rank_0_is_done(rig)
        message = str(next_call_raises(rig, ringlet.Error))
        assert "barrier" in message
        assert "failed on rank 0 (pid " in message
        assert message.count("failed on") == 1
        assert "error 2: an error of the fake" in message
        stay_until_rank_0_is_done(rig)
        eventually(lambda: rig.fake.count("communicators") == 0)


@pytest.mark.parametrize("ending", ["timeout", "death"])
def test_an_init_that_stalls_is_given_up(on_gpus, ending):
    @on_gpus(2, killed=[1])
    def _(rig):
        rig.fake.inject("ncclCommInitRank", STALL)
        if (ending, rig.rank) == ("death", 1):
            threading.Thread(target=dist.barrier, kwargs={"device_ids": [0]}).start()
            eventually(lambda: rig.fake.count("ncclCommInitRank"))
            time.sleep(0.1)
            os._exit(1)
        dist.barrier() if ending == "timeout" else None
        if (ending, rig.rank) == ("timeout", 0):
            rig.set_timeout(1)
        error = ringlet.PeerLostError if ending == "death" else ringlet.PeerTimeoutError
        assert next_call_raises(rig, error).ranks == [1]


def test_a_thread_stuck_in_nccl_is_got_out_before_the_abort(on_gpus):
    @on_gpus(2, bound=True)
    def _(rig):
        if rig.rank == 0:
            rig.set_timeout(0.3)
            next_call_raises(rig, ringlet.PeerTimeoutError)
            eventually(lambda: rig.fake.count("communicators") == 0)
            assert rig.fake.count("ncclCommRevoke") == 1
        stay_until_rank_0_is_done(rig)


def test_a_thread_at_work_inside_nccl_is_left_to_finish(on_gpus):
    """To revoke the communicator under it can crash the real NCCL."""

    @on_gpus(1, bound=True)
    def _(rig):
        def abort_once_inside():
            eventually(lambda: rig.fake.count("ncclAllReduce"))
            dist.group.WORLD.abort()

        rig.fake.inject("launch_millis", 500)
        threading.Thread(target=abort_once_inside).start()
        next_call_raises(rig, ringlet.AbortedError)
        eventually(lambda: rig.fake.count("communicators") == 0)
        assert rig.fake.count("ncclCommRevoke") == 0


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:ringlet", "cuda:ringlet,cpu:ringlet"])
def test_device_maps(on_gpus, backend):
    @on_gpus(2, backend=backend)
    def _(rig):
        on_gpu, on_cpu = rig.put(data(rig.rank, 3)), data(rig.rank, 3)
        dist.all_reduce(on_gpu)
        dist.all_reduce(on_cpu)
        assert rig.get(on_gpu).equal(on_cpu)
        assert on_cpu.equal(total(rig, 3))


def test_the_dispatcher_reaches_the_engine(on_gpus):
    @on_gpus(2)
    def _(rig):
        if rig.has_backends:
            tensor = rig.put(data(rig.rank, 3))
            with torch.autograd.profiler.profile() as profile:
                dist.all_reduce(tensor)
                dist.all_reduce(tensor, async_op=True).wait()
            assert rig.get(tensor).equal(2 * total(rig, 3))
            assert "c10d::allreduce_" in {event.name for event in profile.function_events}


def test_a_forked_child_is_refused(on_gpus):
    @on_gpus(1)
    def _(rig):
        tensor = rig.put(torch.ones(1))
        work = dist.all_reduce(tensor, async_op=True)

        def child(_):
            for call in [work.wait, lambda: dist.all_reduce(tensor)]:
                with pytest.raises(ringlet.Error, match="forked"):
                    call()

        run_processes(1, child)
        work.wait()


@pytest.mark.parametrize(
    ("driver", "nccl", "version", "words"),
    [
        ("fake", "libnone.so.2", None, r"(?s)need NCCL.*libnone\.so\.2: cannot open.*Install"),
        ("libnone.so.1", "fake", None, r"(?s)need the CUDA driver.*libnone\.so\.1.*Install"),
        ("fake", "fake", 21805, r"is NCCL 2\.18\.5, which is too old\. Install"),
        ("fake", "libm.so.6", None, "has no ncclGetVersion"),
        ("libm.so.6", "fake", None, "is too old: it has no cuInit"),
    ],
)
def test_a_missing_or_old_library_is_explained(on_gpus, driver, nccl, version, words):
    @on_gpus(1)
    def _(rig):
        good = _cuda.candidates
        _cuda.candidates = lambda: [[n.replace("fake", rig.fake.path)] for n in (driver, nccl)]
        rig.fake.inject("version", version or 22809)
        with pytest.raises(ringlet.Error, match=words):
            dist.all_reduce(rig.put(torch.ones(1)))
        _cuda.candidates = good
        rig.fake.inject("version", 22809)
        dist.all_reduce(rig.put(torch.ones(1)))


def test_the_real_nccl_is_found_and_bound(on_gpus):
    _, real = _cuda.candidates()
    if not any(Path(path).exists() for path in real):
        pytest.skip("this build of torch brings no NCCL")

    @on_gpus(1)
    def _(rig):
        _cuda.candidates = lambda: ([rig.fake.path], [rig.fake.path + ".missing", *real])
        _core.CudaLibraries(FRONTEND)
        assert (rig.fake.count("cuInit"), rig.fake.count("ncclGetVersion")) == (1, 0)
