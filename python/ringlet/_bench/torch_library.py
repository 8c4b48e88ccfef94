"""Any backend of `torch.distributed`, called as a user calls it."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ringlet._bench.timing import Array, Call, round_trip


def _newest(*names: str) -> Any:
    """An older spelling warns, or detours through the newer one."""
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


_OUT_OF_PLACE = {
    "reduce_scatter": _newest("reduce_scatter_single", "reduce_scatter_tensor"),
    "all_gather": _newest("all_gather_single", "all_gather_into_tensor"),
    "all_to_all": dist.all_to_all_single,
}


class TorchLibrary:
    """A `timing.Library` over `group`, or over the default group."""

    def __init__(self, group: Any = None, empty: Any = np.empty) -> None:
        self.empty = empty
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group = {} if group is None else {"group": group}

    def bind(self, collective: str, output: Array, input: Array, dtype: str) -> Call:
        if collective == "barrier":
            return partial(dist.barrier, **self._group)
        kind = getattr(torch, dtype)
        target = torch.from_numpy(output).view(kind)
        if collective == "all_reduce":
            return partial(dist.all_reduce, target, **self._group)
        if collective == "broadcast":
            return partial(dist.broadcast, target, 0, **self._group)
        source = torch.from_numpy(input).view(kind)
        if collective == "round_trip":
            send, recv = partial(dist.send, **self._group), partial(dist.recv, **self._group)
            return round_trip(self.rank, send, recv, target, source)
        return partial(_OUT_OF_PLACE[collective], target, source, **self._group)

    def barrier(self) -> None:
        # `dist.barrier` may pick a GPU.
        self.maximum(0)

    def maximum(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, **self._group)
        return tensor.item()
