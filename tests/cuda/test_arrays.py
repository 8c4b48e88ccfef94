"""The Communicator on CUDA arrays that it knows only by a protocol."""

import weakref
from ctypes import c_uint64
from types import SimpleNamespace

import pytest
import torch

from cuda_cases.collectives import data, total
from cuda_cases.rigs import like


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


@pytest.mark.parametrize("wrap", [ByInterface, ByDLPack])
def test_every_call(on_gpus, wrap):
    @on_gpus(2)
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
        assert rig.fake.count("communicators") == 0


@pytest.mark.parametrize("async_op", [False, True])
def test_the_streams_that_arrays_name_are_honoured(on_gpus, async_op):
    @on_gpus(2)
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


def test_an_array_is_held_until_the_gpu_is_done(on_gpus):
    @on_gpus(2)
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


def test_refusals(on_gpus):
    @on_gpus(1)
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
