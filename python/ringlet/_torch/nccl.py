"""What programs give to torch's NCCL backend, and ask of it."""

import dataclasses
import os
from typing import Any

import torch.distributed as dist

from ringlet import _core
from ringlet._options import warn_once

_UNSET = (-(2**31), None)
_HONOURED = (
    *("blocking", "cga_cluster_size", "min_ctas", "max_ctas", "net_name", "traffic_class"),
    *("comm_name", "collnet_enable", "cta_policy", "nvls_ctas"),
)
_THEIRS: Any = getattr(dist, "ProcessGroupNCCL", None)


@dataclasses.dataclass(frozen=True)
class CudaOptions:
    is_staged: bool = False
    """The group asked for Gloo, so its CUDA tensors go through the host."""
    is_lazy: bool = False
    """It connects at first use, even with `device_id=`."""
    high_priority: bool = False
    config: dict[str, Any] = dataclasses.field(default_factory=dict)

    def updated(self, options: Any) -> "CudaOptions":
        """With what `pg_options` say, if they are those of torch's NCCL backend."""
        if _THEIRS is None or not isinstance(options, _THEIRS.Options):
            return self
        fields = (name for name in dir(options.config) if not name.startswith("_"))
        given = {name: getattr(options.config, name) for name in fields}
        given = {name: it for name, it in given.items() if it not in _UNSET and not callable(it)}
        ignored = [f"config.{name}" for name in given if name not in _HONOURED]
        others = ("encryption_psk", "use_pg_for_symm_mem_rendezvous")
        if ignored := ignored + [name for name in others if getattr(options, name, None)]:
            warn_once(f"ringlet ignores these of `ProcessGroupNCCL.Options`: {', '.join(ignored)}")
        is_lazy = getattr(options, "lazy_init", False)
        return CudaOptions(self.is_staged, is_lazy, options.is_high_priority_stream, given)

    def apply(self, comm: _core.Communicator) -> None:
        everywhere = os.environ.get("TORCH_NCCL_HIGH_PRIORITY", "").lower() in ("1", "y", "true")
        config = {name: self.config.get(name) for name in _HONOURED}
        comm.configure_cuda(self.is_staged, self.high_priority or everywhere, config)


class NcclNames:
    """The names that torch's NCCL backend has beside those of any backend."""

    def register_mem_pool(self, pool: object, symm: bool = False) -> None:
        warn_once("`register_mem_pool` does nothing on ringlet; NCCL uses its own buffers")

    def deregister_mem_pool(self, pool: object) -> None:
        """None was registered."""

    def __getattr__(self, name: str) -> Any:
        # A raw communicator, above all, could be used while ringlet aborts it.
        if _THEIRS is not None and hasattr(_THEIRS, name):
            raise AttributeError(
                f"ringlet has no `{name}`, which belongs to torch's NCCL backend; make this group "
                'with backend="nccl", and without RINGLET_REPLACE_NCCL'
            )
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
