"""What only the stand-in can show: failures on demand, and what the engine asks of NCCL."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import eventually, logged_warnings, run_processes
from reference import all_gather_single
from rigs.steps import data, total, warm_up
from ringlet import _core, _cuda
from ringlet._torch.frontend import FRONTEND
from versions import needs_dispatcher

CUDA_OUT_OF_MEMORY = 2


def test_a_job_that_uses_no_gpu_never_touches_cuda(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        dist.all_reduce(torch.ones(1))
        dist.barrier()
        dist.barrier(dist.new_group([0, 1]))
        assert rig.fake.count("cuInit") == rig.fake.count("ncclGetVersion") == 0


@pytest.mark.parametrize("bound", [False, True])
def test_one_init_makes_each_communicator(on_stand_in, bound):
    @on_stand_in(2, bound=bound)
    def _(rig):
        assert rig.fake.count("ncclCommInitRankConfig") == bound
        tensor, out, other = rig.put(torch.ones(2)), rig.put(torch.ones(2)), 1 - rig.rank
        ops = [dist.P2POp(dist.isend, tensor, other), dist.P2POp(dist.irecv, out, other)]
        dist.batch_isend_irecv(ops)[0].wait()
        dist.all_reduce(tensor)
        assert rig.fake.count("ncclCommInitRankConfig") == 1
        for _ in range(2):
            (dist.send, dist.recv)[rig.rank](tensor, other)
        assert rig.fake.count("ncclCommInitRankConfig") == (1 if bound else 2)


def test_contiguous_tensors_are_not_copied_and_events_are_reused(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        whole = rig.put(data(rig.rank, 8))
        for _ in range(50):
            dist.all_gather(list(whole.chunk(2)), whole.chunk(2)[rig.rank])
            dist.all_reduce(whole, async_op=True).wait()
            dist.barrier(device_ids=[0])
        assert rig.fake.count("cuMemcpyAsync") + rig.fake.count("cuLaunchKernel") == 0
        assert rig.fake.count("cuEventCreate") < 10


def test_calls_that_a_later_batch_displaces_are_warned_of(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        group, tensor = dist.group.WORLD, rig.put(torch.ones(4))
        with logged_warnings() as warnings:
            group._start_coalescing(rig.device)
            group.broadcast(tensor, 0).synchronize()
            group._start_coalescing(rig.device)
            group._end_coalescing(rig.device).wait()
        [warning] = warnings
        assert "its calls (1) will never run" in warning


def test_a_batch_on_the_cpu_may_lie_inside_one_on_the_gpu(on_stand_in):
    @on_stand_in(2)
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


def test_status_shows_the_gpus_calls_and_who_is_late(on_stand_in):
    @on_stand_in(2)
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


def test_a_second_gpu_is_refused(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        warm_up(rig)
        first, rig.device = rig.put(torch.ones(1)), torch.device("cuda", 1)
        with pytest.raises(ValueError, match=r"drives cuda:0 .* cannot use cuda:1"):
            dist.all_reduce(rig.put(torch.ones(1)))
        with pytest.raises(ValueError, match="cannot use cuda:1"):
            dist.barrier(device_ids=[1])
        dist.all_reduce(first)


def test_float8_is_refused_on_an_older_gpu(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        rig.fake.inject("capability", 8)
        with pytest.raises(TypeError, match="float8_e5m2 below compute capability 9"):
            dist.all_reduce(rig.put(torch.ones(1).to(torch.float8_e5m2)))


def test_scratch_memory_is_torchs_and_lack_of_it_leaves_the_group_whole(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        out, part = rig.put(torch.zeros(2, 2).t()), rig.put(data(rig.rank, 2))
        warm_up(rig)
        if rig.rank == 0:
            rig.fake.inject("cuMemAlloc_v2", CUDA_OUT_OF_MEMORY)
            with pytest.raises(ringlet.Error, match="16 bytes of GPU memory"):
                all_gather_single(out, part)
        all_gather_single(out, part)
        assert rig.get(out).equal(torch.stack([data(0, 2), data(1, 2)]))
        assert rig.fake.count("cuMemAllocFromPoolAsync") == 0


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:ringlet", "cuda:ringlet,cpu:ringlet"])
def test_device_maps(on_stand_in, backend):
    @on_stand_in(2, backend=backend)
    def _(rig):
        on_gpu, on_cpu = rig.put(data(rig.rank, 3)), data(rig.rank, 3)
        dist.all_reduce(on_gpu)
        dist.all_reduce(on_cpu)
        assert rig.get(on_gpu).equal(on_cpu)
        assert on_cpu.equal(total(rig, 3))


@needs_dispatcher
def test_the_dispatcher_reaches_the_engine(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        tensor = rig.put(data(rig.rank, 3))
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()
        assert rig.get(tensor).equal(2 * total(rig, 3))
        assert "c10d::allreduce_" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_job_with_a_secret_is_told_that_nccl_sends_in_the_clear(on_stand_in, transport):
    @on_stand_in(2, env={"RINGLET_SECRET": "known to every rank", "RINGLET_TRANSPORT": transport})
    def _(rig):
        with logged_warnings() as warnings:
            warm_up(rig)
        assert ["in the clear" in line for line in warnings] == [True] * (transport == "tcp")


def test_a_forked_child_is_refused(on_stand_in):
    @on_stand_in(1)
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
def test_a_missing_or_old_library_is_explained(on_stand_in, driver, nccl, version, words):
    @on_stand_in(1)
    def _(rig):
        good = _cuda.candidates
        _cuda.candidates = lambda: [[n.replace("fake", rig.fake.path)] for n in (driver, nccl)]
        rig.fake.inject("version", version or 22809)
        with pytest.raises(ringlet.Error, match=words):
            dist.all_reduce(rig.put(torch.ones(1)))
        _cuda.candidates = good
        rig.fake.inject("version", 22809)
        dist.all_reduce(rig.put(torch.ones(1)))


def test_the_real_nccl_is_found_and_bound(on_stand_in):
    _, real = _cuda.candidates()
    if not any(Path(path).exists() for path in real):
        pytest.skip("this build of torch brings no NCCL")

    @on_stand_in(1)
    def _(rig):
        _cuda.candidates = lambda: ([rig.fake.path], [rig.fake.path + ".missing", *real])
        _core.CudaLibraries(FRONTEND)
        assert (rig.fake.count("cuInit"), rig.fake.count("ncclGetVersion")) == (1, 0)
