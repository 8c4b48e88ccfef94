"""What a Communicator takes for an array, and what it refuses."""

import array
import ctypes
import mmap

import numpy as np
import pytest

import ringlet


def on_two(function):
    return ringlet.run_threads(2, lambda rank: function(ringlet.connect()))


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack_device__ = inner.__dlpack_device__
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


def read_only(values):
    values.flags.writeable = False
    return values


VIEWS = {
    "whole": lambda grid: grid,
    "reversed": lambda grid: grid[::-1, ::-2],
    "fortran": lambda grid: grid.T,
    "no dimensions": lambda grid: grid[1, 2, ...],
    "empty": lambda grid: grid[:0],
}


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDLPack])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_reduced_in_place_and_the_rest_untouched(view, wrap):
    def main(comm):
        for dtype in "bBhHiIlLqQefdFD":
            grid, expected = np.arange(12).reshape(3, 4).astype(dtype), np.arange(12).reshape(3, 4)
            comm.all_reduce(wrap(VIEWS[view](grid)))
            VIEWS[view](expected)[...] *= 2
            assert (grid == expected).all(), dtype

    on_two(main)


def test_an_array_and_its_buffer_are_taken_for_the_same_type():
    def main(comm):
        for dtype in "?bBhHiIlLqQefdgFDG":
            values = np.full(3, comm.rank, dtype)
            comm.broadcast(memoryview(values) if comm.rank else values, 1)
            assert (values == 1).all(), dtype

    on_two(main)


def test_buffers_of_the_standard_library():
    def main(comm):
        numbers, memory = array.array("i", [comm.rank, 5]), mmap.mmap(-1, 4)
        doubles, text = (ctypes.c_double * 2)(1, comm.rank), bytearray(4)
        comm.all_reduce(numbers)
        comm.all_reduce(doubles, "avg")
        comm.all_gather(text, b"ab" if comm.rank else b"cd")
        comm.all_to_all(memory, text)
        return numbers.tolist(), list(doubles), memory[:]

    assert on_two(main) == [([1, 10], [1, 0.5], b"cdcd"), ([1, 10], [1, 0.5], b"abab")]


def test_records_strings_and_unaligned_fields():
    def main(comm):
        records = np.zeros(2, [("Odd", "u1"), ("value", "f8"), ("name", "U2")])
        records[:] = (comm.rank, 1.5, "ab"[comm.rank])
        comm.broadcast(records, 1)
        comm.all_reduce(records["value"])
        return records.tolist()

    assert on_two(main) == [[(1, 3.0, "b")] * 2] * 2


FIELDS = [("x", "f8"), ("id", "i4"), ("flag", "u1"), ("n", "i8"), ("inner", [("y", "g")])]


@pytest.mark.parametrize("align", [False, True])
def test_records_are_one_type_wherever_they_lie(align):
    def main(comm):
        for dtype in (np.dtype(FIELDS[:count], align=align) for count in range(1, 6)):
            size, sent = dtype.itemsize, np.ones(2, dtype)
            for count, out in [
                (1, np.zeros(1, dtype)),
                (2, np.zeros(4, dtype)[1::2]),
                (2, np.zeros(2 * size + 1, "u1")[1:].view(dtype)),
                (2, np.zeros(2, [("before", "u1"), ("nested", dtype)])["nested"]),
                (2, np.zeros(2, dtype).view(np.recarray)),
            ]:
                comm.sendrecv(out, sent[:count], src=1 - comm.rank, dst=1 - comm.rank)
                assert out.tolist() == sent[:count].tolist()

    on_two(main)


@pytest.mark.parametrize("wrap", [np.asanyarray, memoryview])
def test_a_view_of_some_fields_can_be_sent_but_never_overwrites_the_others(wrap):
    def main(comm):
        other = 1 - comm.rank
        for view in [
            np.ones(2, FIELDS)[["x", "n"]],
            np.ones(2, FIELDS).view(np.recarray)[["x", "id"]][:1],
            np.ones(2, np.dtype(FIELDS, align=True))[["x", "id", "n", "inner"]],
            np.ones(2, [("in", np.dtype(FIELDS[:3], align=True))])["in"][["x", "id"]],
            np.lib.stride_tricks.as_strided(np.ones(2, FIELDS)[["x", "n"]]),
            np.ones(2, "f8,O")[["f0"]],
            np.ones(24, "u1").view("f8,i4")[["f0"]],
        ]:
            with pytest.raises(ValueError, match="only some fields"):
                comm.recv(wrap(view), other)
            comm.sendrecv(out := np.zeros_like(view), wrap(view), src=other, dst=other)
            assert out.tolist() == view.tolist()

    on_two(main)


def test_what_is_only_read_may_be_read_only():
    def main(comm):
        values = read_only(np.ones(2)) if comm.rank == 0 else np.zeros(2)
        comm.broadcast(values, 0)
        comm.reduce(values, 1)
        comm.gather(out := np.zeros((2, 2)) if comm.rank else None, values, 1)
        source = comm.recv(values) if comm.rank else comm.send(values, 1)
        return source, None if out is None else out.tolist()

    assert on_two(main) == [(None, None), (0, [[1, 1], [2, 2]])]


def test_a_buffer_cannot_be_resized_under_a_pending_call():
    def main(comm):
        if comm.rank == 0:
            work = comm.recv(text := bytearray(2), 1, async_op=True)
            with pytest.raises(BufferError):
                text.clear()
        comm.barrier()
        return comm.send(b"hi", 0) if comm.rank else (work.source_rank(), text)

    assert on_two(main)[0] == (1, b"hi")


ONES = np.ones(2)
REFUSALS = [
    (ValueError, "`array` is read-only", lambda c: c.all_reduce(read_only(np.ones(2)))),
    (ValueError, "`array` is read-only", lambda c: c.recv(OnlyDLPack(read_only(np.ones(2))))),
    (ValueError, "`out` is read-only", lambda c: c.all_gather(b"ab", b"a")),
    (TypeError, "`array`.*object dtype", lambda c: c.broadcast(ONES.astype(object), 0)),
    (TypeError, "`array`.*object dtype", lambda c: c.send(np.zeros(2, "i4,O"), 1)),
    (TypeError, "`whole`.*byte order", lambda c: c.all_to_all(ONES, ONES.astype(">f8"))),
    (ValueError, "`array`.*'M'", lambda c: c.broadcast(np.zeros(2, "M8[s]"), 0)),
    (TypeError, "`array`.*neither", lambda c: c.all_reduce(1.5)),
    (TypeError, "`array`", lambda c: c.all_reduce([1, 2])),
    (TypeError, "`array`", lambda c: c.all_reduce((1, 2, 3))),
    (ValueError, "`array` is needed", lambda c: c.all_reduce(None)),
    (ValueError, "`whole` is needed on rank 0", lambda c: c.scatter(ONES, None, 0)),
    (ValueError, "`op` is 'mean'.*'avg'", lambda c: c.all_reduce(ONES, "mean")),
    (ValueError, "`op` is None.*'avg'", lambda c: c.all_reduce(ONES, None)),
    (TypeError, "`op`", lambda c: c.all_reduce(ONES, "band")),
    (ValueError, "`op` is an array.*`out=`", lambda c: c.all_reduce(ONES, ONES)),
    (ValueError, "`root` is 2", lambda c: c.reduce(ONES, 2)),
    (ValueError, "`dst` is -1", lambda c: c.send(ONES, -1)),
    (ValueError, "`part` has room for 2", lambda c: c.reduce_scatter(ONES, np.ones(6))),
    (ValueError, "`color`", lambda c: c.split("red")),
]


def test_bad_calls_are_refused_by_name_and_send_nothing():
    def main(comm):
        for kind, message, call in REFUSALS if comm.rank == 0 else []:
            with pytest.raises(kind, match=message):
                call(comm)
        comm.all_reduce(values := np.ones(1))
        return values.item()

    assert on_two(main) == [2, 2]
