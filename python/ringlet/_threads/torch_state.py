"""Gives each rank its own copy of what torch keeps once a process, and puts all back afterwards.

Worlds may overlap, so the first to begin makes the changes and the last to end undoes them.
There are two sets. `ISOLATION` is felt by every thread, and lasts only while a caller waits.
`REDIRECTION` is felt by ranks alone, and lasts until the last of them has ended: one that is stuck
past the end of its world must never wake up to find the process's real group.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _python_dispatch

from ringlet._threads import identity
from ringlet._torch.private import private_names

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d
_ABSENT = object()
_NO_FUNCTIONAL = "functional collectives and DTensor do not work on ranks that are threads"
_REGISTRY_CHANGES = (
    "_register_process_group",
    "_unregister_process_group",
    "_unregister_all_process_groups",
)

TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
"""With `group_count`, the properties of torch's `_World` that lead to module globals."""

_OwnWorld = type("_OwnWorld", (_c10d._World,), dict.fromkeys((*TABLES, "group_count")))


def make_world() -> Any:
    """An empty record of process groups, for one rank."""
    world = _OwnWorld()
    vars(world).update({table: {} for table in TABLES}, group_count=0)
    return world


def prepare_thread(world: Any) -> None:
    """Set up what torch keeps for each thread, on one that is to act for a rank."""
    # A device's autograd thread would serve all ranks, and so wait for itself in a collective.
    torch.autograd.set_multithreading_enabled(False)

    ISOLATION.extend(lambda _: _register_only(world.pg_names))


def clear_thread() -> None:
    ISOLATION.extend(lambda _: _register_only({}))


def _has_own_registries() -> bool:
    return hasattr(_native, "_set_thread_isolation_mode")


@private_names(_NO_FUNCTIONAL)
def _register_only(names: dict[Any, str]) -> None:
    if not _has_own_registries():
        return
    _native._unregister_all_process_groups()
    for group, name in list(names.items()):
        _native._register_process_group(name, group)


class _Changes:
    """In force from the first `acquire` to the last `release`."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make = make
        self._lock = threading.RLock()
        self._holders: set[object] = set()
        self._undo = ExitStack()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def acquire(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if len(self._holders) == 1:
                self._make(self._undo)

    def extend(self, make: Callable[[ExitStack], None]) -> None:
        """Call `make`, but only if the changes are in force, and while they stay so."""
        with self._lock:
            if self._holders:
                make(self._undo)

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._undo.close()


def _preserve(undo: ExitStack, owner: object, name: str) -> None:
    value = vars(owner).get(name, _ABSENT)
    if value is not _ABSENT:
        undo.callback(setattr, owner, name, value)


def _isolate(undo: ExitStack) -> None:
    # `init_process_group` writes these.
    _preserve(undo, sys, "excepthook")
    _preserve(undo, _c10d, "_backend")
    _preserve(undo, _c10d, "_default_pg_init_method")
    with private_names("torch's logs may name the wrong rank after `run_threads`"):
        undo.callback(_native._set_global_rank, dist.get_rank() if dist.is_initialized() else -1)
    # A dispatch mode saves and restores these, which goes wrong when threads interleave.
    for name in [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]:
        _preserve(undo, _python_dispatch, name)
    # Functional collectives find groups by name, and every rank has a group "0".
    with private_names(_NO_FUNCTIONAL):
        undo.callback(_native._set_thread_isolation_mode, False)
        _native._set_thread_isolation_mode(True)
    undo.callback(delattr, DeviceMesh, "_thread_id")
    DeviceMesh._thread_id = _MeshOwner()  # type: ignore[assignment]
    _pass_ranks_on(undo)
    # It records one rank a process, and warns of each group that has another.
    _skip_on_ranks(undo, "_maybe_attach_flight_recorder")
    if not _has_own_registries():
        for name in _REGISTRY_CHANGES:
            _skip_on_ranks(undo, name)


class _MeshOwner:
    """Makes the meshes of different ranks unequal. DTensor caches a rank's plans by mesh."""

    def __set__(self, mesh: DeviceMesh, thread_id: int | None) -> None:
        rank = identity.current()
        vars(mesh)["_thread_id"] = thread_id if rank is None else rank.serial
        if rank is not None:
            # Imported under no lock of ours: another rank may be importing it too.
            importlib.import_module("torch.distributed.tensor")
            ISOLATION.extend(_guard_dtensor)


_fake_mode_lock = threading.RLock()


@private_names("DTensor may fail or leak on ranks that are threads")
def _guard_dtensor(undo: ExitStack) -> None:
    propagator = sys.modules["torch.distributed.tensor._sharding_prop"].ShardingPropagator
    if getattr(propagator, "_fake_mode_lock", _fake_mode_lock) is not _fake_mode_lock:
        _preserve(undo, propagator, "_fake_mode_lock")
        propagator._fake_mode_lock = _fake_mode_lock
        # These have no bound, and would keep every rank's meshes and groups for ever.
        redistribute = sys.modules["torch.distributed.tensor._redistribute"]
        undo.callback(redistribute._gen_transform_infos.cache_clear)
        undo.callback(redistribute._planner_cache.clear)


def _redirect(undo: ExitStack) -> None:
    # Its class changes, not the object, since some of torch's modules import it by name.
    real = _c10d._world
    base: Any = type(real)

    def read(_: object, name: str) -> object:
        rank = identity.current()
        return base.__getattribute__(real, name) if rank is None else getattr(rank.world, name)

    def write(_: object, name: str, value: object) -> None:
        rank = identity.current()
        base.__setattr__(real, name, value) if rank is None else setattr(rank.world, name, value)

    undo.callback(object.__setattr__, real, "__class__", base)
    real.__class__ = type(base.__name__, (base,), {"__getattribute__": read, "__setattr__": write})


def _pass_ranks_on(undo: ExitStack) -> None:
    """A thread that a rank starts, as an asynchronous checkpoint does, acts for that rank."""
    plain_start = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        if rank := identity.current():
            run = thread.run
            vars(thread)["run"] = lambda: rank.take_over_thread(run)
        plain_start(thread)

    _preserve(undo, threading.Thread, "start")
    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _skip_on_ranks(undo: ExitStack, name: str) -> None:
    if function := getattr(_c10d, name, None):
        _preserve(undo, _c10d, name)
        setattr(_c10d, name, lambda *a, **k: None if identity.current() else function(*a, **k))


ISOLATION = _Changes(_isolate)
REDIRECTION = _Changes(_redirect)
