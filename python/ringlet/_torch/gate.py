"""The gate: a call skips torch's dispatcher only if nothing could see that it did.

Here is what may be watching the process. `_core.Gate` adds what may watch a tensor: a subclass,
and autograd. A group adds its hooks. Function modes see a call before it comes here.
"""

import torch

from ringlet import _core
from ringlet._torch import private

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LOSS = "every call takes the dispatcher, which is slower"
_REGISTRY = "_C._distributed_c10d._allow_inflight_collective_as_graph_input"
OBSERVERS = (
    "autograd._profiler_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._are_functorch_transforms_active",
    *(["_C._is_tracing"] if hasattr(torch.jit, "trace") else []),
    _REGISTRY,
)

# What cannot be asked is taken to be watching.
_asks = {path: private.find(path, _LOSS) or True.__bool__ for path in OBSERVERS}

is_open = _core.Gate(_PLAIN, list(_asks.values()), torch.is_grad_enabled).is_open
is_profiling = _asks[OBSERVERS[0]]
registers_works = _asks[_REGISTRY]
"""Whether torch keeps each Work under its tensors, for `wait_tensor`."""


def can_dispatch(method: str, tensors: list[torch.Tensor]) -> bool:
    """The dispatcher would lose the result in a copy of a lazy view, and has no kernel for most
    layouts or for no tensor at all. Such a call skips it whoever is watching."""
    layouts = (torch.strided, torch.sparse_coo) if method == "allreduce" else (torch.strided,)
    plain = [tensor for tensor in tensors if type(tensor) in _PLAIN]
    is_odd = any(t.layout not in layouts or t.is_neg() or t.is_conj() for t in plain)
    return bool(tensors) and not is_odd
