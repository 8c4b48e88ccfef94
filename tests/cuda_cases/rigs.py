"""What a case needs of a GPU, on a real one and on the fake library."""

import contextlib
import ctypes
import functools
import os
import tempfile
import threading
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

import ringlet
from harness import run_processes
from ports import vacant_address


class Rig:
    """One rank's GPU. `put`, `get` and `copy` run on the current stream."""

    timeout_seconds = int(os.environ.get("_RINGLET_TEST_TIMEOUT", 30))
    has_backends = torch.__version__ >= "2.14"

    def __init__(self, rank, size):
        self.rank, self.size = rank, size
        self.store = None

    def put(self, tensor):
        """A CUDA tensor with the values, the strides and the lazy bits of `tensor`."""
        return like(tensor, self.upload(tensor.untyped_storage()))

    def get(self, tensor):
        return like(tensor, self.download(tensor.untyped_storage())).resolve_conj().resolve_neg()

    def connect(self):
        """A `Communicator` of the same ranks."""
        if self.rank == 0:
            self.store.set("address", vacant_address())
        address = self.store.get("address").decode()
        return ringlet.connect(
            rank=self.rank, size=self.size, address=address, timeout=self.timeout_seconds
        )

    def set_timeout(self, seconds):
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))


def launcher(make_rig):
    """The value of the fixture `on_gpus`. `bound` passes `device_id=`."""

    def on_gpus(size, *, bound=False, killed=(), backend="ringlet", **arguments):
        def main(case, folder, rank):
            os.environ["RINGLET_SOCKET_IFNAME"] = "lo"
            rig = make_rig(rank, size)
            rig.store = dist.FileStore(f"{folder}/rigs", -1)
            dist.init_process_group(
                backend,
                store=dist.FileStore(f"{folder}/store", -1),
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=rig.timeout_seconds),
                device_id=rig.device if bound else None,
                **arguments,
            )
            case(rig)
            if dist.is_initialized():
                dist.destroy_process_group()
            rig.finish()

        def run(case):
            with tempfile.TemporaryDirectory() as folder:
                ranks = functools.partial(main, case, folder)
                run_processes(size, ranks, may_die=killed, limit=2 * Rig.timeout_seconds)

        return run

    return on_gpus


def like(tensor, storage):
    facts = {
        "nbytes": storage.nbytes(),
        "data_ptr": storage.data_ptr(),
        "size": tensor.shape,
        "stride": tensor.stride(),
        "dtype": tensor.dtype,
        "device": storage.device,
        "storage_offset": tensor.storage_offset(),
    }
    if storage.device.type == "cuda":
        # The one constructor that does not ask the CUDA runtime for the device.
        made = torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(facts, storage)
    else:
        place = facts["storage_offset"], facts["size"], facts["stride"]
        made = torch.empty(0, dtype=tensor.dtype).set_(storage, *place)
    torch._C._set_conj(made, tensor.is_conj())
    torch._C._set_neg(made, tensor.is_neg())
    return made


class RealRig(Rig):
    #: Elements in a message that NCCL cannot buffer.
    large = 1 << 22

    def __init__(self, rank, size):
        super().__init__(rank, size)
        if torch.cuda.device_count() < size:
            # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self.device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(self.device)
        self.has_float8 = torch.cuda.get_device_capability() >= (9, 0)
        self.default_stream = torch.cuda.default_stream()
        self.new_stream, self.on = torch.cuda.Stream, torch.cuda.stream
        self.gate = torch.zeros(1, dtype=torch.int32).pin_memory()

    def upload(self, storage):
        return storage.cuda()

    def download(self, storage):
        return storage.cpu()

    def copy(self, to, source):
        to.copy_(source)

    def synchronize(self):
        torch.cuda.current_stream().synchronize()

    @contextlib.contextmanager
    def held(self):
        """Nothing on the current stream runs inside the block."""
        opened = self.gate.item() + 1
        stream, flag = torch.cuda.current_stream().cuda_stream, self.gate.data_ptr()
        wait_until_at_least = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait_until_at_least(c_void_p(stream), c_uint64(flag), opened, 0) == 0
        # A host that wrongly waits for the stream then fails its checks, instead of hanging.
        rescue = threading.Timer(10, self.gate.fill_, [opened])
        rescue.start()
        try:
            yield
        finally:
            rescue.cancel()
            self.gate.fill_(opened)

    @contextlib.contextmanager
    def capture(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph

    def finish(self):
        pass


class Fake:
    """The fake library. A call through this raises unless it succeeds."""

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


class FakeRig(Rig):
    """Real CUDA tensors, over the fake library's memory. No torch operator can run on them.

    Two functions of the adapter need the CUDA runtime, and are replaced.
    """

    large = 1000
    has_float8 = True
    default_stream = 0
    device = torch.device("cuda", 0)

    def __init__(self, rank, size, library):
        from ringlet import _cuda
        from ringlet._torch import cuda

        super().__init__(rank, size)
        self.fake, self.stream = Fake(library), self.default_stream
        _cuda.candidates = lambda: ([library], [library])
        cuda.current_stream = lambda ordinal: self.stream
        cuda.future_behind = self.future_behind
        # What `torch.distributed` itself asks the runtime.
        torch.view_as_real = lambda tensor: tensor
        torch.cuda.is_available = lambda: True
        torch.cuda.get_device_capability = lambda device: (9, 0)
        torch.accelerator.device_count = lambda: 2
        torch._C._get_accelerator = lambda: torch.device("cuda")

    def call(self, name, *arguments):
        with self.fake.on_device(self.device.index) as fake:
            getattr(fake, name)(*arguments, c_void_p(self.stream))

    def future_behind(self, stream, ordinal, value):
        with self.on(stream):
            self.synchronize()
        future = torch.futures.Future()
        future.set_result(value)
        return future

    def allocate(self, source, size):
        with self.fake.on_device(self.device.index) as fake:
            address = fake.make("cuMemAlloc_v2", c_size_t(size))
        self.call("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(source), c_size_t(size))
        return address

    def upload(self, storage):
        size = storage.nbytes()
        if size == 0:
            return torch._C._construct_storage_from_data_pointer(0, self.device, 0)
        address = self.allocate(storage.data_ptr(), size)
        uploaded = torch._C._construct_storage_from_data_pointer(address, self.device, size)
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
        self.call("cuMemcpyDtoDAsync_v2", *ends, c_size_t(to.nbytes))

    def synchronize(self):
        self.call("cuStreamSynchronize")

    def new_stream(self):
        with self.fake.on_device(self.device.index) as fake:
            return fake.make("cuStreamCreate", 1)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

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
        with self.on(stream):
            yield SimpleNamespace(replay=lambda: self.call("cuGraphLaunch", graph))
        with self.fake.on_device(self.device.index) as fake:
            fake.cuStreamEndCapture(c_void_p(stream), byref(graph))

    def finish(self):
        assert self.fake.take_violations() == []
