"""Calls that `torch.compile` traces into a graph give the bits of eager ones."""

import torch
import torch.distributed as dist

from harness import World
from reference import all_gather_single, reduce_scatter_single, same_bits

SIZE = 3


def every_traceable_call(tensor):
    total, largest = tensor * 1, tensor.t().contiguous().t()
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    all_gather_single(stack := tensor.new_empty(SIZE * len(tensor), 5), tensor)
    reduce_scatter_single(part := tensor.new_empty(len(tensor) // SIZE, 5), tensor)
    dist.all_to_all_single(swapped := torch.empty_like(tensor), tensor)
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(SIZE)], tensor)
    return [total, largest, stack, part, swapped, *parts]


def test_traced_calls_give_the_bits_of_eager_ones():
    def main(rank):
        traced = torch.compile(every_traceable_call, backend="aot_eager", fullgraph=True)
        for dtype in (torch.bfloat16, torch.int64):
            values = 100 * torch.randn(6000, 5, generator=torch.Generator().manual_seed(rank))
            results = traced(values.to(dtype)), every_traceable_call(values.to(dtype))
            assert all(same_bits(a, b) for a, b in zip(*results, strict=True))

    World("mixed").run(SIZE, main)
