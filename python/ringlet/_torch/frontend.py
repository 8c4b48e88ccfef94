"""How `_core` raises torch's exceptions, and reads the tensors that DLPack cannot describe."""

import torch
import torch.distributed as dist

from ringlet import _core, _errors
from ringlet._torch import cuda

_CLASSES: dict[str, type[_errors.Error]] = {
    name: type(name, (kind, dist.DistBackendError), {"__module__": "ringlet"})
    for name, kind in _errors.CLASSES.items()
}


def make_error(kind: str, message: str, ranks: list[int]) -> _errors.Error:
    return _CLASSES[kind](message, ranks)


def _view_of(tensor: object) -> _core.View | None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"it is a {type(tensor).__name__}; pass a tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"it is on {tensor.device}, for which this group has no backend; "
            "move it to the CPU or to CUDA"
        )
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("it is not dense, and only all_reduce takes sparse COO; call `to_dense()`")
    if tensor.is_quantized:
        raise TypeError("it is quantized, and its scale would not travel; pass `int_repr()`")
    if tensor.is_neg() or tensor.is_conj():
        return None
    size = tensor.element_size()
    return _core.View(
        (tensor, tensor.untyped_storage()),
        address=tensor.data_ptr(),
        dtype=str(tensor.dtype).removeprefix("torch."),
        itemsize=size,
        shape=tensor.shape,
        strides=[stride * size for stride in tensor.stride()],
        gpu=tensor.device.index if tensor.is_cuda else None,
    )


FRONTEND = _core.Frontend(make_error, _view_of, cuda.streams_of, cuda.allocate)
