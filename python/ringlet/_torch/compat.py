"""What differs between torch's releases, and the private names that make and register a group."""

import functools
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


def is_under_default_store(store: dist.Store) -> bool:
    """Whether a creator's `store` is what `new_group` gives it: the default group's own, under the
    prefixes of a group and a device."""
    for _ in range(2):
        if not isinstance(store, dist.PrefixStore):
            return False
        store = store.underlying_store
    return dist.is_initialized() and store is c10d._get_default_store()


def is_for_default_group(request: Any) -> bool:
    """Programs make side groups with no global ranks too. torch 2.11 gives no description."""
    return (
        getattr(request, "group_desc", "default_pg") == "default_pg" and not dist.is_initialized()
    )


def creator_of(backend: str) -> object:
    plugin = dist.Backend._plugins.get(backend.upper())
    return plugin and plugin.creator_fn


@private_names("RINGLET_REPLACE_GLOO and RINGLET_REPLACE_NCCL have no effect")
def replace_creator(backend: str, creator: Any) -> None:
    dist.Backend._plugins[backend.upper()] = dist.Backend._BackendPlugin(creator, True)


def backends_of(group: Any) -> dict[str, Any]:
    """The backend of each of the group's device types."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def add_backend(group: Any, device: str, kind: Any, backend: Any) -> None:
    """The last one added also takes the calls that name no device."""
    group._register_backend(torch.device(device), kind, backend)
    group._set_default_backend(kind)


def name_group(group: Any, name: str, description: str) -> None:
    group._set_group_name(name)
    group._set_group_desc(description)


def backend_type(backend: str) -> Any:
    return dist.Backend.backend_type_map.get(backend, dist.ProcessGroup.BackendType.CUSTOM)


def make_backend(backend: str, request: Any, store: dist.Store, options: object) -> Any:
    """Make another backend as torch would have, had it gone on after ours."""
    rank, size, timeout = request.group_rank, request.group_size, request.timeout
    plugin = dist.Backend._plugins.get(backend.upper())
    if plugin is not None and plugin.extended_api:
        request.store = store
        return plugin.creator_fn(request, options)
    if plugin is not None:
        return plugin.creator_fn(store, rank, size, timeout)
    if backend == "gloo":
        return _native.ProcessGroupGloo(store, rank, size, timeout=timeout)
    if backend == "nccl" and dist.is_nccl_available():
        nccl: Any = _native.ProcessGroupNCCL
        settings = options if isinstance(options, nccl.Options) else nccl.Options()
        settings._timeout, settings.group_name = timeout, request.group_id
        settings.global_ranks_in_group = request.global_ranks_in_group
        return nccl(store, rank, size, settings)
    raise ValueError(f"ringlet cannot share a group with {backend!r} on this release of torch")


@private_names("DDP's built-in FP16_COMPRESS hook fails; use `fp16_compress_hook`")
def replace_builtin_hooks(group_class: type) -> None:
    """On a `group_class`, DDP gets FP16_COMPRESS in Python: in C++ it cannot read our futures."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    original, compress = ddp._register_builtin_comm_hook, dist.BuiltinCommHookType.FP16_COMPRESS

    @functools.wraps(original)
    def register(model: Any, comm_hook_type: Any) -> None:
        if comm_hook_type != compress or not isinstance(model.process_group, group_class):
            return original(model, comm_hook_type)  # type: ignore[no-any-return]
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)

    ddp._register_builtin_comm_hook = register


@private_names("DDP cannot use a group from `shrink_group`; use `ringlet.shrink`")
def intercept_shrunk_groups(backend_class: type, regroup: Callable[[Any, Any], Any]) -> None:
    """Have `shrink_group` return `regroup(backend, its own group)` for a `backend_class`.

    Its own group calls any backend Gloo or NCCL, and DDP then casts ours to Gloo's and crashes.
    """
    if not HAS_PYTHON_BACKEND:
        return
    module: Any = c10d
    original = module._create_shrunk_process_group

    def create(backend: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = original(backend, *args, **kwargs)
        if not isinstance(backend, backend_class):
            return theirs
        module._world.pg_backend_config.pop(theirs, None)
        ours = regroup(backend, theirs)
        name_group(ours, theirs.group_name, theirs.group_desc)
        return ours

    module._create_shrunk_process_group = create


@private_names("beside a default group, a `ringlet.process_group` may raise ValueError for a fault")
def spare_unregistered_groups() -> None:
    """torch logs a failed call, and raises in its place if it has no record of the group."""
    module: Any = dist.c10d_logger
    original = module._get_msg_dict

    @functools.wraps(original)
    def describe(func_name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(func_name, *args, **kwargs)
        except ValueError:
            return {"func_name": func_name}

    module._get_msg_dict = describe


@private_names("a callback that waits for a future holds up the others, and is warned of")
def announce_future_waits(announce: Callable[[], None]) -> None:
    """Call `announce` before a thread sleeps on any future, which `then` may have made of ours."""
    future_class: Any = torch._C.Future
    original = future_class.wait

    @functools.wraps(original)
    def wait(future: Any) -> Any:
        if not future.done():
            announce()
        return original(future)

    future_class.wait = wait


def register_group(group: Any, like: Any, name: str, global_ranks: list[int]) -> None:
    """Make a group that torch did not make known to `torch.distributed`, if it knows `like`."""
    world = c10d._world
    name_group(group, name, name)
    if like not in world.pg_map:
        return
    backend, store = world.pg_map[like]
    world.pg_map[group] = (backend, dist.PrefixStore(f"{name}/", store))
    world.pg_names[group] = name  # type: ignore[assignment]
    world.pg_backend_config[group] = world.pg_backend_config[like]
    world.pg_group_ranks[group] = {label: rank for rank, label in enumerate(global_ranks)}
    world.pg_to_tag[group] = tag = f"ptd:{name}"
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    with private_names("functional collectives cannot use a group from `ringlet.shrink`"):
        # By the name that ranks which are threads may have to skip.
        getattr(dist.distributed_c10d, "_register_process_group")(name, group)  # noqa: B009


def renumber_world(group: Any, moves: dict[int, int]) -> None:
    """The default group has new members, and `moves` gives the new ranks of those that stay. torch
    leaves its tables as they were. A subgroup that has lost a member is aborted."""
    world: Any = dist.group.WORLD
    if group is not world:
        return
    tables: Any = c10d._world.pg_group_ranks
    for subgroup, table in tables.items():
        # torch files the subgroups that this rank is not in under a number.
        if (
            isinstance(subgroup, dist.ProcessGroup)
            and subgroup is not group
            and not table.keys() <= moves.keys()
        ):
            subgroup.abort()
        tables[subgroup] = {moves[old]: rank for old, rank in table.items() if old in moves}
    tables[group] = {rank: rank for rank in range(group.size())}


def group_count() -> int:
    return c10d._world.group_count


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


@private_names("a DDP from before a change of members may disturb the next one; `del` it")
def detach_replica(replica: Any) -> None:
    """Its hooks stay on the parameters until it is collected."""
    replica._remove_autograd_hooks()


@private_names("a GradScaler may refuse to take a step again after a fault")
def forget_unscaling(scaler: Any) -> None:
    """`load_state_dict` leaves it in the middle of the step that failed."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()
