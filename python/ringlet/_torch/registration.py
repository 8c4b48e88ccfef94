"""Makes the group that torch asks for, and finds the adapter behind a group."""

import contextlib
from typing import Any

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from ringlet import _autoload, _core, _launchers
from ringlet._options import Duration, Options, inherit, make_config, warn_once
from ringlet._torch import compat, registry
from ringlet._torch.adapter import Adapter, own_options
from ringlet._torch.backend import Backend
from ringlet._torch.construction import (
    Construction,
    current_construction,
    is_ours,
    is_split_from_default,
)
from ringlet._torch.frontend import FRONTEND
from ringlet._torch.group import Group
from ringlet._torch.nccl import CudaOptions


def create_group(request: Any, options: object) -> Group | Backend:
    """The creator that torch calls, with what it knows of the group and the `pg_options`."""
    construction = current_construction()
    is_staged = construction is not None and construction.backends.get("cuda") == "gloo"
    cuda = CudaOptions(is_staged).updated(options)
    if getattr(request, "enable_reconfigure", False):
        return _create_reconfigurable(request, options, cuda, construction)
    if construction is None:
        # With no view of the other devices' backends, let torch assemble the group.
        return Backend(_make_adapter(request, options, ["cpu", "cuda"], cuda), "cpu")
    backends, (ours, others) = construction.backends, _divide_devices(construction)
    global_rank = dist.get_rank() if request.global_ranks_in_group else request.group_rank
    for backend, name in _autoload.REPLACEABLE.items():
        if global_rank == 0 and any(backends[device] == backend for device in ours):
            variable = f"RINGLET_REPLACE_{backend.upper()}"
            warn_once(f"{variable} is set: groups that ask for {name} get ringlet")

    adapter = _make_adapter(request, options, ours, cuda)
    try:
        _complete(construction, others, request, None if isinstance(options, Options) else options)
        parent = adapter_of(dist.group.WORLD) if is_split_from_default() else None
        adapter.connect(construction.device, parent, request.global_ranks_in_group)
    except BaseException:
        adapter.comm.close()
        raise
    other_types = {device: registry.backend_type(name) for device, name in others.items()}
    group = Group(construction.store, adapter, construction.group, other_types)
    return group._named(request.group_id, getattr(request, "group_desc", ""))


def _create_reconfigurable(
    request: Any, options: object, cuda: CudaOptions, construction: Construction | None
) -> Group:
    from ringlet._torch.reconfigure import ReconfigurableGroup

    ours, others = _divide_devices(construction) if construction else ([], {})
    if construction is None or others:
        raise ValueError('`enable_reconfigure` needs one backend for all devices; pass "ringlet"')
    group = ReconfigurableGroup(request, construction.store, ours, own_options(options), cuda)
    if construction.device is not None:
        group._adapter.connect(construction.device)
        group.bound_device_id = construction.device
    return group._named(request.group_id, request.group_desc)


def _divide_devices(construction: Construction) -> tuple[list[str], dict[str, str]]:
    """The device types that are ringlet's, and the backends of the others."""
    backends = construction.backends
    ours = [d for d, name in backends.items() if is_ours(name)]
    others = {device: name for device, name in backends.items() if device not in ours}
    for device in (*ours, *others):
        if device != device.strip():
            raise ValueError(f"torch takes the blank in {device!r} for part of the name; remove it")
    for device in ours:
        if device not in ("cpu", "cuda"):
            raise ValueError(f"ringlet serves cpu and cuda, not {device}; name another backend")
    for name in others.values():
        if registry.backend_type(name) == dist.ProcessGroup.BackendType.CUSTOM:
            raise ValueError(
                f"torch cannot tell two third-party backends in one group apart; "
                f"give {name!r} a group of its own"
            )
    return ours, others


def _make_adapter(request: Any, options: object, devices: list[str], cuda: CudaOptions) -> Adapter:
    if isinstance(options, _core.Communicator):
        # Threads as ranks, and `run_elastic`, bring a communicator that is connected already.
        return Adapter(options, devices, None, cuda)
    store, rank, size = request.store, request.group_rank, request.group_size
    # Over any other store, the ranks that torch was given say nothing of who will come.
    is_subgroup = bool(request.global_ranks_in_group) and registry.is_under_default_store(store)
    ranks = list(request.global_ranks_in_group if is_subgroup else range(size))
    if is_subgroup and (len(ranks) != size or ranks[rank : rank + 1] != [dist.get_rank()]):
        raise ValueError(
            f"global rank {dist.get_rank()} is not rank {rank} of {size} in {ranks}; to number a "
            "group freely, make it with `ringlet.process_group`"
        )
    world = adapter_of(dist.group.WORLD) if is_subgroup else None
    settings = inherit(world.options if world else None, own_options(options))
    config = make_config(request.group_id, ranks, request.timeout, settings)
    if world is not None and world.comm.can_split(config):
        return Adapter(world.comm.split(FRONTEND, ranks, config, devices), devices, settings, cuda)
    if not registry.is_for_default_group(request):
        return Adapter(_join_and_tidy(store, rank, config, devices), devices, settings, cuda)
    _launchers.warn_of_leftovers(rank, size)
    host, job = compat.store_host(store), _launchers.job_name(size)
    comm = _core.Communicator.join(FRONTEND, store, host, rank, config, devices, job)
    return Adapter(comm, devices, settings, cuda)


def _join_and_tidy(
    store: dist.Store, rank: int, config: _core.GroupConfig, devices: list[str]
) -> _core.Communicator:
    """Leaves no key, so whoever comes to the store later waits for the next group there."""
    comm = _core.Communicator.join(FRONTEND, store, compat.store_host(store), rank, config, devices)
    if rank == 0:
        # A store that is written in Python need not be able to delete.
        with contextlib.suppress(RuntimeError):
            store.delete_key(_core.RENDEZVOUS_KEY)
    return comm


def process_group(
    store: dist.Store,
    rank: int,
    size: int,
    *,
    timeout: Duration | None = None,
    options: Options | None = None,
) -> dist.ProcessGroup:
    """Return a group of the `size` processes that call this with one store, once all have come.

    They may be of different jobs, and need no default group. torch keeps no record of the group:
    name its ranks by `group_src=` and `group_dst=`, and close it with its `shutdown()`.

    Args:
        store: Any of torch's stores, or ringlet's. The group does not need it afterwards.
        rank: This process's number in the group, from 0.
        size: The number of members.
        timeout: How long this, and each later call, waits for a peer; by default 30 minutes.
        options: Settings in place of the `RINGLET_*` variables.
    """
    if not isinstance(store, dist.Store):
        raise TypeError(f"`store` is a {type(store).__name__}; pass a `torch.distributed.Store`")
    if not isinstance(options, Options | None):
        raise TypeError(f"`options` is a {type(options).__name__}; pass a `ringlet.Options`")
    if not 0 <= rank < size:
        raise ValueError(f"`rank` is {rank}, but must be from 0 to below `size`, {size}")
    timeout = default_pg_timeout if timeout is None else timeout
    config, devices = make_config("process_group", range(size), timeout, options), ["cpu", "cuda"]
    comm = _join_and_tidy(store, rank, config, devices)
    group = Group(store, Adapter(comm, devices, options))
    registry.name_group(group, comm.name, comm.name)
    return group


def _complete(
    construction: Construction, others: dict[str, str], request: Any, options: object
) -> None:
    """Add the other backends that torch has yet to make, since it stops at ours."""
    group = construction.group
    made = registry.backends_of(group)
    for device, name in others.items():
        store = dist.PrefixStore(f"{device}/", construction.store)
        backend = made.get(device) or registry.make_backend(name, request, store, options)
        registry.add_backend(group, device, registry.backend_type(name), backend)
    if others:
        registry.name_group(group, request.group_id, getattr(request, "group_desc", ""))


def adapter_of(group: Any) -> Adapter | None:
    if isinstance(group, Group):
        return group._adapter
    # Where torch assembled the group, our Backend is inside.
    backends = registry.backends_of(group).values() if isinstance(group, dist.ProcessGroup) else ()
    return next((backend.adapter for backend in backends if isinstance(backend, Backend)), None)


def require_adapter(group: object) -> Adapter:
    if group is None and not dist.is_initialized():
        raise ValueError("there is no default group; call `init_process_group`, or pass `group`")
    adapter = adapter_of(group or dist.group.WORLD)
    if adapter is None:
        raise ValueError(f"`group` is not one of ringlet's that this rank is in: {group!r}")
    return adapter


def adopt_survivors(old: object, comm: _core.Communicator) -> Group:
    """A ProcessGroup over `comm`, which `shrink` made from `old`."""
    like: Any = old or dist.group.WORLD
    parent = require_adapter(like)
    adapter = Adapter(comm, parent.devices, parent.options, parent.cuda)
    adapter.connect(parent.bound_device)
    group = Group(dist.PrefixStore(f"{comm.name}/", like.get_group_store()), adapter)
    registry.register_group(group, like, comm.name, comm.global_ranks)
    return group
