"""The gate: a call skips torch's dispatcher only if nothing could see that it did.

Here is what may be watching the process. `_core.Gate` adds what may watch a tensor: a subclass,
and autograd. A group adds its hooks.
"""

import torch

from ringlet import _core
from ringlet._torch import private

_LOSS = "every call takes the dispatcher, which is slower"
_REGISTRY = "_C._distributed_c10d._allow_inflight_collective_as_graph_input"
OBSERVERS = (
    "autograd._profiler_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._is_torch_function_mode_enabled",
    "_C._are_functorch_transforms_active",
    "_C._is_tracing",
    _REGISTRY,
)

# What cannot be asked is taken to be watching.
_asks = {path: private.find(path, _LOSS) or True.__bool__ for path in OBSERVERS}

is_open = _core.Gate(
    [torch.Tensor, torch.nn.Parameter], list(_asks.values()), torch.is_grad_enabled
).is_open
registers_works = _asks[_REGISTRY]
"""Whether torch keeps each Work under its tensors, for `wait_tensor`."""
