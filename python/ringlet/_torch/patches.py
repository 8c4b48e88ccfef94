"""Functions of torch's that are wrapped, since they go wrong on a group that is not its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringlet._torch.compat import HAS_PYTHON_BACKEND
from ringlet._torch.private import private_names
from ringlet._torch.registry import name_group


@private_names("DDP's built-in FP16_COMPRESS hook fails; use `fp16_compress_hook`")
def replace_builtin_hooks(group_class: type) -> None:
    """On a `group_class`, DDP gets FP16_COMPRESS in Python: in C++ it cannot read our futures."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    original, compress = ddp._register_builtin_comm_hook, dist.BuiltinCommHookType.FP16_COMPRESS

    @functools.wraps(original)
    def register(model: Any, comm_hook_type: Any) -> None:
        if comm_hook_type != compress or not isinstance(model.process_group, group_class):
            return original(model, comm_hook_type)  # type: ignore[no-any-return]
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)

    ddp._register_builtin_comm_hook = register


@private_names("DDP cannot use a group from `shrink_group`; use `ringlet.shrink`")
def intercept_shrunk_groups(backend_class: type, regroup: Callable[[Any, Any], Any]) -> None:
    """Have `shrink_group` return `regroup(backend, its own group)` for a `backend_class`.

    Its own group calls any backend Gloo or NCCL, and DDP then casts ours to Gloo's and crashes.
    """
    if not HAS_PYTHON_BACKEND:
        return
    module: Any = c10d
    original = module._create_shrunk_process_group

    def create(backend: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = original(backend, *args, **kwargs)
        if not isinstance(backend, backend_class):
            return theirs
        module._world.pg_backend_config.pop(theirs, None)
        ours = regroup(backend, theirs)
        name_group(ours, theirs.group_name, theirs.group_desc)
        return ours

    module._create_shrunk_process_group = create


@private_names("beside a default group, a `ringlet.process_group` may raise ValueError for a fault")
def spare_unregistered_groups() -> None:
    """torch logs a failed call, and raises in its place if it has no record of the group."""
    module: Any = dist.c10d_logger
    original = module._get_msg_dict

    @functools.wraps(original)
    def describe(func_name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(func_name, *args, **kwargs)
        except ValueError:
            return {"func_name": func_name}

    module._get_msg_dict = describe


@private_names("a callback that waits for a future holds up the others, and is warned of")
def announce_future_waits(announce: Callable[[], None]) -> None:
    """Call `announce` before a thread sleeps on any future, which `then` may have made of ours."""
    future_class: Any = torch._C.Future
    original = future_class.wait

    @functools.wraps(original)
    def wait(future: Any) -> Any:
        if not future.done():
            announce()
        return original(future)

    future_class.wait = wait
