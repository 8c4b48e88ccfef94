"""torch's default group, made anew for each view."""

import sys
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringlet import _autoload, _core
from ringlet._elastic.quorum import View
from ringlet._elastic.wait_list import handle_of
from ringlet._options import make_config
from ringlet._store.torch_store import Store
from ringlet._torch import compat, registry
from ringlet._torch.frontend import FRONTEND, make_error
from ringlet._torch.handles import HandleServer


class DefaultGroup:
    def __init__(self) -> None:
        if dist.is_initialized():
            raise ValueError(
                "run_elastic makes the default group itself; remove `init_process_group`"
            )
        if registry.creator_of("ringlet") is None:
            _autoload.register()
        self._excepthook = sys.excepthook
        self._replicas: weakref.WeakSet[Any] = weakref.WeakSet()
        self._watch: Any = None

    def make(self, comm: _core.Communicator, view: View) -> None:
        store = dist.PrefixStore(view.id, _store_of_rank_0(view, comm.timeout))
        everyone = range(comm.size)
        own = comm.split(FRONTEND, everyone, make_config("0", everyone, comm.timeout, None))
        timeout = timedelta(seconds=comm.timeout)
        dist.init_process_group(
            "ringlet", None, timeout, comm.size, comm.rank, store=store, pg_options=own
        )
        modules: Any = torch.nn.modules.module
        self._watch = modules.register_module_module_registration_hook(self._note_replica)

    def _note_replica(self, parent: torch.nn.Module, *_: object) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel):
            self._replicas.add(parent)

    def hand_over(self, server: HandleServer) -> None:
        """Leaves the group to the user, with the `server` that holds its store on rank 0."""
        self._stop_watching()
        if (group := dist.group.WORLD) is not None:
            weakref.finalize(group, server.close)

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.remove()

    def destroy(self) -> None:
        self._stop_watching()
        for replica in self._replicas:
            if hasattr(replica, "reducer"):
                compat.detach_replica(replica)
                replica.register_forward_pre_hook(_refuse_replica)
        self._replicas.clear()
        if dist.is_initialized():
            dist.destroy_process_group()
        # torch wraps it at each init, to put the rank in front of every line.
        if getattr(sys.excepthook, "__module__", "").startswith("torch."):
            sys.excepthook = self._excepthook


def _refuse_replica(*_: object) -> None:
    raise RuntimeError(
        "this DistributedDataParallel is from before the job's members changed, and would average "
        "nothing; make a new one in each call of `train`"
    )


def _store_of_rank_0(view: View, timeout: float) -> Store:
    """ringlet's subgroups need none, but other backends' do, and the launcher's may be gone."""
    leader = handle_of(view.members[0].handle)
    try:
        return Store._of(leader.host, leader.port, timeout, None, token=leader.key, retry=False)
    except (OSError, dist.DistError) as error:
        raise make_error("PeerLostError", f"run_elastic lost rank 0: {error}", [0]) from None
