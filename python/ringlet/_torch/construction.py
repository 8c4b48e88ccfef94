"""What torch knows of the group that it is making, and does not pass on to a backend."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig

from ringlet import _autoload
from ringlet._torch import compat, registry


@dataclass
class Construction:
    backends: dict[str, str]
    """The backend's name for each device type."""
    group: Any
    """torch's own ProcessGroup, with the backends made so far."""
    store: dist.Store
    device: torch.device | None


def current_construction() -> Construction | None:
    found = compat.locals_of("_new_process_group_helper")
    try:
        backends = dict(found["backend_config"].get_device_backend_map())
        return Construction(backends, found["pg"], found["prefix_store"], found["device_id"])
    except (AttributeError, KeyError):
        return None


def is_ours(backend: str) -> bool:
    return registry.creator_of(backend) is _autoload.create_group


def is_split_from_default() -> bool:
    """Whether all ranks of the default group come to make the GPUs' side of this group.

    Members and others must answer alike, and torch's own test lets the others wait for members that
    are on another backend, or the members for others that never come.
    """
    found = compat.locals_of("_new_process_group_helper")
    all_come = compat.locals_of("_new_group_with_tag").get("use_local_synchronization") is False
    if not (all_come and found.get("split_from")):
        return False
    backend = BackendConfig(found["backend"]).get_device_backend_map().get("cuda", "")
    return backend != "gloo" and is_ours(backend)
