"""The Communicator on CuPy's arrays and streams."""

from types import SimpleNamespace

import numpy
import pytest
import torch

cupy = pytest.importorskip("cupy")


def test_values(on_gpus):
    @on_gpus(2)
    def _(rig):
        def grid(rank, dtype="float32"):
            return (numpy.arange(24).reshape(4, 6) + 10 * rank).astype(dtype)

        me = rig.rank
        with cupy.cuda.Device(rig.device.index), rig.connect() as world:
            for dtype in ["float16", "float64", "int32", "uint8", "complex64"]:
                for view in [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::2]]:
                    array, expected = cupy.asarray(grid(me, dtype)), grid(me, dtype)
                    view(expected)[...] = view(grid(0, dtype) + grid(1, dtype))
                    world.all_reduce(view(array))
                    numpy.testing.assert_array_equal(array.get(), expected)

            own, both = cupy.asarray(grid(me)), numpy.stack([grid(0), grid(1)])
            described = SimpleNamespace(__cuda_array_interface__=own.__cuda_array_interface__)
            for part in [own, described, torch.as_tensor(own, device=rig.device)]:
                out = cupy.asarray(0 * both)
                world.all_gather(out, part, async_op=True).wait()
                numpy.testing.assert_array_equal(out.get(), both)
            assert (world.send, world.recv)[me](own, 1 - me) == (None, 0)[me]
            numpy.testing.assert_array_equal(own.get(), grid(0))


@pytest.mark.parametrize("how", ["current", "given", "per thread"])
def test_stream_order(on_gpus, how):
    @on_gpus(2)
    def _(rig):
        with cupy.cuda.Device(rig.device.index), rig.connect() as world:
            stream = (
                cupy.cuda.Stream.ptds
                if how == "per thread"
                else cupy.cuda.Stream(non_blocking=True)
            )
            source, array, seen = (cupy.asarray([float(n)] * 4) for n in (rig.rank + 1, 0, 0))
            world.all_reduce(array)
            cupy.cuda.Device().synchronize()
            for async_op in [False, True]:
                with rig.on(torch.cuda.ExternalStream(stream.ptr)), rig.held():
                    array.data.copy_from_device_async(source.data, array.nbytes, stream)
                    with cupy.cuda.Stream.null if how == "given" else stream:
                        given = stream if how == "given" else None
                        work = world.all_reduce(array, async_op=async_op, stream=given)
                        if async_op:
                            work.wait()
                    seen.data.copy_from_device_async(array.data, array.nbytes, stream)
                    assert not stream.done
                assert seen.get(stream).tolist() == [3.0] * 4


def test_graph_capture(on_gpus):
    @on_gpus(2)
    def _(rig):
        cupy.cuda.Device(rig.device.index).use()
        with rig.connect() as world, cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.asarray([1.0] * 4)
            world.all_reduce(array)
            stream.begin_capture()
            world.all_reduce(array)
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch()
            assert array.get().tolist() == [16.0] * 4
