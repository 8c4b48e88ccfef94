"""What the RINGLET_REPLACE_* variables do to each of the ways in which torch makes a backend.

This runs at `import torch`, so the rest of the adapter is imported only when it is needed.
"""

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist

from ringlet import _autoload
from ringlet._options import replaces, warn_once
from ringlet._torch import compat, registry
from ringlet._torch.construction import is_ours
from ringlet._torch.private import private_names

_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def install(backend: str) -> None:
    """Hands `backend` to ringlet. torch may have put its own creator back since the last time."""
    registry.replace_creator(backend, _autoload.create_group)
    if not compat.HAS_PYTHON_BACKEND:
        _lead_to_creator()
    if backend == "gloo":
        intercept_gloo()


@functools.cache
def intercept_gloo() -> None:
    """The ways to Gloo that pass no creator."""
    if dist.is_gloo_available():
        _intercept_constructor()
    _intercept_added_backends()


@functools.cache
@private_names("RINGLET_REPLACE_GLOO and RINGLET_REPLACE_NCCL have no effect")
def _lead_to_creator() -> None:
    """Before 2.14 torch builds a backend named "gloo" itself, but looks "GLOO" up."""
    config: Any = dist.BackendConfig
    original = config.get_device_backend_map

    @functools.wraps(original)
    def get_map(self: Any) -> Any:
        backends = original(self)
        if sys._getframe(1).f_code.co_name != "_new_process_group_helper":
            return backends
        return {
            device: name.upper() if is_ours(name) else name for device, name in backends.items()
        }

    config.get_device_backend_map = get_map


def _intercept_constructor() -> None:
    """The class itself is changed, since programs import its name from three modules."""
    gloo: Any = dist.ProcessGroupGloo
    original = gloo.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not replaces("gloo"):
            return original(cls)
        if obstacle := _obstacle(cls, args, kwargs, sys._getframe(1).f_code.co_name):
            warn_once(f"RINGLET_REPLACE_GLOO is set, but {obstacle}")
            return original(cls)
        from ringlet._torch.gloo import ConstructedBackend

        return ConstructedBackend(*args, **kwargs)

    gloo.__new__ = staticmethod(new)


def _obstacle(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any], caller: str) -> str | None:
    """Why this ProcessGroupGloo must be a real one, and the way round."""
    # Before 2.16, the Work of a backend in a group of torch's never says that it has completed.
    if torch.__version__ < "2.16.0.dev0":
        return "a ProcessGroupGloo that is constructed directly stays Gloo before torch 2.16"
    if cls is not dist.ProcessGroupGloo:
        return f"the subclass {cls.__name__} stays Gloo; use `ringlet.process_group` there"
    if caller == "_create_process_group_wrapper":
        return "TORCH_DISTRIBUTED_DEBUG=DETAIL still checks other backends' calls through Gloo"
    if kwargs.get("enable_reconfigure") or any(args[4:]):
        return "a reconfigurable ProcessGroupGloo stays Gloo; make it with `init_process_group`"
    return None


@private_names("a backend that is added to a group by hand may go unused, or crash DDP")
def _intercept_added_backends() -> None:
    base: Any = dist.ProcessGroup
    register, set_default = base._register_backend, base._set_default_backend

    def avoid_gloo_as_default(group: Any) -> None:
        """DDP casts the backend of a group that is named "gloo" to Gloo's class, and crashes."""
        from ringlet._torch.backend import Backend

        if group.name() != "gloo":
            return
        for device, backend in registry.backends_of(group).items():
            if isinstance(backend, Backend):
                register(group, torch.device(device), _CUSTOM, backend)
                if group._get_backend(torch.device(device)) is not backend:
                    raise ValueError(
                        "torch cannot tell two third-party backends in one group apart; give the "
                        "ProcessGroupGloo a group of its own, or unset RINGLET_REPLACE_GLOO"
                    )
                set_default(group, _CUSTOM)

    def register_backend(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if _route(group, device, backend_type, backend):
            register(group, device, backend_type, backend)
            avoid_gloo_as_default(group)

    def set_default_backend(group: Any, backend_type: Any) -> None:
        set_default(group, backend_type)
        avoid_gloo_as_default(group)

    base._register_backend, base._set_default_backend = register_backend, set_default_backend


def _route(group: Any, device: torch.device, kind: Any, backend: Any) -> bool:
    """Have one of our groups send the device's calls to `backend`, as torch's own group would.

    Returns False if `backend` is not needed, as it would only replace ringlet by ringlet.
    """
    from ringlet._torch.backend import Backend
    from ringlet._torch.group import Group

    if not isinstance(group, Group) or backend is None or type(backend) is Backend:
        return True
    if isinstance(backend, Backend) and device.type in group._backends:
        return False
    if group._others is None:
        group._others = dist.ProcessGroup(group._store, group.rank(), group.size())
    registry.add_backend(group._others, device.type, kind, backend)
    group._other_types[device.type] = kind
    group._backends.pop(device.type, None)
    return True
