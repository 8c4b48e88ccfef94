"""A real GPU. One is enough."""

import contextlib
import ctypes
import os
import threading
from ctypes import c_uint64, c_void_p

import torch

from .rig import Rig


class RealRig(Rig):
    #: Elements in a message that NCCL cannot buffer.
    large = 1 << 22

    def __init__(self, rank, size, shared=False):
        super().__init__(rank, size)
        if torch.cuda.device_count() < size and not shared:
            # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self.device = torch.device("cuda", 0 if shared else rank % torch.cuda.device_count())
        torch.cuda.set_device(self.device)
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
