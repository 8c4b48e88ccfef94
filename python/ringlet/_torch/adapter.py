"""A Communicator as torch sees it."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

import torch

from ringlet import _core, _lifetime
from ringlet._options import Options, inherit, make_config
from ringlet._torch import compat
from ringlet._torch.frontend import FRONTEND
from ringlet._torch.nccl import CudaOptions
from ringlet._torch.operations import BARRIER, Operation
from ringlet._torch.work import Work, wrap

_Batches = dict[str, weakref.WeakValueDictionary[int, torch.Tensor]]
"""The outputs of each device's open batch. Weak, since torch never ends one whose block raised."""
_places = itertools.count()


def _note_outputs(batches: _Batches, outputs: list[torch.Tensor]) -> None:
    for tensor in outputs:
        if (batch := batches.get(tensor.device.type)) is not None:
            batch[next(_places)] = tensor


def own_options(options: object) -> Options | None:
    """Those of torch's backends are let pass, as programs give them to whichever is in use."""
    if options is None or isinstance(options, Options):
        return options
    if isinstance(options, compat.BackendOptions):
        return None
    raise TypeError(f"`pg_options` is a {type(options).__name__}; pass a `ringlet.Options`")


class Adapter:
    """The ProcessGroup and its Backends all lead here, and it to neither."""

    def __init__(
        self,
        comm: _core.Communicator,
        devices: Collection[str],
        options: Options | None,
        cuda: CudaOptions | None = None,
    ) -> None:
        self.cuda = cuda or CudaOptions()
        self.uses_nccl = "cuda" in devices and not self.cuda.is_staged
        self.devices = devices
        self.options = options
        self.bound_device: torch.device | None = None
        self.reconfigurable: Callable[[], Any] | None = None
        """A weak reference to the group, if it is one."""
        self._unannounced: list[tuple[Operation, tuple[Any, ...], Work]] = []
        self.set_comm(comm)

    def set_comm(self, comm: _core.Communicator) -> None:
        self.comm = comm
        self.has_members = True
        """False until a reconfigurable group has been given its first."""
        self._batches: _Batches = {}
        self.cuda.apply(comm)
        _lifetime.close_at_exit(comm)

    def leave_members(self) -> None:
        """Releases the ranks that wait for this one, and lets a slower one end its last call."""
        if self.comm.error() or self.comm.status()["pending"]:
            self.comm.abort("it is being reconfigured")
        self.comm.close()

    def post(self, operation: Operation, args: tuple[Any, ...]) -> Any:
        """Start a message, on a torch that does not say where its batches are."""
        is_cuda = "cuda" not in self._batches and all(tensor.is_cuda for tensor in args[0])
        if not is_cuda or (place := compat.place_in_unannounced_batch()) is None:
            return operation.run(self.comm, args)
        index, length = place
        self._unannounced[index:] = [(operation, args, work := wrap(None, list(args[0])))]
        if index + 1 == length:
            messages, self._unannounced = self._unannounced, []
            self.comm.start_batch(cuda=True)
            try:
                for operation, args, each in messages:
                    each.inner = operation.run(self.comm, args).inner
            except BaseException:
                self.comm.start_batch(cuda=True)  # drops the messages
                raise
            finally:
                self.comm.end_batch(cuda=True)
        return work

    def barrier_device(self, opts: Any) -> torch.device:
        """A barrier has no tensor: it goes by its options, the bound device, and then the CPU."""
        if opts.device_ids and self.uses_nccl and torch.cuda.is_available():
            return torch.device("cuda", opts.device_ids[0])
        return opts.device or self.bound_device or torch.device("cpu")

    def barrier(self, device: torch.device, opts: Any) -> Work | None:
        gpu = None
        if device.type == "cuda" and self.uses_nccl:
            gpu = self.comm.gpu if device.index is None else device.index
            gpu = torch.cuda.current_device() if gpu is None else gpu
        timeout = opts.timeout if opts.timeout > Operation.no_timeout else None
        started = self.comm.submit(BARRIER, async_op=opts.asyncOp, timeout=timeout, gpu=gpu)
        return started and wrap(started, [])

    def connect(
        self,
        device: torch.device | None,
        parent: "Adapter | None" = None,
        ranks: Sequence[int] = (),
    ) -> None:
        """Bind the group to `device`, as `device_id=` asks. It may be `ranks` of a `parent`, all of
        whose ranks take part."""
        self.bound_device = device
        is_eager = self.uses_nccl and self.has_members and not self.cuda.is_lazy
        if device is not None and device.type == "cuda" and is_eager:
            self.comm.connect_gpu(device.index, parent.comm if parent else None, ranks)
        elif parent is not None:
            parent.comm.skip_split()

    def start_coalescing(self, device: torch.device) -> None:
        self._batches[device.type] = weakref.WeakValueDictionary()
        self.comm.watch_outputs(functools.partial(_note_outputs, self._batches))
        self.comm.start_batch(cuda=device.type == "cuda")

    def end_coalescing(self, device: torch.device) -> Work:
        """One Work for all that was started since `start_coalescing`."""
        outputs = (
            list(self._batches.pop(device.type).values()) if device.type in self._batches else []
        )
        if not self._batches:
            self.comm.watch_outputs(None)
        return wrap(self.comm.end_batch(cuda=device.type == "cuda"), outputs)

    def split(
        self,
        ranks: Sequence[int],
        name: str,
        timeout: timedelta | None,
        options: object,
        *,
        labels: Sequence[int] | None = None,
        devices: Sequence[str] | None = None,
        all_come: bool = False,
    ) -> "Adapter":
        """An adapter over `ranks` of this one. Only they call it; if `all_come`, the other ranks
        make other splits or call `skip_split`."""
        settings, known = inherit(self.options, own_options(options)), self.comm.global_ranks
        if not all(0 <= rank < len(known) for rank in ranks):
            raise ValueError(f"`ranks` is {ranks}, but the group's are 0 to {len(known) - 1}")
        labels = labels or [known[rank] for rank in ranks]
        config = make_config(name, labels, timeout or self.comm.timeout, settings)
        if not self.comm.can_split(config):
            raise ValueError(
                "`pg_options` cannot change how a split finds its peers; use `new_group`"
            )
        devices = list(devices or self.devices)
        comm = self.comm.split(FRONTEND, ranks, config, devices)
        child = Adapter(comm, devices, settings, self.cuda.updated(options))
        child.connect(self.bound_device, self if all_come else None, ranks)
        return child
