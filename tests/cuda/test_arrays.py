"""The Communicator on CUDA arrays that it knows only by a protocol."""

import ctypes
import time
import weakref
from ctypes import POINTER, c_int, c_uint64, c_void_p, py_object
from types import SimpleNamespace

import pytest
import torch

from harness import eventually
from rigs.rig import like
from rigs.steps import data, total

TABLE_NAME = b"dlpack_exchange_api"
new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_TORCHS = ctypes.PYFUNCTYPE(POINTER(c_void_p), py_object, c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)(torch.Tensor.__dlpack_c_exchange_api__, TABLE_NAME)
export_tensor, describe_tensor = (
    ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(_TORCHS[index]) for index in (3, 5)
)


class ByInterface:
    def __init__(self, tensor, stream=None, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = {
            **tensor.__cuda_array_interface__,
            "stream": stream,
            **changes,
        }


class ByDLPack:
    def __init__(self, tensor):
        self.__dlpack = lambda: torch.utils.dlpack.to_dlpack(tensor)

    def __dlpack__(self, stream=None):
        return self.__dlpack()


class ByTable:
    """Another library's array, which has DLPack's exchange table and a current stream."""

    stream = 0

    def __init__(self, tensor, flags=0):
        self.tensor, self.flags = tensor, flags

    @ctypes.PYFUNCTYPE(c_int, py_object, POINTER(c_void_p))
    def _export(self, out):
        status = export_tensor(self.tensor, out)
        c_uint64.from_address(out[0] + 24).value = self.flags
        return status

    @ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)
    def _describe(self, out):
        return describe_tensor(self.tensor, out)

    @ctypes.PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
    def _current_stream(_, __, out):
        out[0] = ByTable.stream
        return 0

    _functions = (None, None, _export, None, _describe, _current_stream)
    _table = (c_void_p * 7)(1, *(ctypes.cast(function, c_void_p) for function in _functions))
    __dlpack_c_exchange_api__ = new_capsule(_table, TABLE_NAME, None)


@pytest.mark.parametrize("wrap", [ByInterface, ByDLPack, ByTable])
def test_every_call(on_stand_in, wrap):
    @on_stand_in(2)
    def _(rig):
        me, both = rig.rank, torch.cat([data(0, 3), data(1, 3)])
        with rig.connect() as world:

            def check(method, start, rest, expected, **how):
                tensor = rig.put(start)
                rest = [wrap(rig.put(x)) if torch.is_tensor(x) else x for x in rest]
                outcome = method(wrap(tensor), *rest, **how)
                if how:
                    outcome.wait()
                assert rig.get(tensor).equal(expected), method
                return outcome

            for how in [{}, {"async_op": True}]:
                grid, own, blank = data(me, 3, 4).t(), data(me, 3), torch.zeros(6)
                check(world.all_reduce, grid, [], total(rig, 3, 4).t(), **how)
                check(world.all_reduce, own > 50, [], (both > 50).view(2, 3).any(0), **how)
                check(world.all_reduce, own[:0], [], own[:0], **how)
                check(world.reduce, own.long(), [1], (total(rig, 3) if me else own).long(), **how)
                check(world.broadcast, own.short(), [1], data(1, 3).short(), **how)
                check(world.all_gather, blank, [own], both, **how)
                check(world.gather, blank, [own, 0], blank if me else both, **how)
                check(world.scatter, blank[:3], [both, 0], own, **how)
                check(world.reduce_scatter, blank[:3], [both, "max"], own, **how)
                check(world.all_to_all, blank, [both], own.repeat(2), **how)
                sent = check([world.send, world.recv][me], own, [1 - me], data(0, 3), **how)
                assert me == 0 or (sent.source_rank() if how else sent) == 0
        eventually(lambda: rig.fake.count("communicators") == 0)


@pytest.mark.parametrize("async_op", [False, True])
def test_the_streams_that_arrays_name_are_honoured(on_stand_in, async_op):
    @on_stand_in(2)
    def _(rig):
        with rig.connect() as world:
            source, part = rig.put(data(rig.rank, 2)), rig.put(torch.zeros(2))
            out, seen = rig.put(torch.zeros(4)), rig.put(torch.zeros(4))
            world.all_gather(ByInterface(out), ByInterface(part))
            rig.synchronize()
            producer, consumer, given = (rig.new_stream() for _ in range(3))
            for stream in [None, SimpleNamespace(__cuda_stream__=lambda: (0, given)), given]:
                with rig.on(producer), rig.held():
                    rig.copy(part, source)
                    arrays = ByInterface(out, consumer), ByInterface(part, producer)
                    work = world.all_gather(*arrays, async_op=async_op, stream=stream)
                    if async_op:
                        work.wait()
                        assert not work.is_completed()
                    with rig.on(consumer):
                        rig.copy(seen, out)
                with rig.on(consumer):
                    assert rig.get(seen).equal(torch.cat([data(0, 2), data(1, 2)]))
                    for tensor in [part, out]:
                        rig.copy(tensor, rig.put(torch.zeros(len(tensor))))
                    rig.synchronize()


def test_the_exchange_table_tells_of_the_current_stream_and_of_read_only_arrays(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        with rig.connect() as world:
            source, tensor = rig.put(data(rig.rank, 2)), rig.put(torch.zeros(2))
            world.all_reduce(ByTable(tensor))
            rig.synchronize()
            ByTable.stream = rig.new_stream()
            with rig.on(ByTable.stream):
                with rig.held():
                    rig.copy(tensor, source)
                    world.all_reduce(ByTable(tensor))
                    time.sleep(0.05)
                assert rig.get(tensor).equal(total(rig, 2))
            for array in [tensor, torch.ones(2)]:
                with pytest.raises(ValueError, match="read-only"):
                    world.all_reduce(ByTable(array, flags=1))


def test_a_graph_gets_scratch_memory_that_nccl_can_register(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        with rig.connect() as world:
            tensor = rig.put(data(rig.rank, 2, 3).t())
            world.all_reduce(ByInterface(tensor))
            rig.synchronize()
            with rig.capture() as graph:
                world.all_reduce(ByInterface(tensor, rig.stream))
            graph.replay()
            assert rig.get(tensor).equal(2 * total(rig, 2, 3).t())


def test_an_array_is_held_until_the_gpu_is_done(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        with rig.connect() as world:
            out, values = rig.put(torch.zeros(4)), data(rig.rank, 2)
            world.all_gather(ByInterface(out), ByInterface(rig.put(values)))
            address = rig.allocate(values.data_ptr(), 8)
            storage = torch._C._construct_storage_from_data_pointer(address, rig.device, 8)
            part = ByInterface(like(values, storage))
            freed = weakref.finalize(part, rig.fake.cuMemFree_v2, c_uint64(address))
            with rig.held():
                world.all_gather(ByInterface(out), part)
                del part
                world.barrier()
                assert freed.alive
            world.all_reduce(ByInterface(out), async_op=True).wait(timeout=30)
            assert not freed.alive


def test_refusals(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        tensor, host = rig.put(torch.ones(2)), torch.ones(2)
        with rig.connect() as world:
            for changes, words in [
                ({"data": (tensor.data_ptr(), True)}, "read-only"),
                ({"data": (host.data_ptr(), False)}, "not in the memory of a GPU"),
                ({"typestr": ">f4"}, "byte order"),
                ({"mask": tensor}, "mask"),
            ]:
                with pytest.raises((TypeError, ValueError), match=f"`array`.*{words}"):
                    world.all_reduce(ByInterface(tensor, **changes))
            with pytest.raises(TypeError, match="`stream`"):
                world.all_reduce(ByInterface(tensor), stream="default")
            with pytest.raises(ValueError, match="any source"):
                world.recv(ByInterface(tensor))
            world.all_reduce(ByInterface(tensor))
