"""ringlet as the process group of a torchft Manager. Importing this needs torchft."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from ringlet._options import Options
from ringlet._torch.registration import process_group, require_adapter

__all__ = ["ProcessGroupRinglet"]


class ProcessGroupRinglet(ProcessGroupWrapper):  # type: ignore[misc]
    """Stands in for torchft's `ProcessGroupGloo` and `ProcessGroupNCCL`.

    Args:
        timeout: How long `configure`, and each call, waits for a peer.
        options: Settings in place of the `RINGLET_*` variables.
    """

    _pg: Any
    _timeout: timedelta

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), *, options: Options | None = None
    ) -> None:
        super().__init__(timeout)
        self._options = options

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return process_group(store, rank, world_size, timeout=self._timeout, options=self._options)

    def getBackendName(self) -> str:
        return "torchft-ringlet"

    def errored(self) -> Exception | None:
        """The first cause, if the group is broken. The Manager then commits no step."""
        return None if self._pg is None else require_adapter(self._pg).comm.error()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def abort(self, errored: bool = True) -> None:
        group = self._pg
        # `configure` comes here too, while a slower peer may still be ending its last step.
        if errored:
            super().abort(errored)
        elif group is not None:
            require_adapter(group).leave_members()
        self._pg = group
        self.shutdown()

    def shutdown(self) -> None:
        group, self._pg = self._pg, None
        if group is not None:
            group.shutdown()
