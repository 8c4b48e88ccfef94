"""Pickles a tensor as NumPy does an array: its elements alone, as a buffer that is not copied."""

import ctypes
from functools import partial
from pickle import PickleBuffer
from typing import Any

import torch


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, outermost first."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def reduce_tensor(tensor: Any) -> Any:
    """For a pickler's `dispatch_table`. torch's own way copies the whole storage, twice."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (is_plain and tensor.is_cpu and not vars(tensor)):
        return tensor.__reduce_ex__(5)
    if not tensor.numel():
        # torch's own pickle of the newer types does not load.
        options = {"dtype": tensor.dtype, "device": "cpu", "requires_grad": tensor.requires_grad}
        return partial(torch.empty_strided, **options), (tuple(tensor.shape), tensor.stride())
    # In the order of its memory a transposed or channels-last tensor is contiguous too.
    order = memory_order(tensor)
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    if not dense.data_ptr():
        return tensor.__reduce_ex__(5)
    # `numpy()` would leave the sender's storage unable to resize.
    memory: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    memory.owner = dense
    strides = [dense.stride(order.index(dim)) for dim in range(tensor.ndim)]
    description = tensor.dtype, tuple(tensor.shape), strides, tensor.requires_grad
    return _rebuild_tensor, (PickleBuffer(memory), *description)


def _rebuild_tensor(
    memory: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: list[int], requires_grad: bool
) -> torch.Tensor:
    tensor = torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides).detach()
    # A small one was in the pickle, and costs little to make resizable.
    tensor = tensor.clone() if isinstance(memory, bytearray) else tensor
    return tensor.requires_grad_(requires_grad)
