"""What differs between torch's releases, and the private names that a call rests on."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ringlet._torch import private
from ringlet._torch.private import private_names

_native = torch._C._distributed_c10d

HAS_PYTHON_BACKEND = torch.__version__ >= "2.14.0.dev0"
"""Since 2.14 a Backend can be written in Python, and so the dispatcher can reach ours."""


class _GroupWithoutBackends(dist.ProcessGroup):
    """torch keeps a group's name and devices in its backends, and before 2.14 ours is not one."""

    _backends: dict[str, Any]
    _store: dist.Store
    _name = _description = ""

    @property
    def _device_types(self) -> list[torch.device]:
        return [*map(torch.device, self._backends), *super()._device_types]

    def get_group_store(self) -> dist.Store:
        return self._store

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description


if TYPE_CHECKING:
    BackendBase = Any
    GroupBase = Any
    WorkBase = Any
else:
    BackendBase = _native.Backend if HAS_PYTHON_BACKEND else object
    GroupBase = dist.ProcessGroup if HAS_PYTHON_BACKEND else _GroupWithoutBackends
    WorkBase = dist.Work

BackendOptions = _native.Backend.Options

OLDER_SPELLINGS = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}


def reaches_backend(operation: str) -> bool:
    """Whether the dispatcher can pass `operation` to a Backend that is written in Python."""
    return HAS_PYTHON_BACKEND and (operation != "gather_single" or torch.__version__ >= "2.16")


def _wants_flight_recorder() -> bool:
    variable = os.environ.get
    size = variable("TORCH_FR_BUFFER_SIZE") or variable("TORCH_NCCL_TRACE_BUFFER_SIZE", "")
    return size.strip().lstrip("0").isdigit()


def wants_every_call_dispatched() -> bool:
    """The flight recorder and the NaN check see only what passes through the dispatcher."""
    return _wants_flight_recorder() or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def attach_flight_recorder(group: Any) -> Any:
    """torch 2.14 has the hook, but leaves it to a backend to attach. Returns it, to `remove()`."""
    # Unasked, 2.16's would record next to nothing, and complain whenever a rank's number changes.
    exempt: set[str] = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    (exempt.discard if _wants_flight_recorder() else exempt.add)("ringlet")
    hook: Any = getattr(_native, "FlightRecorderHook", None)
    torch_does = hasattr(c10d, "_maybe_attach_flight_recorder")
    return hook.attach(group) if hook and not torch_does and _wants_flight_recorder() else None


def options_class(kind: str) -> Any:
    return getattr(_native, f"{kind}Options")


def error_type(code: int) -> Any:
    return _native.ErrorType(code)


@private_names("`wait_tensor` does not wait for calls that are made eagerly")
def register_work(work: Any) -> None:
    """What the dispatcher would do, where there is no dispatcher to do it."""
    for tensor in work.outputs:
        _native._register_work(tensor, work)


def premul_factor(op: Any) -> float | torch.Tensor | None:
    factor: float | torch.Tensor | None = op.__getstate__()[1]
    return factor


def current_raw_stream(gpu: int) -> int:
    quick = private.find("_C._cuda_getCurrentRawStream", "calls on CUDA tensors are slower")
    return quick(gpu) if quick else torch.cuda.current_stream(gpu).cuda_stream


def locals_of(function: str) -> dict[str, Any]:
    """Those of the nearest caller that is this function of `distributed_c10d`, if there is one."""
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_name != function or frame.f_globals is not vars(c10d)):
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


_HOOKS_WITH_ROUNDS = {
    f"torch.distributed.algorithms.ddp_comm_hooks.{name}"
    for name in ("powerSGD_hook", "quantization_hooks")
}


def is_for_hook_with_rounds() -> bool:
    """Whether the caller was called by one of DDP's hooks that start collectives in callbacks.

    Those would race with the next bucket's, and pair up with the wrong ones on other ranks.
    """
    frame = sys._getframe(1).f_back
    return frame is not None and frame.f_globals.get("__name__") in _HOOKS_WITH_ROUNDS


def place_in_unannounced_batch() -> tuple[int, int] | None:
    """A message's index and its batch's length, if `batch_isend_irecv` is posting it.

    Before 2.14 that function tells only torch's own groups where a batch begins and ends.
    """
    if HAS_PYTHON_BACKEND:
        return None
    found = locals_of("batch_isend_irecv")
    return (len(found["reqs"]), len(found["p2p_op_list"])) if found else None


@private_names("`torch.compile` may fail on code that makes a collective eagerly, as DDP does")
def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` from tracing into `function`, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """What the dispatcher would hand a backend, where there is no dispatcher to do it."""
    if hasattr(tensor, "trigger_wait"):
        inner: torch.Tensor = tensor.trigger_wait()
        return inner
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"a {type(tensor).__name__} needs torch 2.14 or newer, or a plain tensor")
    return tensor


def complex_behind(sparse: torch.Tensor) -> torch.Tensor:
    """The caller's own tensor, where `all_reduce` has passed on `view_as_real` of it. New entries
    in a sparse view would not show in its base."""
    base = sparse._base
    could_be_view = sparse.is_floating_point() and sparse.dense_dim() and sparse.shape[-1] == 2
    if could_be_view and sparse.is_inference():
        raise ValueError(
            "all_reduce: under inference mode a sparse `tensor` that is complex, or ends in a "
            "dense dimension of 2, would not get its result; use `torch.no_grad()`"
        )
    return base if base is not None and base.is_sparse and base.is_complex() else sparse


def store_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None)
    return host if isinstance(host, str) else None


@private_names("a DDP from before a change of members may disturb the next one; `del` it")
def detach_replica(replica: Any) -> None:
    """Its hooks stay on the parameters until it is collected."""
    replica._remove_autograd_hooks()


@private_names("a GradScaler may refuse to take a step again after a fault")
def forget_unscaling(scaler: Any) -> None:
    """`load_state_dict` leaves it in the middle of the step that failed."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
