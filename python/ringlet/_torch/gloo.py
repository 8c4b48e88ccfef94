"""What `ProcessGroupGloo(...)` returns under RINGLET_REPLACE_GLOO."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ringlet._errors import PeerTimeoutError
from ringlet._options import warn_once
from ringlet._torch import compat
from ringlet._torch.adapter import Adapter
from ringlet._torch.backend import Backend
from ringlet._torch.nccl import CudaOptions
from ringlet._torch.registration import process_group, require_adapter


class ConstructedBackend(Backend):
    """Programs call it themselves, or add it to a group of torch's."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: Any = None,
        enable_reconfigure: bool = False,
        *,
        options: Any = None,
    ) -> None:
        # Gloo's options come in the timeout's place. Their devices and threads mean nothing here.
        limit = timeout if options is None else options
        limit = limit._timeout if isinstance(limit, compat.BackendOptions) else limit
        if rank == 0:
            warn_once("RINGLET_REPLACE_GLOO is set: `ProcessGroupGloo(...)` gives ringlet")
        try:
            group = process_group(store, rank, size, timeout=limit)
        except PeerTimeoutError as error:
            # The members of such a group often belong to different jobs.
            error.add_note("RINGLET_REPLACE_GLOO is set here; set it for every member or for none")
            raise
        comm = require_adapter(group).comm
        super().__init__(Adapter(comm, ["cpu", "cuda"], None, CudaOptions(is_staged=True)), "cpu")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, without which torch's object collectives refuse a bare backend."""
        return dist.ProcessGroupGloo

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(timeout, wait_all_ranks)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)
