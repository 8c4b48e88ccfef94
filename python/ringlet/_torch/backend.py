"""The Backend through which torch's dispatcher reaches the adapter."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringlet._core import OpSpec
from ringlet._errors import PeerTimeoutError
from ringlet._shared import empty
from ringlet._torch import compat, dispatch, gate, registry
from ringlet._torch.adapter import Adapter
from ringlet._torch.construction import is_split_from_default
from ringlet._torch.monitored import monitored_barrier
from ringlet._torch.nccl import NcclNames
from ringlet._torch.operations import BARRIER, OPERATIONS, Operation
from ringlet._torch.overloads import full_arguments
from ringlet._torch.work import Work, failure_code


class Backend(NcclNames, compat.BackendBase):  # type: ignore[misc]
    """One device type's side of a group."""

    # The inherited properties would call these, and so themselves, for ever.
    supports_splitting = True
    supports_shrinking = True
    supports_window = False
    supports_abort_hooks = False
    supports_time_estimate = False
    _supports_time_estimate = False

    def __init__(self, adapter: Adapter, device_type: str) -> None:
        if compat.HAS_PYTHON_BACKEND:
            super().__init__(adapter.comm.rank, adapter.comm.size)
        self.adapter = adapter
        self._device = torch.device(device_type)

    @property
    def supports_coalescing(self) -> bool:
        # On the CPU `batch_isend_irecv` then gives a Work for each message, as with Gloo.
        return self._device.type != "cpu"

    @property
    def supports_reconfigure(self) -> bool:
        return self.adapter.reconfigurable is not None

    def get_reconfigure_handle(self) -> Any:
        return self._reconfigurable_group().get_reconfigure_handle()

    def reconfigure(self, opts: Any) -> Any:
        return self._reconfigurable_group().reconfigure(opts)

    def _reconfigurable_group(self) -> Any:
        if self.adapter.reconfigurable is None:
            raise RuntimeError("this group cannot be reconfigured; pass `enable_reconfigure=True`")
        return self.adapter.reconfigurable()

    @property
    def options(self) -> Any:
        return compat.BackendOptions("ringlet", timedelta(seconds=self.adapter.comm.timeout))

    def getBackendName(self) -> str:
        return "ringlet"

    def barrier(self, opts: Any = None) -> Any:
        opts = opts or dist.BarrierOptions()
        device = self.adapter.barrier_device(opts)
        return _run(BARRIER, self.adapter.barrier, device, opts)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        monitored_barrier(self.adapter.comm, getattr(opts, "timeout", opts), wait_all_ranks)

    def start_coalescing(self) -> None:
        self.adapter.start_coalescing(self._device)

    def end_coalescing(self) -> Any:
        return self.adapter.end_coalescing(self._device)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.adapter.connect(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        if is_split_from_default():
            self.adapter.comm.skip_split()

    def split(self, store: object, ranks: list[int], opts: Any) -> "Backend":
        if self.adapter.comm.rank not in ranks:
            raise ValueError("a split of a shrunk group must place every rank; use `new_group`")
        adapter = self.adapter.split(ranks, opts.group_name, opts._timeout, None)
        return Backend(adapter, self._device.type)

    def shrink(self, excluded: list[int], flags: int = 0, options: object = None) -> "Backend":
        comm = self.adapter.comm
        ranks = [rank for rank in range(comm.size) if rank not in excluded]
        # torch numbers the ranks afresh when it is the default group that shrinks.
        world = registry.backends_of(dist.group.WORLD).values()
        is_default = any(getattr(backend, "adapter", None) is self.adapter for backend in world)
        labels = range(len(ranks)) if is_default else None
        adapter = self.adapter.split(ranks, f"{comm.name}-shrunk", None, options, labels=labels)
        return Backend(adapter, self._device.type)

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        if isinstance(device, int):
            # From C++, to which the CPU is -1. An older one would not find `allocate_tensor`.
            return device < 0 and "cpu" in self.adapter.devices and torch.__version__ >= "2.16"
        return device.type == "cpu" and "cpu" in self.adapter.devices

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Any:
        is_cpu = torch.device(device).type == "cpu"
        return empty(size, dtype) if is_cpu else torch.empty(size, dtype=dtype, device=device)

    def set_timeout(self, timeout: timedelta) -> None:
        self.adapter.comm.set_timeout(timeout)

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self.adapter.comm.extend_timeout(timeout)

    def abort(self) -> None:
        self.adapter.comm.abort("abort() was called")

    def shutdown(self) -> None:
        self.adapter.comm.close()

    def get_error(self) -> Any:
        error = self.adapter.comm.error()
        timed_out = None if error is None else isinstance(error, PeerTimeoutError)
        return compat.error_type(failure_code(timed_out))

    def _get_sequence_number_for_group(self) -> int:
        return self.adapter.comm.issued()

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def _enable_collectives_timing(self) -> None:
        """As with Gloo, there is nothing to turn on."""


def _run(spec: OpSpec, start: Callable[..., Work | None], *args: Any) -> Work:
    """The dispatcher's own event in a profile ends as soon as a call has started."""
    if not gate.is_profiling():
        return dispatch.hand_up(start(*args))
    with torch.profiler.record_function(f"ringlet:{spec.name}") as event:
        work = start(*args)
        if work is not None:
            work.end_with_call(event)
    return dispatch.hand_up(work)


def _offer(name: str, operation: Operation) -> None:
    arity, last = len(operation.forms[0]), operation.options or int

    def method(self: Backend, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != arity or type(args[-1]) is not last:
            args = full_arguments(operation, args, kwargs)
        return _run(operation.spec, operation.run, self.adapter.comm, args)

    compat.hide_from_compiler(method)
    setattr(Backend, name, method)


for _name, _operation in OPERATIONS.items():
    _offer(_name, _operation)
_offer("allreduce_sparse", OPERATIONS["allreduce"])
compat.hide_from_compiler(Backend.barrier)
compat.hide_from_compiler(_run)
