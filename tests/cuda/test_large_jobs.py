"""What Megatron, FSDP2 and torchtitan ask of torch's NCCL backend."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import eventually, logged_warnings
from rigs.steps import (
    data,
    die_once_all_have_come,
    next_call_raises,
    settle,
    stay_until_rank_0_is_done,
    warm_up,
)
from versions import needs_dispatcher, needs_replacement, needs_torch

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")


def made(rig):
    return rig.fake.count("ncclCommInitRankConfig"), rig.fake.count("ncclCommSplit")


def check_members(rig, group, ranks):
    if rig.rank in ranks:
        parts = [rig.put(torch.zeros(1)) for _ in ranks]
        dist.all_gather(parts, rig.put(torch.tensor([float(rig.rank)])), group)
        assert [rig.get(part).item() for part in parts] == ranks


def test_with_a_device_id_a_new_group_is_split_from_the_default_one(on_stand_in):
    @on_stand_in(3, bound=True)
    def _(rig):
        warm_up(rig)
        for ranks in [[0, 2], [1], [0, 1, 2]]:
            check_members(rig, dist.new_group(ranks), ranks)
        assert made(rig) == (1, 3)


@needs_dispatcher
def test_split_group_splits_any_parent_in_any_order(on_stand_in):
    @on_stand_in(4, bound=True)
    def _(rig):
        group = dist.split_group(split_ranks=[[3, 0, 2]])
        check_members(rig, group, [3, 0, 2])
        if rig.rank != 1:
            inner = dist.split_group(group, [[0], [2, 1]])
            check_members(rig, inner, [3] if rig.rank == 3 else [2, 0])
        assert made(rig) == (1, 1 if rig.rank == 1 else 2)


@pytest.mark.parametrize("why", ["unbound", "only members come", "a pending message", "gloo"])
def test_no_rank_splits_unless_all_can(on_stand_in, why):
    @on_stand_in(3, bound=why != "unbound")
    def _(rig):
        tensor, message = rig.put(data(rig.rank, 2)), [dist.isend, dist.irecv, None][rig.rank]
        if why == "a pending message" and message:
            message(tensor, 1 - rig.rank).wait()
            work = message(tensor, 1) if rig.rank == 0 else None
        backend, is_local = "gloo" if why == "gloo" else None, why == "only members come"
        group = dist.new_group([0, 1], backend=backend, use_local_synchronization=is_local)
        if why == "a pending message" and message:
            (work or message(tensor, 0)).wait()
        if why != "gloo":
            check_members(rig, group, [0, 1])
        assert made(rig)[1] == 0


def test_the_survivors_of_a_group_can_still_make_a_subgroup(on_stand_in):
    @on_stand_in(3, bound=True, killed=[2])
    def _(rig):
        settle(rig)
        die_once_all_have_come(rig)
        check_members(rig, dist.new_group([0, 1]), [0, 1])


def test_a_split_that_stalls_is_aborted_with_its_child(on_stand_in):
    @on_stand_in(2, bound=True)
    def _(rig):
        rig.fake.inject("init_stalls", 1)
        dist.barrier()
        rig.set_timeout(1 if rig.rank == 0 else 20)
        with pytest.raises(ringlet.PeerTimeoutError, match="splitting the GPUs"):
            dist.new_group()
        eventually(lambda: rig.fake.count("communicators") == 0)
        assert rig.fake.count("ncclCommAbort") == 2


def test_a_rank_that_is_left_out_of_a_split_that_fails_gets_an_error(on_stand_in):
    @on_stand_in(3, bound=True)
    def _(rig):
        if rig.rank == 1:
            rig.fake.inject("split_stalls", 1)
        dist.barrier()
        rig.set_timeout(1 if rig.rank == 0 else 20)
        with pytest.raises(ringlet.PeerTimeoutError, match="splitting the GPUs"):
            dist.new_group([0, 1])
        eventually(lambda: rig.fake.count("communicators") == 0)


def test_a_rank_that_is_left_out_of_a_split_keeps_nothing(on_stand_in):
    @on_stand_in(3, bound=True)
    def _(rig):
        check_members(rig, dist.new_group([1]), [1])
        eventually(lambda: rig.fake.count("communicators") == (2 if rig.rank == 1 else 1))


@pytest.mark.parametrize(
    "config",
    [
        {"max_ctas": 0},
        {"min_ctas": 0},
        {"max_ctas": 4, "min_ctas": 8},
        {"cga_cluster_size": -1},
        {"collnet_enable": 2},
        {"cta_policy": 4},
        {"nvls_ctas": 0},
    ],
    ids=str,
)
def test_an_option_that_nccl_would_reject_is_refused_by_name(on_stand_in, config):
    @on_stand_in(2, bound=True)
    def _(rig):
        options = dist.ProcessGroupNCCL.Options()
        for name, value in config.items():
            setattr(options.config, name, value)
        with pytest.raises(ValueError, match=f"`config.{name}` is {value}, but must be"):
            dist.new_group(pg_options=options)
        check_members(rig, dist.group.WORLD, [0, 1])


def test_min_ctas_needs_no_max_ctas(on_gpus):
    @on_gpus(2, bound=True)
    def _(rig):
        options = dist.ProcessGroupNCCL.Options()
        options.config.min_ctas = 4
        check_members(rig, dist.new_group(pg_options=options), [0, 1])


def test_nccls_options_are_honoured_or_warned_of_once(on_stand_in):
    @on_stand_in(1, bound=True)
    def _(rig):
        assert (rig.fake.count("priority"), rig.fake.count("maxCTAs")) == (0, 0)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas, options.config.net_name, options.config.split_share = 8, "IB", 1
        with logged_warnings() as warnings:
            for _ in range(2):
                dist.new_group(pg_options=options)
        assert (rig.fake.count("priority"), rig.fake.count("maxCTAs")) == (5, 8)
        [warning] = warnings
        assert warning.endswith("Options`: config.split_share")


@needs_torch("2.16", "NCCL's options have no `lazy_init`")
def test_lazy_init_keeps_a_bound_group_from_connecting(on_stand_in):
    options = dist.ProcessGroupNCCL.Options()
    options.lazy_init = True

    @on_stand_in(2, bound=True, pg_options=options)
    def _(rig):
        assert made(rig) == (0, 0)
        check_members(rig, dist.new_group(), [0, 1])
        assert made(rig) == (1, 0)


@needs_torch("2.16", "only torch's own NCCL backend is told of an ephemeral timeout")
def test_an_ephemeral_timeout_lasts_for_one_call(on_gpus):
    @on_gpus(2)
    def _(rig):
        settle(rig)
        if rig.rank == 0:
            rig.set_timeout(0.2)
            dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=600))
        time.sleep(0.6 * rig.rank)
        dist.barrier(device_ids=[rig.device.index])
        rig.store.set(f"passed {rig.rank}", "")
        if rig.rank == 0:
            rig.store.wait(["passed 1"])
            assert "200ms" in str(next_call_raises(rig, ringlet.PeerTimeoutError))
        stay_until_rank_0_is_done(rig)


@needs_replacement
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_program_that_asks_for_nccl_can_be_given_ringlet(on_stand_in, backend):
    @on_stand_in(2, bound=True, backend=backend, env={"RINGLET_REPLACE_NCCL": "yes"})
    def _(rig):
        assert dist.get_backend() == backend
        check_members(rig, dist.group.WORLD, [0, 1])
        check_members(rig, dist.new_group([1], backend="nccl"), [1])
        dist.all_reduce(on_cpu := torch.ones(1), group=dist.new_group(backend="gloo"))
        dist.barrier()
        assert (on_cpu.item(), made(rig), rig.fake.count("ncclAllReduce")) == (2, (1, 1), 1)


@needs_dispatcher
def test_each_name_of_torchs_nccl_backend_works_or_is_refused_by_name(on_stand_in):
    @on_stand_in(1, bound=True)
    def _(rig):
        backend, refused = dist.group.WORLD._get_backend(rig.device), {}
        for name in dir(dist.ProcessGroupNCCL):
            try:
                found = getattr(backend, name)
                if name in ("suspend", "resume", "memory_stats", "_wait_for_pending_works"):
                    found()
            except (AttributeError, RuntimeError) as error:
                refused[name] = str(error)
        assert "_comm_ptr" in refused
        for name, text in refused.items():
            # torch's own refusals spell the name as C++ does.
            assert name.replace("_", "").lower() in text.replace("_", "").lower()
        with logged_warnings() as warnings:
            backend.register_mem_pool(None, symm=True)
            backend.deregister_mem_pool(None)
        assert ["register_mem_pool" in line for line in warnings] == [True]
        assert not backend.supports_tensor_alloc(rig.device)
