"""Where NCCL's arithmetic and messages are not the CPU engine's."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from reference import FLOATS, all_gather_single, premul_sum, reduce_scatter_single
from rigs.steps import data, total
from versions import HAS_DISPATCHER, needs_torch


def test_avg_and_premul_sum(on_gpus):
    @on_gpus(2)
    def _(rig):
        half = rig.put(torch.full((5,), 40000.0, dtype=torch.float16))
        dist.all_reduce(half, ReduceOp.AVG)
        assert rig.get(half).tolist() == [40000.0] * 5

        factor = [0.5, 2.0][rig.rank]
        for dtype in [*FLOATS, torch.complex64]:
            on_device = rig.put(torch.tensor([factor], dtype=dtype.to_real()))
            for op in map(premul_sum, [factor, torch.tensor([factor]), on_device]):
                tensor, part = (rig.put(torch.full((n,), 3.0, dtype=dtype)) for n in (4, 2))
                reduce_scatter_single(part, tensor, op)
                dist.all_reduce(tensor, op, async_op=True).wait()
                assert rig.get(part).tolist() + rig.get(tensor).tolist() == [7.5] * 6, dtype


def test_avg_multiplies_by_a_rounded_reciprocal(on_gpus):
    @on_gpus(3)
    def _(rig):
        tensor = rig.put(torch.tensor([5.0 * (rig.rank == 0)], dtype=torch.bfloat16))
        dist.all_reduce(tensor, ReduceOp.AVG)
        # The CPU engine gives 1.6640625, which is nearer.
        assert rig.get(tensor).item() == 1.671875


def test_one_rank_scales_every_element(on_gpus):
    """NCCL 2.28 on its own leaves out the last few at some of these counts, for each type."""

    @on_gpus(1)
    def _(rig):
        for dtype in FLOATS:
            on_device = rig.put(torch.tensor([2.0], dtype=dtype))
            ops = [(ReduceOp.AVG, 1), (premul_sum(2.0), 2), (premul_sum(on_device), 2)]
            for count in [8192, 8193, 16_385, 200_003, 262_145]:
                values = data(0, count, dtype=dtype) + 1
                for op, factor in ops:
                    whole, rooted, part = rig.put(values), rig.put(values), rig.put(values * 0)
                    reduce_scatter_single(part, whole, op)
                    dist.all_reduce(whole, op)
                    dist.reduce(rooted, 0, op)
                    for result in [part, whole, rooted]:
                        assert rig.get(result).equal(values * factor), (dtype, count, factor)


def test_a_lone_message_needs_only_its_two_ranks(on_gpus):
    @on_gpus(3)
    def _(rig):
        tensor = rig.put(data(rig.rank, 4, 3).t())
        if rig.rank == 2:
            dist.send(tensor, 0, tag=1)
            work = dist.irecv(tensor, 0)
            assert work.result()[0] is tensor
            work.wait()
        elif rig.rank == 0:
            assert dist.recv(tensor, 2, tag=2) == 2
            assert rig.get(tensor).equal(data(2, 4, 3).t())
            dist.isend(rig.put(data(7, 3, 4)), 2)  # Its Work and its tensor are dropped.
        assert rig.rank != 2 or rig.get(tensor).equal(data(7, 3, 4))


def test_batch_isend_irecv(on_gpus):
    @on_gpus(3)
    def _(rig):
        me, count = rig.rank, rig.large
        for step in [1, 2, 0]:
            to, source = (me + step) % 3, (me - step) % 3
            outs = [rig.put(torch.zeros(n)) for n in (count, 3)]
            ops = [dist.P2POp(dist.isend, rig.put(data(me, n)), to) for n in (count, 3)]
            ops += [dist.P2POp(dist.irecv, out, source) for out in outs]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            assert all(rig.get(out).equal(data(source, len(out))) for out in outs)

        # Once the group has its communicator, a batch needs only the ranks that it names.
        if me < 2:
            out = rig.put(torch.zeros(3))
            ops = [dist.P2POp(dist.irecv, out, 1 - me), dist.P2POp(dist.isend, outs[1], 1 - me)]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            assert rig.get(out).equal(data(1 - me, 3))
        dist.all_reduce(outs[1])
        assert rig.get(outs[1]).equal(total(rig, 3))


@pytest.mark.parametrize("shared", [False, True], ids=["nccl", "staged"])
def test_with_a_device_id_a_lone_send_meets_a_batched_receive(on_gpus, shared):
    @on_gpus(2, bound=True, shared=shared)
    def _(rig):
        tensor = rig.put(data(rig.rank, 4))
        if rig.rank == 0:
            dist.send(tensor, 1)
        else:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, 0)])[0].wait()
        assert rig.get(tensor).equal(data(0, 4))


@needs_torch("2.16", "there is no functional batch")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_functional_batch_may_send_before_it_receives(on_gpus, device):
    @on_gpus(2)
    def _(rig):
        rig.serve_empty()
        put, get = (rig.put, rig.get) if device == "cuda" else (torch.clone, torch.clone)
        tensors, peer = [put(data(rig.rank, rig.large)), put(torch.zeros(rig.large))], 1 - rig.rank
        operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
        results = operators.batch_p2p_ops(["isend", "irecv"], [peer, peer], [0, 0], tensors, name)
        assert get([*map(operators.wait_tensor, results)][1]).equal(data(peer, rig.large))


def test_cpu_and_cuda_tensors_share_a_group_and_its_subgroups(on_gpus):
    @on_gpus(3, bound=True)
    def _(rig):
        on_gpu, on_cpu = rig.put(data(rig.rank, 5)), data(rig.rank, 5)
        work = dist.all_reduce(on_gpu, async_op=True)
        dist.all_reduce(on_cpu)
        work.wait()
        assert rig.get(on_gpu).equal(total(rig, 5))
        assert on_cpu.equal(total(rig, 5))

        groups = [dist.new_group([0, 2])]
        if HAS_DISPATCHER:
            groups.append(dist.split_group(split_ranks=[[0, 2]]))
        for group in groups if rig.rank != 1 else []:
            tensor = rig.put(data(rig.rank, 5))
            dist.reduce(tensor, 2, group=group)
            assert rig.get(tensor).equal(data(0, 5) + (data(2, 5) if rig.rank == 2 else 0))
            dist.destroy_process_group(group)
        dist.barrier()


def test_what_nccl_cannot_do_is_refused_and_the_group_goes_on(on_gpus):
    @on_gpus(2)
    def _(rig):
        def ones(dtype):
            return rig.put(torch.ones(4, dtype=dtype))

        floats = ones(torch.float32)
        refused = [
            (TypeError, "BXOR", lambda: dist.all_reduce(ones(torch.int32), ReduceOp.BXOR)),
            (TypeError, "int16", lambda: dist.all_reduce(ones(torch.int16))),
            (TypeError, "PRODUCT", lambda: dist.reduce(ones(torch.complex64), 0, ReduceOp.PRODUCT)),
            (ValueError, "any source", lambda: dist.recv(floats)),
            (ValueError, "itself", lambda: dist.isend(floats, rig.rank)),
            (ValueError, "one device", lambda: all_gather_single(torch.zeros(8), floats)),
            (ValueError, "overlaps itself", lambda: dist.all_gather([floats, floats], floats)),
        ]
        for error, words, call in refused if rig.rank == 0 else []:
            with pytest.raises(error, match=words):
                call()
        dist.all_reduce(floats)
        assert rig.get(floats).tolist() == [2.0] * 4
