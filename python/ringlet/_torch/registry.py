"""torch's own tables of backends and groups, which it has no public way to read or change."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringlet._torch.private import private_names

_native = torch._C._distributed_c10d


def is_under_default_store(store: dist.Store) -> bool:
    """Whether a creator's `store` is what `new_group` gives it: the default group's own, under the
    prefixes of a group and a device."""
    for _ in range(2):
        if not isinstance(store, dist.PrefixStore):
            return False
        store = store.underlying_store
    return dist.is_initialized() and store is c10d._get_default_store()


def is_for_default_group(request: Any) -> bool:
    """Programs make side groups with no global ranks too. torch 2.11 gives no description."""
    return (
        getattr(request, "group_desc", "default_pg") == "default_pg" and not dist.is_initialized()
    )


def creator_of(backend: str) -> object:
    plugin = dist.Backend._plugins.get(backend.upper())
    return plugin and plugin.creator_fn


@private_names("RINGLET_REPLACE_GLOO and RINGLET_REPLACE_NCCL have no effect")
def replace_creator(backend: str, creator: Any) -> None:
    dist.Backend._plugins[backend.upper()] = dist.Backend._BackendPlugin(creator, True)


def backends_of(group: Any) -> dict[str, Any]:
    """The backend of each of the group's device types."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def add_backend(group: Any, device: str, kind: Any, backend: Any) -> None:
    """The last one added also takes the calls that name no device."""
    group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)


def backend_type(backend: str) -> Any:
    return dist.Backend.backend_type_map.get(backend, dist.ProcessGroup.BackendType.CUSTOM)


def make_backend(backend: str, request: Any, store: dist.Store, options: object) -> Any:
    """Make another backend as torch would have, had it gone on after ours."""
    rank, size, timeout = request.group_rank, request.group_size, request.timeout
    plugin = dist.Backend._plugins.get(backend.upper())
    if plugin is not None and plugin.extended_api:
        request.store = store
        return plugin.creator_fn(request, options)
    if plugin is not None:
        return plugin.creator_fn(store, rank, size, timeout)
    if backend == "gloo":
        return _native.ProcessGroupGloo(store, rank, size, timeout=timeout)
    if backend == "nccl" and dist.is_nccl_available():
        nccl: Any = _native.ProcessGroupNCCL
        settings = options if isinstance(options, nccl.Options) else nccl.Options()
        settings._timeout, settings.group_name = timeout, request.group_id
        settings.global_ranks_in_group = request.global_ranks_in_group
        return nccl(store, rank, size, settings)
    raise ValueError(f"ringlet cannot share a group with {backend!r} on this release of torch")


def register_group(group: Any, like: Any, name: str, global_ranks: list[int]) -> None:
    """Make a group that torch did not make known to `torch.distributed`, if it knows `like`."""
    world = c10d._world
    name_group(group, name, name)
    if like not in world.pg_map:
        return
    backend, store = world.pg_map[like]
    world.pg_map[group] = (backend, dist.PrefixStore(f"{name}/", store))
    world.pg_names[group] = name  # type: ignore[assignment]
    world.pg_backend_config[group] = world.pg_backend_config[like]
    world.pg_group_ranks[group] = {label: rank for rank, label in enumerate(global_ranks)}
    world.pg_to_tag[group] = tag = f"ptd:{name}"
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    with private_names("functional collectives cannot use a group from `ringlet.shrink`"):
        # By the name that ranks which are threads may have to skip.
        getattr(dist.distributed_c10d, "_register_process_group")(name, group)  # noqa: B009


def renumber_world(group: Any, moves: dict[int, int]) -> None:
    """The default group has new members, and `moves` gives the new ranks of those that stay. torch
    leaves its tables as they were. A subgroup that has lost a member is aborted."""
    world: Any = dist.group.WORLD
    if group is not world:
        return
    tables: Any = c10d._world.pg_group_ranks
    for subgroup, table in tables.items():
        # torch files the subgroups that this rank is not in under a number.
        if (
            isinstance(subgroup, dist.ProcessGroup)
            and subgroup is not group
            and not table.keys() <= moves.keys()
        ):
            subgroup.abort()
        tables[subgroup] = {moves[old]: rank for old, rank in table.items() if old in moves}
    tables[group] = {rank: rank for rank in range(group.size())}


def group_count() -> int:
    return c10d._world.group_count


def set_group_count(count: int) -> None:
    c10d._world.group_count = count
