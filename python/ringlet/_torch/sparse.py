"""all_reduce of sparse COO tensors: every rank gets every rank's entries, and adds them alike."""

import threading
import weakref
import zlib
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ReduceOp

from ringlet import _core
from ringlet._torch import compat
from ringlet._torch.work import Work

_COLLECT = _core.OpSpec("sparse all_reduce", input="tensor")
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}
"""Those whose sparse tensors torch can add."""
_latest: "weakref.WeakValueDictionary[int, SparseSum]" = weakref.WeakValueDictionary()


def start_if_sparse(comm: _core.Communicator, args: tuple[Any, Any]) -> Work | None:
    """`args` are those of torch's `allreduce`."""
    tensors, opts = args
    if [getattr(tensor, "is_sparse", False) for tensor in tensors] != [True]:
        return None
    tensor = compat.complex_behind(tensors[0])
    # The entries are read now, so an earlier sum into the same tensor has to end first.
    if (earlier := _latest.get(id(tensor))) is not None:
        earlier.wait()
    work = _latest[id(tensor)] = SparseSum(comm, tensor, opts.reduceOp)
    return work


class SparseSum(Work):
    """Starts the exchange. The tensor is replaced when it ends, whether or not anyone waits."""

    def __init__(self, comm: _core.Communicator, tensor: torch.Tensor, op: ReduceOp) -> None:
        name = op.op.name
        if name not in ("SUM", "AVG"):
            raise TypeError("all_reduce: `op` must be SUM or AVG for a sparse tensor")
        if tensor.dtype not in _DTYPES or (tensor.dtype == torch.bool and name == "AVG"):
            raise TypeError(f"all_reduce: a sparse {tensor.dtype} has no {name}; convert `tensor`")
        if not (tensor.is_cpu or comm.is_staged):
            raise ValueError("all_reduce: a sparse `tensor` must be on the CPU; NCCL has none")
        self._divisor = comm.size if name == "AVG" else 1
        self._lock = threading.Lock()
        self._applied = False
        self._parts: list[bytes] = []
        entries = tensor.detach().coalesce().cpu()
        packed = torch.cat([_as_bytes(entries.indices()), _as_bytes(entries.values())])
        # The number of entries may differ between ranks; nothing else may.
        alike = (tuple(tensor.shape), tensor.dtype, tensor.sparse_dim(), self._divisor)
        tag = zlib.crc32(repr(alike).encode())
        super().__init__()
        self.inner, self.outputs = comm.submit(_COLLECT, packed, None, tag, True), [tensor]
        self.get_future()

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        super().wait(timeout)
        with self._lock, torch.inference_mode(self.outputs[0].is_inference()), torch.no_grad():
            if not self._applied:
                self._parts += map(bytes, self.inner._take_collected() or ())
                [tensor] = self.outputs
                tensor.copy_(self._total().to(tensor.device))
                if tensor.is_cuda:
                    # This may be any thread, with any stream.
                    torch.cuda.current_stream(tensor.device).synchronize()
                self._applied = True
        return True

    def is_completed(self) -> bool:
        return super().is_completed() and (self.exception() is not None or self.wait())

    def _total(self) -> torch.Tensor:
        like = self.outputs[0]
        parts = [_unpack(packed, like) for packed in self._parts]
        indices = torch.cat([indices for indices, _ in parts], dim=1)
        values = torch.cat([values for _, values in parts])
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
        total = torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=True)
        total = total.coalesce()
        if self._divisor > 1:
            sums = torch.view_as_real(total.values()) if values.is_complex() else total.values()
            sums.div_(self._divisor, rounding_mode=None if sums.is_floating_point() else "trunc")
        return total.to(like.dtype)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)


def _unpack(packed: bytes, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dims, dense_shape = like.sparse_dim(), like.shape[like.sparse_dim() :]
    count = len(packed) // max(1, 8 * dims + dense_shape.numel() * like.element_size())

    def read(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        if not data:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)

    cut = 8 * dims * count
    indices = read(packed[:cut], torch.int64, (dims, count))
    return indices, read(packed[cut:], like.dtype, (count, *dense_shape))
