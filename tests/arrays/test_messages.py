"""`sendrecv` and `probe`."""

import time

import numpy as np
import pytest

import ringlet
from arrays.placed import by_either_transport, claimed_for_a_gpu, everywhere, on_ranks, set_timeout
from harness import die, eventually, limit_memory

LARGE = 100_000


@everywhere
def test_sendrecv_shifts_along_a_ring_or_a_line(placement):
    @on_ranks(3, placement)
    def _(comm):
        me, before, after = comm.rank, (comm.rank - 1) % 3, (comm.rank + 1) % 3
        for count in [0, 2, LARGE]:
            values, out = np.arange(count) + me, np.full(count, -1)
            comm.sendrecv(out, values, src=me - 1 if me else None, dst=after or None)
            assert (out == (values - 1 if me else -1)).all()
            comm.sendrecv(out, values, src=me, dst=me, tag=3)
            assert (out == values).all()
            comm.sendrecv(values, values, src=before, dst=after)
            assert (values == np.arange(count) + before).all()
            grid = np.full((count, 3), me)
            comm.sendrecv(grid[:, 0], grid[:, 1], src=before, dst=after)
            assert (grid == [before, me, me]).all()
        comm.sendrecv(None, None, src=None, dst=None)


def test_sendrecv_checks_both_halves_before_it_sends():
    @on_ranks(1)
    def _(comm):
        with pytest.raises(ValueError, match="`out` is read-only"):
            comm.sendrecv(b"ab", b"cd", src=0, dst=0)
        with pytest.raises(ValueError, match="`src` is -1"):
            comm.sendrecv(bytearray(2), b"cd", src=-1, dst=0)
        with pytest.raises(ValueError, match="on the CPU only, but an array is on cuda:0"):
            comm.sendrecv(claimed_for_a_gpu(np.ones(2)), np.ones(2), src=0, dst=0)
        assert comm.probe(timeout=0) is None


def test_all_hear_when_sendrecv_has_no_memory_to_set_an_overlap_apart():
    @on_ranks(2)
    def _(comm):
        values = np.empty(1 << 30, "u1")
        if comm.rank == 0:
            limit_memory(spare=256 << 20)
        with pytest.raises(ringlet.Error, match=r"failed on rank 0 .*could not allocate"):
            comm.recv(values, 0) if comm.rank else comm.sendrecv(values, values, src=1, dst=1)


def test_sendrecv_ends_its_send_though_its_receive_does_not_fit():
    @on_ranks(2)
    def _(comm):
        if comm.rank == 0:
            with pytest.raises(ringlet.MismatchError, match="expects 2 elements"):
                comm.sendrecv(np.empty(2), values := np.ones(LARGE), src=1, dst=1)
            values[:] = 0
        else:
            comm.send(np.ones(3), 0)
            time.sleep(0.1)
            comm.recv(out := np.empty(LARGE), 0)
            assert out.all()


@everywhere
def test_probe_describes_the_message_that_comes_next(placement):
    @on_ranks(3, placement)
    def _(comm):
        sent = {1: [np.arange(3, dtype="i2"), np.ones(LARGE)], 2: [np.empty(0, "c8")]}
        comm.send(b"another tag", 0, 1)
        for array in sent.get(comm.rank, []):
            comm.send(array, 0, 7)
        for _ in range(3 * (comm.rank == 0)):
            found = comm.probe(tag=7)
            assert repr(comm.probe(found.source, 7, timeout=0)) == repr(found)
            comm.recv(out := np.empty(found.count, found.dtype), found.source, 7)
            assert found.nbytes == out.nbytes
            assert np.array_equal(out, sent[found.source].pop(0))
        comm.barrier()


@by_either_transport
def test_probe_with_a_timeout_gives_none_and_the_group_goes_on(placement):
    @on_ranks(2, placement)
    def _(comm):
        if comm.rank == 1:
            comm.recv(bytearray(), 0)
            comm.send(b"taken", 0)
            comm.send_object("left", 0)
            return comm.barrier()
        # Its own timeout counts, even if the group's is shorter.
        set_timeout(comm, 0.01)
        assert comm.probe(timeout=0) is comm.probe(1, timeout="60ms") is None
        set_timeout(comm, 60)
        work = comm.recv(bytearray(5), 1, async_op=True)
        comm.send(b"", 1)
        eventually(lambda: comm.probe(timeout=0))
        assert comm.probe(1, timeout=60).dtype == "object"
        assert (work.source_rank(), comm.recv_object()) == (1, "left")
        comm.barrier()
        assert not ringlet.status(comm).pending


@pytest.mark.parametrize(("src", "timeout"), [(1, None), (1, 0), (None, 0)])
def test_probe_sees_a_lost_peer(src, timeout):
    @on_ranks(2, may_die=[1])
    def _(comm):
        if comm.rank == 1:
            comm.recv(bytearray(), 0)
            die()
        comm.send(b"", 1)
        with pytest.raises(ringlet.PeerLostError, match="probe lost rank 1"):
            eventually(lambda: comm.probe(src, timeout=timeout))


@pytest.mark.parametrize("call", ["probe", "recv_object"])
def test_a_wait_for_a_message_ends_at_the_groups_timeout(call):
    @on_ranks(2)
    def _(comm):
        if comm.rank == 1:
            return eventually(lambda: ringlet.status(comm).error)
        set_timeout(comm, 0.1)
        with pytest.raises(ringlet.PeerTimeoutError, match=f"{call}: Timed out .* rank 1"):
            getattr(comm, call)(1)
