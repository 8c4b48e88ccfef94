"""Values: every collective against what one process works out."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

REALS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
COMBINE = {
    ReduceOp.SUM: operator.add,
    ReduceOp.PRODUCT: operator.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}

# torch 2.11 has only the older names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def data(seed, *shape, dtype=torch.float32, below=100):
    """Whole numbers, so that no order of adding them rounds."""
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def total(rig, *shape, **kinds):
    return sum(data(rank, *shape, **kinds) for rank in range(rig.size))


def premul_sum(factor):
    return dist._make_nccl_premul_sum(factor)


@pytest.mark.parametrize("size", [1, 3])
def test_every_op_and_type(on_gpus, size):
    @on_gpus(size)
    def _(rig):
        def check(dtype, op, inputs, expected):
            tensor = rig.put(inputs[rig.rank].to(dtype))
            dist.all_reduce(tensor, op)
            assert rig.get(tensor).to(expected.dtype).equal(expected), (dtype, op)

        small = [data(rank, 64, below=4) for rank in range(size)]
        for op, combine in COMBINE.items():
            for dtype in [*REALS, *INTEGERS, torch.uint32, torch.uint64]:
                check(dtype, op, small, functools.reduce(combine, small))
        for dtype in [torch.int8, torch.int32]:
            check(dtype, ReduceOp.MIN, [x - 2 for x in small], torch.stack(small).amin(0) - 2)
        for dtype in [torch.float8_e4m3fn, torch.float8_e5m2] if rig.has_float8 else []:
            check(dtype, ReduceOp.SUM, [x % 2 for x in small], sum(x % 2 for x in small))
        for dtype in INTEGERS:
            check(dtype, ReduceOp.AVG, small, (sum(small) / size).trunc())
        pairs = [torch.complex(x, x.flip(0)) for x in small]
        for dtype in [torch.complex64, torch.complex128]:
            check(dtype, ReduceOp.SUM, pairs, sum(pairs))
        flags = [x > 1 for x in small]
        for op in [ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR]:
            check(torch.bool, op, flags, torch.stack(flags).any(0))
        for op in [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND]:
            check(torch.bool, op, flags, torch.stack(flags).all(0))


def test_avg_and_premul_sum(on_gpus):
    @on_gpus(2)
    def _(rig):
        half = rig.put(torch.full((5,), 40000.0, dtype=torch.float16))
        dist.all_reduce(half, ReduceOp.AVG)
        assert rig.get(half).tolist() == [40000.0] * 5

        factor = [0.5, 2.0][rig.rank]
        for dtype in [*REALS, torch.complex64]:
            on_device = rig.put(torch.tensor([factor], dtype=dtype.to_real()))
            for op in map(premul_sum, [factor, torch.tensor([factor]), on_device]):
                tensor, part = (rig.put(torch.full((n,), 3.0, dtype=dtype)) for n in (4, 2))
                reduce_scatter_single(part, tensor, op)
                dist.all_reduce(tensor, op, async_op=True).wait()
                assert rig.get(part).tolist() + rig.get(tensor).tolist() == [7.5] * 6, dtype


def test_one_rank_scales_every_element(on_gpus):
    """NCCL 2.28 on its own leaves out the last few at some of these counts, for each type."""

    @on_gpus(1)
    def _(rig):
        for dtype in REALS:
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


@pytest.mark.parametrize(("size", "async_op"), [(1, False), (3, False), (3, True)])
def test_every_collective(on_gpus, size, async_op):
    @on_gpus(size)
    def _(rig):
        me, ranks, root = rig.rank, range(size), size - 1

        def run(function, *arguments, gives, equal_to, **keywords):
            work = function(*arguments, **keywords, async_op=async_op)
            if async_op:
                assert [t.data_ptr() for t in work.result()] == [t.data_ptr() for t in gives]
                work.wait()
            assert [rig.get(t).tolist() for t in gives] == [t.tolist() for t in equal_to], function

        def blank(*counts, dtype=torch.float32):
            return [rig.put(torch.zeros(count, dtype=dtype)) for count in counts]

        for counts in [[6] * size, [5 * rank for rank in ranks], [0] * size]:
            parts = [data(rank, counts[rank], dtype=torch.int16) for rank in ranks]
            own, outs = rig.put(parts[me]), blank(*counts, dtype=torch.int16)
            run(dist.all_gather, outs, own, gives=outs, equal_to=parts)

            outs = blank(*counts, dtype=torch.int16) if me == root else []
            run(dist.gather, own, outs or None, root, gives=outs, equal_to=parts[: len(outs)])

            [out] = blank(counts[me], dtype=torch.int16)
            offered = [rig.put(part) for part in parts] if me == root else None
            run(dist.scatter, out, offered, root, gives=[out], equal_to=[parts[me]])

            [out], ins = blank(counts[me]), [rig.put(data(me, count)) for count in counts]
            run(dist.reduce_scatter, out, ins, gives=[out], equal_to=[total(rig, counts[me])])

            sent = [data(me * size + to, counts[to] + me) for to in ranks]
            due = [data(source * size + me, counts[me] + source) for source in ranks]
            outs = blank(*map(len, due))
            run(dist.all_to_all, outs, [rig.put(t) for t in sent], gives=outs, equal_to=due)

            [out], whole = blank(sum(map(len, due))), rig.put(torch.cat(sent))
            splits = [len(t) for t in due], [len(t) for t in sent]
            run(dist.all_to_all_single, out, whole, *splits, gives=[out], equal_to=[torch.cat(due)])

        tensor = rig.put(data(me, 7))
        run(dist.broadcast, tensor, root, gives=[tensor], equal_to=[data(root, 7)])
        tensor, kept = rig.put(data(me, 7)), total(rig, 7) if me == root else data(me, 7)
        run(dist.reduce, tensor, root, gives=[tensor], equal_to=[kept])
        tensor, [out] = rig.put(data(me, 2 * size)), blank((size, 2 * size))
        stacked = torch.stack([data(rank, 2 * size) for rank in ranks])
        run(all_gather_single, out, tensor, gives=[out], equal_to=[stacked])
        [out] = blank(2)
        run(
            reduce_scatter_single,
            out,
            tensor,
            gives=[out],
            equal_to=[stacked.sum(0).chunk(size)[me]],
        )


def test_ranks_may_lay_their_tensors_out_differently(on_gpus):
    @on_gpus(2)
    def _(rig):
        grid = rig.put(data(rig.rank, 3, 4))
        dist.all_reduce(grid.select(1, 1))
        expected = data(rig.rank, 3, 4)
        expected[:, 1] = total(rig, 3, 4)[:, 1]
        assert rig.get(grid).equal(expected)

        layout = [torch.channels_last, torch.contiguous_format][rig.rank]
        for dtype in [torch.uint8, torch.float16, torch.float64, torch.complex128]:
            image = rig.put(
                data(rig.rank, 2, 3, 4, 5, dtype=dtype).contiguous(memory_format=layout)
            )
            dist.all_reduce(image, async_op=True).wait()
            assert rig.get(image).equal(total(rig, 2, 3, 4, 5, dtype=dtype)), dtype

        values = [torch.complex(data(rank, 6), data(rank + 9, 6)) for rank in range(2)]
        for lazily in [torch.conj, torch._neg_view, lambda t: t.conj()._neg_view()]:
            tensor = rig.put(lazily(values[0]) if rig.rank == 0 else values[1])
            dist.group.WORLD.allreduce([tensor]).wait()
            assert rig.get(tensor).equal(lazily(values[0]) + values[1])

        # A list on one rank, and a transposed whole on the other, from an expanded input.
        row = rig.put(torch.tensor(rig.rank + 1.0).expand(3))
        outs, whole = [rig.put(torch.zeros(3)) for _ in range(2)], rig.put(torch.zeros(3, 2).t())
        dist.all_gather(outs, row) if rig.rank == 0 else all_gather_single(whole, row)
        gathered = torch.stack([rig.get(t) for t in outs]) if rig.rank == 0 else rig.get(whole)
        assert gathered.tolist() == [[1.0] * 3, [2.0] * 3]

        out = rig.put(torch.zeros(3, 4).t())
        dist.all_to_all_single(out, rig.put(data(rig.rank, 3, 4).t()))
        assert rig.get(out).equal(torch.cat([data(r, 3, 4).t().chunk(2)[rig.rank] for r in (0, 1)]))


def test_an_output_may_cover_the_input(on_gpus):
    @on_gpus(2)
    def _(rig):
        me = rig.rank
        for start in [4 * me, 4 - 4 * me, 3]:
            whole = rig.put(data(me, 8))
            all_gather_single(whole, whole.narrow(0, start, 4))
            starts = {4 * me: (0, 4), 4 - 4 * me: (4, 0), 3: (3, 3)}[start]
            assert rig.get(whole).equal(
                torch.cat([data(r, 8)[s : s + 4] for r, s in enumerate(starts)])
            )

            whole = rig.put(data(me, 8))
            reduce_scatter_single(whole.narrow(0, start, 4), whole)
            assert rig.get(whole)[start : start + 4].equal(total(rig, 8).chunk(2)[me])

        whole = rig.put(data(me, 8))
        dist.all_to_all_single(whole, whole)
        assert rig.get(whole).equal(torch.cat([data(r, 8).chunk(2)[me] for r in (0, 1)]))


@pytest.mark.parametrize("named_device", [False, True])
def test_coalescing(on_gpus, named_device):
    @on_gpus(2)
    def _(rig):
        device = rig.device if named_device else None
        kinds = [(4, torch.float32), (0, torch.float32), (6, torch.int64), (2, torch.float32)]
        tensors = [rig.put(data(rig.rank, n, dtype=dtype)) for n, dtype in kinds]
        sums = [total(rig, n, dtype=dtype) for n, dtype in kinds]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert all(rig.get(t).equal(right) for t, right in zip(tensors, sums, strict=True))

        parts = [rig.put(torch.zeros(n // 2, dtype=dtype)) for n, dtype in kinds]
        with dist._coalescing_manager(device=device):
            for part, tensor in zip(parts, tensors, strict=True):
                reduce_scatter_single(part, tensor)
        with dist._coalescing_manager(device=device):
            for part, tensor in zip(parts, tensors, strict=True):
                all_gather_single(tensor, part)
        assert all(rig.get(t).equal(2 * right) for t, right in zip(tensors, sums, strict=True))

        if named_device:
            tensors = [rig.put(data(rig.rank, 3)) for _ in range(2)]
            with dist._coalescing_manager(device=device):
                for root, tensor in enumerate(tensors):
                    dist.broadcast(tensor, root)
            assert all(rig.get(t).equal(data(root, 3)) for root, t in enumerate(tensors))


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
        if rig.has_backends:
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
