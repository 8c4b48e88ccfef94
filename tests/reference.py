"""What one process computes, for the ranks' results to be compared with."""

import functools

import torch
import torch.distributed as dist

# torch renamed these in 2.12, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
premul_sum = dist._make_nccl_premul_sum

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOAT8S = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEXES = [torch.complex64, torch.complex128]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *FLOAT8S, *COMPLEXES, *SIGNED, *UNSIGNED, torch.bool]

_COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def ops_for(dtype):
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"]
    return ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"] + ["AVG"] * (dtype != torch.bool)


def reduce(op, tensors, factors):
    """The reduction in rank order: narrow floats in float32, and integers wrapping."""
    dtype = tensors[0].dtype
    if dtype.is_complex:
        parts = [torch.view_as_real(tensor) for tensor in tensors]
        return torch.view_as_complex(reduce(op, parts, factors))
    if dtype.is_floating_point:
        terms = [tensor if dtype.itemsize >= 4 else tensor.float() for tensor in tensors]
    else:
        terms = [tensor if dtype == torch.bool else tensor.long() for tensor in tensors]
    if op == "PREMUL_SUM":
        terms = [term * factor for term, factor in zip(terms, factors, strict=True)]
    total = functools.reduce(_COMBINE[op], terms)
    if op == "AVG" and dtype.is_floating_point:
        total = total / torch.full_like(total, len(terms))
    elif op == "AVG":
        total = total.to(dtype).long().div(len(terms), rounding_mode="trunc")
    return total.to(dtype)


def same_bits(a, b):
    def bits(tensor):
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        return flat.copy_(tensor.reshape(-1)).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))
