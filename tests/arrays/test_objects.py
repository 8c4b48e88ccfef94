"""The calls on Python objects."""

import threading
import tracemalloc

import numpy as np
import pytest
import torch

import ringlet
from arrays.placed import by_either_transport, everywhere, on_ranks
from harness import eventually

LARGE = 50_000


def sample(seed):
    """Its size differs by `seed`, and so do the offsets of its arrays."""
    frozen = np.arange(LARGE + seed)
    frozen.flags.writeable = False
    return {
        "text": "x" * seed,
        "odd": np.full(LARGE + 1 + seed, seed, "u1"),
        "fortran": np.arange(LARGE * 2.0).reshape(2, -1).T + seed,
        "strided": np.arange(LARGE)[::3],
        "small": np.arange(seed),
        "frozen": frozen,
        "bytes": bytes([seed]) * 100_000,
    }


def check(received, seed):
    expected = sample(seed)
    assert received.keys() == expected.keys()
    for name, array in expected.items():
        assert np.array_equal(received[name], array), name
        if isinstance(array, np.ndarray):
            assert received[name].flags.writeable == array.flags.writeable, name
            assert received[name].flags.aligned, name


@pytest.mark.parametrize(
    ("size", "placement"), [(1, "shm"), (3, "shm"), (3, "threads"), (3, "tcp"), (4, "mixed")]
)
def test_collectives(size, placement):
    @on_ranks(size, placement)
    def _(comm):
        me, own = comm.rank, sample(comm.rank)
        for rank, received in zip(range(size), comm.all_gather_object(own), strict=True):
            check(received, rank)
            assert not np.shares_memory(received["odd"], own["odd"])
        for root in {0, size - 1}:
            check(received := comm.broadcast_object(own, root), root)
            assert not np.shares_memory(received["odd"], own["odd"])
            entries = map(sample, range(5, 5 + size)) if me == root else None
            check(comm.scatter_object(entries, root), 5 + me)
            if (gathered := comm.gather_object(own, root)) is None:
                assert me != root
            for rank in range(size * (me == root)):
                check(gathered[rank], rank)
            assert comm.broadcast_object(None, root) is None
            assert comm.scatter_object(range(size), root) == me
            assert comm.gather_object(me, root) == ([*range(size)] if me == root else None)


@everywhere
def test_objects_from_any_rank_arrive_whole_and_in_order(placement):
    @on_ranks(3, placement)
    def _(comm):
        me, sent = comm.rank, [sample(comm.rank), None, sample(comm.rank + 10)]
        sends = [comm.send_object((me, obj), 0, 4, async_op=True) for obj in sent]
        if me == 0:
            works = [comm.recv_object(tag=4, async_op=True) for _ in range(5)]
            received = [work.wait() for work in works] + [comm.recv_object(tag=4) for _ in range(4)]
            assert all(work.source_rank() == work.wait()[0] for work in works)
            for rank in range(3):
                first, second, third = (obj for source, obj in received if source == rank)
                check(first, rank)
                check(third, rank + 10)
                assert second is None
        for work in sends:
            work.wait()


def test_a_started_receive_needs_no_wait_to_let_a_large_send_end():
    @on_ranks(2)
    def _(comm):
        work = comm.recv_object(1 - comm.rank, async_op=True)
        comm.send_object(sample(comm.rank), 1 - comm.rank)
        check(work.wait(), 1 - comm.rank)


def test_large_arrays_are_not_copied_into_the_pickle():
    @on_ranks(2)
    def _(comm):
        count = 1 << 20
        arrays = [np.ones(count), torch.ones(count), torch.nn.Parameter(torch.ones(2, count).t())]
        comm.all_gather_object(torch.ones(1))
        # It sees Python's and NumPy's allocations, and not the one that the engine receives into.
        tracemalloc.start()
        received = comm.broadcast_object(arrays, 0)
        received += comm.recv_object(0) if comm.rank else comm.send_object(arrays, 1) or []
        assert tracemalloc.get_traced_memory()[1] < count
        assert all((array == 1).all() for array in received)


def test_tensors_keep_their_properties():
    @on_ranks(1)
    def _(comm):
        base, marked = torch.arange(48.0 * 1000).view(2, 3, 8, 1000), torch.ones(2)
        marked.note = "kept"
        tensors = [
            base,
            base.bfloat16().contiguous(memory_format=torch.channels_last),
            base.permute(2, 0, 3, 1).long(),
            torch.nn.Parameter(base.clone()),
            torch.tensor(True),
            torch.tensor([1 + 2j]).conj(),
            torch.ones(0, 3),
            marked,
        ]
        copies = comm.broadcast_object(tensors, 0)
        for copy, tensor in zip(copies, tensors, strict=True):
            assert (type(copy), copy.requires_grad) == (type(tensor), tensor.requires_grad)
            assert (copy.dtype, copy.stride()) == (tensor.dtype, tensor.stride())
            assert copy.equal(tensor)
        assert copies[-1].note == "kept"
        assert copies[0].add_(1).equal(base + 1)
        assert copies[4].resize_(9).numel() == 9
        assert base.untyped_storage().resizable()
        empty = comm.broadcast_object(torch.empty(0, 3, dtype=torch.uint16), 0)
        assert (empty.dtype, empty.shape) == (torch.uint16, (0, 3))

        views = [base[1, :, ::2, 5], torch.ones(1).expand(3), torch.eye(2).to_sparse()]
        copies = comm.broadcast_object(views, 0)
        assert all(a.to_dense().equal(b.to_dense()) for a, b in zip(copies, views, strict=True))
        assert copies[0].untyped_storage().nbytes() == views[0].nbytes


@everywhere
def test_an_object_that_cannot_be_pickled_raises_on_all_and_the_group_goes_on(placement):
    @on_ranks(3, placement)
    def _(comm):
        obj = [np.ones(LARGE), threading.Lock() if comm.rank == 1 else None]
        for call, words in [
            (lambda: comm.all_gather_object(obj), "cannot pickle"),
            (lambda: comm.gather_object(obj, 0), "cannot pickle"),
            (lambda: comm.broadcast_object(obj, 1), "cannot pickle"),
            (lambda: comm.scatter_object([0, 1, obj], 1), "cannot pickle"),
            (lambda: comm.scatter_object([0, 1], 1), "`objs` has 2 entries"),
            (lambda: comm.recv_object() if comm.rank != 1 else tell_both(comm, obj), "cannot"),
        ]:
            kind = (TypeError, ValueError) if comm.rank == 1 else ringlet.Error
            with pytest.raises(kind, match=words) as caught:
                call()
            assert comm.rank == 1 or caught.value.ranks == [1]
            assert comm.all_gather_object(comm.rank) == [0, 1, 2]


def tell_both(comm, obj):
    try:
        comm.send_object(obj, 0)
    finally:
        comm.send_object(obj, 2)


@by_either_transport
def test_objects_and_arrays_do_not_mix(placement):
    @on_ranks(2, placement)
    def _(comm):
        if comm.rank == 0:
            comm.send(b"raw", 1)
            comm.send_object(None, 1)
        else:
            with pytest.raises(ringlet.MismatchError, match="expects an object"):
                comm.recv_object(0)
            with pytest.raises(ringlet.MismatchError, match="sends an object"):
                comm.recv(bytearray(comm.probe(0).nbytes), 0)
        for other, words in [
            (lambda group: group.broadcast_object(0, 1), "broadcast_object(object, root 1)"),
            (lambda group: group.scatter_object([0, 0], 0), "scatter_object(object, root 0)"),
            (lambda group: group.broadcast(bytearray(8), 0), "broadcast(8 elements"),
        ]:
            with comm.split(0) as group, pytest.raises(ringlet.MismatchError) as caught:
                other(group) if comm.rank else group.broadcast_object(0, 0)
            assert words in str(caught.value)


def test_status_shows_the_calls_by_their_names():
    @on_ranks(2)
    def _(comm):
        def pending():
            return {call.name for call in ringlet.status(comm).pending}

        if comm.rank == 0:
            calls = [comm.recv_object, lambda: comm.probe(tag=1), lambda: comm.gather_object(0, 0)]
            threads = [threading.Thread(target=call) for call in calls]
            for thread in threads:
                thread.start()
            eventually(lambda: pending() == {"recv_object", "probe", "gather_object"})
            eventually(lambda: ringlet.status(comm).waiting_for.keys() == {1})
            comm.send(b"", 1)
            for thread in threads:
                thread.join()
            assert ringlet.status(comm).totals["recv_object"].nbytes > 8 * LARGE
        else:
            comm.recv(bytearray(), 0)
            comm.send_object(np.ones(LARGE), 0)
            comm.send(b"", 0, 1)
            comm.gather_object(1, 0)
        comm.barrier()
