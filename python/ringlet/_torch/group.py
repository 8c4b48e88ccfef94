"""The ProcessGroup that users hold.

A call that the gate lets through goes straight to the adapter, which is several times quicker than
the dispatcher. Any other takes torch's route, and reaches the same adapter through the Backend.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringlet._torch import compat, dispatch, gate, patches, registry
from ringlet._torch.adapter import Adapter
from ringlet._torch.backend import Backend
from ringlet._torch.monitored import monitored_barrier
from ringlet._torch.operations import OPERATIONS, Operation
from ringlet._torch.overloads import full_arguments
from ringlet._torch.work import wrap

_Base: Any = dist.ProcessGroup


class Group(compat.GroupBase):  # type: ignore[misc]
    """`others` is torch's own group, with the backends of the device types in `other_types`."""

    # What every call reads. The base for older releases has a dictionary already.
    __slots__ = ("_comm", "_is_hooked", "_other_types", *["__dict__"] * compat.HAS_PYTHON_BACKEND)

    def __init__(
        self,
        store: dist.Store,
        adapter: Adapter,
        others: Any = None,
        other_types: dict[str, Any] | None = None,
    ) -> None:
        rank_info = adapter.comm.rank, adapter.comm.size
        # torch 2.11 cannot construct a subclass with a store.
        super().__init__(*((store, *rank_info) if compat.HAS_PYTHON_BACKEND else rank_info))
        self._adapter, self._comm = adapter, adapter.comm
        self._store = store
        self._recorder: Any = None
        self._others = others
        self._other_types = other_types or {}
        self._backends = {device: Backend(adapter, device) for device in adapter.devices}
        # Hooks see only what passes through the dispatcher.
        self._is_hooked = compat.wants_every_call_dispatched()
        for device, kind in self._other_types.items():
            registry.add_backend(self, device, kind, registry.backends_of(others)[device])
        if compat.HAS_PYTHON_BACKEND:
            # torch keeps one backend of each type, whatever the devices. Its C++ asks that one
            # whether to coalesce, which messages on a GPU need and those on the CPU do not mind.
            backend = self._backends.get("cuda") or self._backends["cpu"]
            for device in self._backends:
                registry.add_backend(self, device, _Base.BackendType.CUSTOM, backend)
        if adapter.bound_device is not None:
            self.bound_device_id = adapter.bound_device

    def _named(self, name: str, description: str) -> "Group":
        registry.name_group(self, name, description)
        self._recorder = compat.attach_flight_recorder(self)
        return self

    def getBackendName(self) -> str:
        return "ringlet"

    def _get_backend(self, device: torch.device) -> Any:
        return self._backends.get(device.type) or super()._get_backend(device)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        if not isinstance(opts, dist.BarrierOptions):
            timeout, opts = timeout or opts, dist.BarrierOptions()
            opts.timeout = timeout or opts.timeout
        if self._other_types and opts.device is None:
            named = torch.device("cuda", opts.device_ids[0]) if opts.device_ids else None
            device = named or self.bound_device_id or torch.device("cpu")
        else:
            device = self._adapter.barrier_device(opts)
        if device.type in self._other_types:
            return self._others.barrier(_barrier_on(device, opts))
        if compat.HAS_PYTHON_BACKEND and (self._is_hooked or not gate.is_open((), 0)):
            with dispatch.catching_works() as caught:
                return dispatch.own_work(_Base.barrier(self, opts), caught)
        return self._adapter.barrier(device, opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        if "cpu" in self._other_types:
            self._others.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)
        else:
            monitored_barrier(self._comm, timeout, wait_all_ranks)

    def start_coalescing(self, device: torch.device) -> None:
        if device.type in self._other_types:
            self._others._start_coalescing(device)
        else:
            self._adapter.start_coalescing(device)

    def end_coalescing(self, device: torch.device) -> Any:
        if device.type in self._other_types:
            return self._others._end_coalescing(device)
        return self._adapter.end_coalescing(device)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Any:
        name = group_name or f"{self.group_name}:split:{list(ranks)}"
        description = group_desc or f"{self.group_desc}:split"
        wanted = {device.type for device in device_types or ()} or registry.backends_of(self).keys()
        other_types = {d: kind for d, kind in self._other_types.items() if d in wanted}
        others = None
        if other_types:
            theirs = opts if isinstance(opts, compat.BackendOptions) else None
            devices = [torch.device(device) for device in other_types]
            others = self._others.split_group(ranks, timeout, theirs, name, description, devices)
        ours = [device for device in self._backends if device in wanted]
        if self.rank() not in ranks or not ours:
            self._comm.skip_split()
            return others if self.rank() in ranks else None
        adapter = self._adapter.split(ranks, name, timeout, opts, devices=ours, all_come=True)
        group = Group(dist.PrefixStore(f"{name}/", self._store), adapter, others, other_types)
        return group._named(name, description)

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._is_hooked = True
        return super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._is_hooked = True
        return super().register_post_hook(*args, **kwargs)

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.set_timeout(timeout)
        if self._other_types:
            self._others.set_timeout(timeout)

    def abort(self) -> None:
        self._comm.abort("abort() was called")
        if self._other_types:
            self._others.abort()

    def shutdown(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.remove()
        self._comm.close()
        if self._other_types:
            self._others.shutdown()

    def _get_sequence_number_for_group(self) -> int:
        return self._comm.issued()

    def _belongs_to_others(self, arguments: Sequence[Any]) -> bool:
        devices = {tensor.device.type for tensor in _tensors_in(arguments)}
        if len(devices) > 1:
            raise ValueError(f"the tensors of one call are on {sorted(devices)}; move them to one")
        return devices <= self._other_types.keys() and bool(devices)


def _barrier_on(device: torch.device, opts: Any) -> Any:
    placed: Any = dist.BarrierOptions()
    placed.device, placed.device_ids = device, opts.device_ids
    placed.timeout, placed.asyncOp = opts.timeout, opts.asyncOp
    return placed


def _tensors_in(arguments: Sequence[Any]) -> list[torch.Tensor]:
    tensors = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += _tensors_in(argument)
    return tensors


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_unwrapped(item) for item in argument]
    return compat.unwrap(argument) if isinstance(argument, torch.Tensor) else argument


def _offer(name: str, operation: Operation) -> None:
    base, full_form = getattr(_Base, name), operation.forms[0]
    arity, last = len(full_form), operation.options or int
    operands = 2 if "input" in full_form[1] else 1
    run, is_posted = operation.run, not (operation.options or compat.HAS_PYTHON_BACKEND)
    # Its callers in C++ would crash on None.
    ended = wrap(None, []) if operation.name == "all_to_all_single" else None

    def method(self: Group, *args: Any, **kwargs: Any) -> Any:
        if self._other_types and self._belongs_to_others((args, list(kwargs.values()))):
            return base(self._others, *args, **kwargs)
        if kwargs or len(args) != arity or type(args[-1]) is not last:
            args = full_arguments(operation, args, kwargs)
        if is_observed := self._is_hooked or not gate.is_open(args, operands):
            tensors = _tensors_in(args[:operands])
            if compat.reaches_backend(name) and gate.can_dispatch(name, tensors):
                with dispatch.catching_works() as caught:
                    return dispatch.own_work(base(self, *args), caught)
            args = tuple(_unwrapped(args))
        work = self._adapter.post(operation, args) if is_posted else run(self._comm, args)
        if is_observed and work is not None and gate.registers_works():
            compat.register_work(work)
        return work or ended

    # pybind11 lets a call through to the dispatcher only from a frame with the method's name.
    method.__code__ = method.__code__.replace(co_name=name)
    compat.hide_from_compiler(method)
    setattr(Group, name, method)


def _offer_as_alias(older: str, newer: str) -> None:
    # torch falls back on an override of the older name, which would keep a call from ever
    # reaching the dispatcher. So there is none while a call is on its way there.
    def find(self: Group) -> Any:
        if dispatch.is_under_way():
            return getattr(super(Group, self), older)
        return getattr(self, newer)

    setattr(Group, older, property(find))


for _name, _operation in OPERATIONS.items():
    if hasattr(_Base, _name):
        _offer(_name, _operation)
for _older, _newer in compat.OLDER_SPELLINGS.items():
    if compat.HAS_PYTHON_BACKEND and hasattr(_Base, _older):
        _offer_as_alias(_older, _newer)
    elif hasattr(_Base, _older):
        _offer(_older, OPERATIONS[_newer])
compat.hide_from_compiler(Group.barrier)
patches.replace_builtin_hooks(Group)
patches.spare_unregistered_groups()
patches.intercept_shrunk_groups(
    Backend, lambda backend, theirs: Group(theirs.get_group_store(), backend.adapter)
)
