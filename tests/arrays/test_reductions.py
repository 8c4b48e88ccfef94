"""`scan`, and `out=` on the reductions."""

import numpy as np
import pytest
import torch

import ringlet
from arrays.placed import claimed_for_a_gpu, everywhere, on_ranks

UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def rows(comm, count, dtype="f8"):
    """Every rank's input."""
    return np.random.default_rng(count).uniform(-9, 9, (comm.size, count)).astype(dtype)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@everywhere
def test_a_scan_adds_in_rank_order_at_every_size(placement):
    @on_ranks(4, placement)
    def _(comm):
        # Either side of the gathered size, fewer slices than ranks, and a short last segment.
        for count in [0, 1, 2048, 2049, 65536 + 3, 150_001]:
            every = rows(comm, count)
            sums = np.vstack([np.zeros(count), every.cumsum(0)])
            for exclusive in [False, True]:
                expected, own = sums[comm.rank + 1 - exclusive], every[comm.rank].copy()
                out = np.empty((count, 2))[:, 0]
                comm.scan(read_only(own), exclusive=exclusive, out=out, async_op=True).wait()
                comm.scan(own, exclusive=exclusive)
                assert own.tobytes() == out.tobytes() == expected.tobytes(), (count, exclusive)


@pytest.mark.parametrize("size", [1, 3])
def test_a_scan_takes_every_op_and_starts_from_its_identity(size):
    @on_ranks(size)
    def _(comm):
        starts = {
            "i2": {"min": 32767, "max": -32768, "band": -1, "bor": 0, "bxor": 0},
            "u8": {"min": 2**64 - 1, "max": 0, "band": 2**64 - 1},
            "?": {"min": True, "max": False, "band": True, "bxor": False},
            "f4": {"min": np.inf, "max": -np.inf},
            "c8": {},
        }
        for dtype, more in starts.items():
            every = rows(comm, 5, "i1").astype(dtype)
            for op, start in ({"sum": 0, "product": 1} | more).items():
                prefixes = [np.full(5, start, dtype), *UFUNCS[op].accumulate(every, dtype=dtype)]
                for exclusive in [False, True]:
                    comm.scan(own := every[comm.rank].copy(), op, exclusive=exclusive)
                    assert (own == prefixes[comm.rank + 1 - exclusive]).all(), (dtype, op)


def test_a_scan_rounds_a_narrow_float_once():
    @on_ranks(4)
    def _(comm):
        for count in [7, 20_000]:
            every = rows(comm, count, "f2")
            comm.scan(own := every[comm.rank].copy())
            assert (own == every.astype("f4").cumsum(0)[comm.rank].astype("f2")).all()


@everywhere
def test_out_leaves_the_input_alone(placement):
    @on_ranks(3, placement)
    def _(comm):
        for count, empty in [(3, np.empty), (200_000, np.empty), (200_000, ringlet.empty)]:
            every = rows(comm, count, "i4")
            own, out = empty(count, "i4"), empty(count, "i4")
            own[:] = every[comm.rank]
            comm.all_reduce(own, out=out)
            assert (out == every.sum(0)).all()
            comm.reduce(read_only(own), 2, "max", out=out if comm.rank else None)
            comm.reduce(own, 1, "min", out=out)
            assert (out == [every.sum(0), every.min(0), every.max(0)][comm.rank]).all()
            assert (own == every[comm.rank]).all()
            # Ranks need not agree on it.
            comm.all_reduce(own, out=out if comm.rank else None)
            assert ((out if comm.rank else own) == every.sum(0)).all()


def test_out_may_overlap_the_input():
    @on_ranks(2)
    def _(comm):
        every, memory = rows(comm, 100_000), np.empty(100_001)
        for call, expected in [(comm.all_reduce, every.sum(0)), (comm.scan, every.cumsum(0))]:
            memory[:-1] = every[comm.rank]
            call(memory[:-1], out=memory[1:])
            assert (memory[1:] == np.broadcast_to(expected, every.shape)[comm.rank]).all()


def test_bad_arguments_are_named_and_leave_the_group_usable():
    @on_ranks(1)
    def _(comm):
        array, tiny = np.ones(4), torch.ones(4).to(torch.float8_e4m3fnuz)
        for call, words in [
            (lambda: comm.all_reduce(array, out=np.ones(3)), "`out` has room for 3"),
            (lambda: comm.reduce(array, 0, out=np.ones(4, "f4")), "`out` holds float32"),
            (lambda: comm.scan(array, out=read_only(array)), "`out` is read-only"),
            (lambda: comm.scan(array, "avg"), "`op` cannot be AVG"),
            (lambda: comm.scan(claimed_for_a_gpu(array)), "NCCL has no scan"),
            (lambda: comm.scan(tiny, "min", exclusive=True), "no identity in float8"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                call()
        comm.scan(array, exclusive=True)
        assert not array.any()


@everywhere
def test_scans_that_differ_are_a_mismatch(placement):
    @on_ranks(3, placement)
    def _(world):
        for odd, words in [
            (lambda comm: comm.scan(np.ones(4), exclusive=True), "exclusive scan(4 elements"),
            (lambda comm: comm.scan(np.ones(100_000)), "scan(100000 elements"),
            (lambda comm: comm.all_reduce(np.ones(4)), "all_reduce(4 elements"),
        ]:
            with world.split(0) as comm, pytest.raises(ringlet.MismatchError) as caught:
                odd(comm) if comm.rank == 1 else comm.scan(np.ones(4))
            assert caught.value.ranks == [1]
            assert words in str(caught.value)
