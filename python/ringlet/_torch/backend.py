"""The Backend through which torch's dispatcher reaches the router."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringlet._options import Options, inherit, make_config
from ringlet._torch import compat, dispatch, operations
from ringlet._torch.monitored import monitored_barrier
from ringlet._torch.router import Router


def own_options(options: object) -> Options | None:
    """Those of torch's backends are let pass, as programs give them to whichever is in use."""
    if options is None or isinstance(options, Options):
        return options
    if isinstance(options, compat.BackendOptions):
        return None
    raise TypeError(f"`pg_options` is a {type(options).__name__}; pass a `ringlet.Options`")


def derive(
    parent: Router,
    ranks: Sequence[int],
    name: str,
    timeout: timedelta | None,
    options: object,
    *,
    labels: Sequence[int] | None = None,
    devices: Sequence[str] | None = None,
) -> Router:
    """A router over `ranks` of `parent`, for a split or a shrink. Only they call it."""
    settings = inherit(parent.options, own_options(options))
    global_ranks = parent.engine.global_ranks
    if not all(0 <= rank < len(global_ranks) for rank in ranks):
        raise ValueError(f"`ranks` is {ranks}, but the group's are 0 to {len(global_ranks) - 1}")
    labels = labels or [global_ranks[rank] for rank in ranks]
    config = make_config(name, labels, timeout or parent.engine.timeout, settings)
    if not parent.engine.can_split(config):
        raise ValueError("`pg_options` cannot change how a split finds its peers; use `new_group`")
    router = Router(parent.engine.split(ranks, config), devices or parent.devices, settings)
    if parent.bound_device is not None:
        router.connect(parent.bound_device)
    return router


class Backend(compat.BackendBase):  # type: ignore[misc]
    """One device type's side of a group."""

    # The inherited properties would call these, and so themselves, for ever.
    supports_splitting = True
    supports_shrinking = True
    supports_reconfigure = False
    supports_window = False
    supports_abort_hooks = False
    supports_time_estimate = False
    _supports_time_estimate = False

    def __init__(self, router: Router, device_type: str) -> None:
        if compat.HAS_PYTHON_BACKEND:
            super().__init__(router.engine.rank, router.engine.size)
        self.router = router
        self._device = torch.device(device_type)

    @property
    def supports_coalescing(self) -> bool:
        # On the CPU `batch_isend_irecv` then gives a Work for each message, as with Gloo.
        return self._device.type != "cpu"

    @property
    def options(self) -> Any:
        return compat.BackendOptions("ringlet", timedelta(seconds=self.router.engine.timeout))

    def getBackendName(self) -> str:
        return "ringlet"

    def barrier(self, opts: Any) -> Any:
        device = self.router.barrier_device(opts)
        return dispatch.hand_up(operations.barrier(self.router, device, opts))

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        monitored_barrier(self.router.engine, getattr(opts, "timeout", opts), wait_all_ranks)

    def start_coalescing(self) -> None:
        self.router.start_coalescing(self._device)

    def end_coalescing(self) -> Any:
        return self.router.end_coalescing(self._device)

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.router.connect(device)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Ranks outside a new group have no part in making it."""

    def split(self, store: object, ranks: list[int], opts: Any) -> "Backend":
        if self.router.engine.rank not in ranks:
            raise ValueError("a split of a shrunk group must place every rank; use `new_group`")
        router = derive(self.router, ranks, opts.group_name, compat.timeout_of(opts), None)
        return Backend(router, self._device.type)

    def shrink(self, excluded: list[int], flags: int = 0, options: object = None) -> "Backend":
        engine = self.router.engine
        ranks = [rank for rank in range(engine.size) if rank not in excluded]
        # torch numbers the ranks afresh when it is the default group that shrinks.
        world = compat.backends_of(dist.group.WORLD).values()
        is_default = any(getattr(backend, "router", None) is self.router for backend in world)
        labels = range(len(ranks)) if is_default else None
        router = derive(self.router, ranks, f"{engine.name}-shrunk", None, options, labels=labels)
        return Backend(router, self._device.type)

    def set_timeout(self, timeout: timedelta) -> None:
        self.router.set_timeout(timeout)

    def abort(self) -> None:
        self.router.abort()

    def shutdown(self) -> None:
        self.router.close()


def _offer(name: str, operation: Callable[..., Any]) -> None:
    def method(self: Backend, *args: Any) -> Any:
        return dispatch.hand_up(operation(self.router, *args))

    compat.hide_from_compiler(method)  # type: ignore[arg-type]
    setattr(Backend, name, method)


for _name, _function in operations.OPERATIONS.items():
    _offer(_name, _function)
