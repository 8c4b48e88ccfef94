"""The stand-in library, crates/ringlet-fake-cuda, as a GPU that torch's tensors can live on."""

import contextlib
import ctypes
import functools
import json
import subprocess
import threading
import warnings
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

import torch

from .rig import Rig

RELAXED = 2


@functools.cache
def build():
    command = ["cargo", "build", "--package", "ringlet-fake-cuda", "--message-format", "json"]
    built = subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True)
    artifacts = (json.loads(line).get("filenames", []) for line in built.stdout.splitlines())
    return next(name for names in artifacts for name in names if name.endswith("fake_cuda.so"))


class Fake:
    """The stand-in. A call through this raises unless it succeeds."""

    def __init__(self, path):
        self.path, self.library = path, ctypes.CDLL(path)
        self.library.fakeTakeViolations.restype = ctypes.c_char_p

    def __getattr__(self, name):
        def call(*arguments):
            assert getattr(self.library, name)(*arguments) == 0, name

        return call

    def make(self, name, *arguments):
        made = c_void_p()
        getattr(self, name)(byref(made), *arguments)
        return made.value

    @contextlib.contextmanager
    def on_device(self, ordinal):
        """Only for the block, so that ringlet finds no context current and must bring its own."""
        self.cuCtxPushCurrent_v2(c_void_p(self.make("cuDevicePrimaryCtxRetain", ordinal)))
        try:
            yield self
        finally:
            self.make("cuCtxPopCurrent_v2")

    def inject(self, name, status):
        self.library.fakeInject(name.encode(), status)

    def count(self, name):
        return self.library.fakeCount(name.encode())

    def take_violations(self):
        return self.library.fakeTakeViolations().decode().splitlines()


class StreamFuture(torch.futures.Future):
    """As torch's future for CUDA: the host never waits for the GPU. A waiter's stream does, and a
    callback runs on a stream of its own."""

    def __init__(self, rig, _gpu=None):
        super().__init__()
        self.rig, self.event = rig, None

    def set_result(self, result):
        self.event = self.rig.record()
        super().set_result(result)

    def wait(self):
        value = super().wait()
        self.rig.wait_for(self.event)
        return value

    def then(self, callback):
        child = StreamFuture(self.rig)

        def run(_):
            with self.rig.on(self.rig.new_stream()):
                try:
                    self.wait()
                    child.set_result(callback(self))
                except Exception as error:
                    child.set_exception(error)

        self.add_done_callback(run)
        return child


class _Current(threading.local):
    stream = 0


class FakeRig(Rig):
    """Real CUDA tensors, over the stand-in's memory. No torch operator can run on them.

    The few functions of the adapter that need the CUDA runtime are replaced.
    """

    large = 1000
    default_stream = 0
    is_capturing = False
    device = torch.device("cuda", 0)

    def __init__(self, rank, size, shared=False, *, library):
        from ringlet import _cuda
        from ringlet._torch import cuda

        super().__init__(rank, size)
        self.fake, self.current = Fake(library), _Current()
        if shared:
            self.fake.inject("board", 1)
        _cuda.candidates = lambda: ([library], [library])
        cuda.current_stream = lambda gpu: self.stream
        cuda.new_storage = lambda nbytes, device: self.upload(torch.UntypedStorage(nbytes))
        cuda.new_future = functools.partial(StreamFuture, self)
        cuda._as_torch_stream = lambda stream, gpu: self.on(stream)
        # What `torch.distributed` itself asks the runtime.
        view_as_real = torch.view_as_real
        torch.view_as_real = lambda tensor: tensor if tensor.is_cuda else view_as_real(tensor)
        torch.cuda.is_available = lambda: True
        torch.cuda.get_device_capability = lambda device: (9, 0)
        torch.cuda.current_device = lambda: self.device.index
        torch.accelerator.device_count = lambda: 2
        torch._C._get_accelerator = lambda: torch.device("cuda")

    @property
    def stream(self):
        return self.current.stream

    def call(self, name, *arguments):
        with self.fake.on_device(self.device.index) as fake:
            getattr(fake, name)(*arguments, c_void_p(self.stream))

    def serve_empty(self):
        """For code of torch's that makes a CUDA tensor of its own."""

        def empty(size, dtype=None, **_):
            return self.put(torch.empty(size, dtype=dtype))

        self.kernels = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            self.kernels.impl("empty.memory_format", empty, "CUDA")

    def record(self):
        with self.fake.on_device(self.device.index) as fake:
            event = c_void_p(fake.make("cuEventCreate", 2))
        self.call("cuEventRecord", event)
        return event

    def wait_for(self, event):
        with self.fake.on_device(self.device.index) as fake:
            fake.cuStreamWaitEvent(c_void_p(self.stream), event, 0)

    def allocate(self, source, size):
        with self.fake.on_device(self.device.index) as fake:
            # As torch's allocator does, so that it may allocate in a capture.
            fake.cuThreadExchangeStreamCaptureMode(byref(mode := ctypes.c_int(RELAXED)))
            try:
                address = fake.make("cuMemAlloc_v2", c_size_t(size))
            finally:
                fake.cuThreadExchangeStreamCaptureMode(byref(mode))
        self.call("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(source), c_size_t(size))
        return address

    def upload(self, storage):
        size = storage.nbytes()
        if size == 0:
            return torch._C._construct_storage_from_data_pointer(0, self.device, 0)
        address = self.allocate(storage.data_ptr(), size)
        uploaded = torch._C._construct_storage_from_data_pointer(address, self.device, size)
        if not self.is_capturing:  # torch keeps that memory for the graph
            weakref.finalize(uploaded, self.free_in_stream_order, address, self.stream)
        return uploaded

    def free_in_stream_order(self, address, stream):
        """As torch's allocator does: later work on the tensor's own stream may get the memory."""
        with self.fake.on_device(self.device.index) as fake:
            fake.cuMemFreeAsync(c_uint64(address), c_void_p(stream))

    def download(self, storage):
        copy = torch.UntypedStorage(storage.nbytes())
        if size := storage.nbytes():
            ends = c_void_p(copy.data_ptr()), c_uint64(storage.data_ptr())
            self.call("cuMemcpyDtoHAsync_v2", *ends, c_size_t(size))
        return copy

    def copy(self, to, source):
        ends = c_uint64(to.data_ptr()), c_uint64(source.data_ptr())
        self.call("cuMemcpyAsync", *ends, c_size_t(to.nbytes))

    def synchronize(self):
        self.call("cuStreamSynchronize")

    def new_stream(self):
        with self.fake.on_device(self.device.index) as fake:
            return fake.make("cuStreamCreateWithPriority", 1, 0)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.current.stream = self.stream, stream
        try:
            yield
        finally:
            self.current.stream = before

    @contextlib.contextmanager
    def held(self):
        gate = c_void_p()
        self.call("fakeCloseGate", byref(gate))
        try:
            yield
        finally:
            self.fake.library.fakeOpenGate(gate)

    @contextlib.contextmanager
    def capture(self):
        graph, stream = c_void_p(), self.new_stream()
        with self.fake.on_device(self.device.index) as fake:
            fake.cuStreamBeginCapture_v2(c_void_p(stream), 0)
        self.is_capturing = True
        with self.on(stream):
            yield SimpleNamespace(
                replay=lambda: self.call("cuGraphLaunch", graph),
                reset=lambda: self.fake.cuGraphDestroy(graph),
            )
        self.is_capturing = False
        with self.fake.on_device(self.device.index) as fake:
            fake.cuStreamEndCapture(c_void_p(stream), byref(graph))

    def finish(self):
        assert self.fake.take_violations() == []
