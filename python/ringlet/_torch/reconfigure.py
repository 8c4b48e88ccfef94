"""The group of `init_process_group(enable_reconfigure=True)`, whose members change in place."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ringlet import _core
from ringlet._errors import PeerTimeoutError
from ringlet._options import Options, make_config
from ringlet._torch import compat, registry
from ringlet._torch.adapter import Adapter
from ringlet._torch.backend import Backend
from ringlet._torch.frontend import FRONTEND
from ringlet._torch.group import Group
from ringlet._torch.handles import Handle, HandleServer, form_group
from ringlet._torch.nccl import CudaOptions
from ringlet._torch.work import Work, wrap


class _BadArgumentError(ValueError, RuntimeError):
    """torch's own backends raise RuntimeError for these."""


class ReconfigurableGroup(Group):
    supports_reconfigure = True

    def __init__(
        self,
        request: Any,
        store: dist.Store,
        devices: Sequence[str],
        options: Options | None,
        cuda: CudaOptions,
    ) -> None:
        self._server = HandleServer(compat.store_host(store), options)
        self._uuids: set[int] = set()
        self._members: list[Handle] = []
        config = make_config(request.group_id, range(request.group_size), request.timeout, options)
        why = f'group "{request.group_id}" has no members yet; call `dist._reconfigure` first'
        comm = _core.Communicator.unconnected(FRONTEND, request.group_rank, config, why)
        super().__init__(store, Adapter(comm, devices, options, cuda))
        self._adapter.has_members = False
        self._adapter.reconfigurable = weakref.ref(self)
        # torch's C++ keeps the first Backend for good. It follows the adapter.
        self._first_backends = self._backends

    def getRank(self) -> int:
        return self._comm.rank

    def getSize(self) -> int:
        return self._comm.size

    def get_reconfigure_handle(self) -> str:
        return self._server.handle.text

    def reconfigure(self, opts: Any) -> Work:
        """Leaves the old members, and returns once the new ones have come."""
        members, old, adapter = self._read(opts), self._comm, self._adapter
        timeout = _core.seconds(opts.timeout) if opts.timeout else old.timeout
        self._uuids.add(opts.uuid)
        adapter.leave_members()
        own, devices = self._server.handle, list(adapter.devices)
        try:
            comm = form_group(
                own, members, str(opts.uuid), old.name, timeout, adapter.options, devices
            )
        except PeerTimeoutError as error:
            error.add_note("All members must pass one `uuid`, and the `handles` in one order.")
            raise
        adapter.set_comm(comm)
        self._comm = comm
        self._backends = {device: Backend(adapter, device) for device in devices}
        places = {handle: rank for rank, handle in enumerate(members)}
        moves = {rank: places[it] for rank, it in enumerate(self._members) if it in places}
        self._members = members
        registry.renumber_world(self, moves)
        try:
            self._agree_on_group_names()
            adapter.connect(adapter.bound_device)
        finally:
            comm.set_timeout(old.timeout)
        return wrap(None, [])

    def _read(self, opts: Any) -> list[Handle]:
        if opts.uuid in self._uuids:
            raise _BadArgumentError(f"`uuid` {opts.uuid} was already used; pass a fresh one")
        members = [handle for handle in map(Handle.parse, opts.handles) if handle]
        if len(members) < len(opts.handles):
            raise _BadArgumentError(
                "`handles` has one that is not ringlet's; pass what `_get_reconfigure_handle` gave"
            )
        if len(set(members)) < len(members):
            raise _BadArgumentError("`handles` has a duplicate; pass each rank's once")
        if self._server.handle not in members:
            raise _BadArgumentError("`handles` lacks this rank's own; only members reconfigure")
        return sorted(members) if isinstance(opts.handles, set) else members

    def _agree_on_group_names(self) -> None:
        """torch names a subgroup by counting, and a newcomer has counted fewer."""
        count = torch.tensor([registry.group_count()])
        _core.ArrayApi(self._comm).all_reduce(count, "max")
        registry.set_group_count(int(count))

    def shutdown(self) -> None:
        super().shutdown()
        self._server.close()
