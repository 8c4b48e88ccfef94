"""The user's state: its copy in memory, and how it gets to a rank that lacks it.

A job always goes back to a copy, though most faults land before the update. Writes through `.data`
and to batch norm's statistics leave no mark on a tensor's version, so only a pass over the whole
state at every step could prove that the live one is still good.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ringlet import _core
from ringlet._elastic.exchange import all_gather_objects
from ringlet._elastic.parts import Flags, Parts
from ringlet._options import make_config
from ringlet._torch.frontend import FRONTEND, make_error
from ringlet._torch.pickling import memory_order

_SHARDED = {"DTensor", "ShardedTensor", "ZeroRedundancyOptimizer", "FullyShardedDataParallel"}
_OWNERS = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
"""Their tensors are their own, and so may be written in place. Others' may be anyone's."""
_BYTES_BETWEEN_BARRIERS = 64 << 20


class Position(NamedTuple):
    """A state holds the steps before `step`. One from a later view is newer, whatever its step."""

    view: int
    step: int


_INITIAL = Position(0, 0)
"""Here alone, the ranks' states may differ."""


class _Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """Of its dimensions in memory, by which fused optimizers pair elements."""
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Spec":
        order = tuple(memory_order(tensor))
        return cls(tensor.dtype, tuple(tensor.shape), order, tensor.device.type)

    def allocate(self, device: str) -> torch.Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)


@dataclass
class _Image:
    """One entry's value and flags: a pickle, and the dense tensors that were left out of it."""

    skeleton: bytes
    specs: list[_Spec]
    tensors: list[torch.Tensor]


class State:
    def __init__(self, entries: Mapping[str, Any]) -> None:
        if not isinstance(entries, Mapping):
            raise TypeError(f"`state` is a {type(entries).__name__}; pass a dict of names")
        for name, entry in entries.items():
            _refuse_sharded(name, entry)
            methods = (hasattr(entry, method) for method in ("state_dict", "load_state_dict"))
            if not isinstance(entry, torch.Tensor) and not all(methods):
                raise TypeError(
                    f"`state[{name!r}]` is a {type(entry).__name__}, which cannot be restored in "
                    "place; pass a tensor, or an object with `state_dict` and `load_state_dict`"
                )
        self._entries = dict(entries)
        self._copies: dict[str, _Image] = {}
        self.live: Position | None = _INITIAL
        """Where the entries themselves are. None from when the user's code may touch them."""
        self.initial_flags = self.flags()
        self.commit(_INITIAL)

    @property
    def is_the_jobs(self) -> bool:
        """Whether its copy is of a state that the ranks have shared, and not this process's own."""
        return self._committed != _INITIAL

    def parts(self) -> dict[str, Parts]:
        return {name: Parts(name, entry) for name, entry in self._entries.items()}

    def holder(self) -> Callable[[torch.Tensor], bool]:
        """Tells whether a tensor is in the state now."""
        tensors = [it for name, entry in self._entries.items() for it in _pickle(name, entry)[1]]
        tensors += (it for parts in self.parts().values() for it in parts.module_tensors())
        places = set(map(_place_of, tensors))
        return lambda tensor: _place_of(tensor) in places

    def flags(self) -> Flags:
        return {key: on for parts in self.parts().values() for key, on in parts.flags().items()}

    def set_flags(self, flags: Flags) -> None:
        for parts in self.parts().values():
            parts.set_flags(flags)

    def check(self) -> None:
        """A model may have been sharded since it was given."""
        for name, entry in self._entries.items():
            _image_of(name, entry)

    @torch.no_grad()
    def commit(self, position: Position) -> None:
        for name, entry in self._entries.items():
            live, old = _image_of(name, entry), self._copies.pop(name, None)
            fits = old is not None and old.specs == live.specs
            room = old.tensors if old and fits else None
            del old
            room = room or [spec.allocate("cpu") for spec in live.specs]
            for copy, tensor in zip(room, live.tensors, strict=True):
                copy.copy_(tensor)
            self._copies[name] = _Image(live.skeleton, live.specs, room)
        self._committed = position

    @torch.no_grad()
    def synchronize(self, comm: _core.Communicator, view: int) -> int:
        """Brings all ranks to the newest state that any holds, and returns its step."""
        reports = all_gather_objects(comm, (self.live or self._committed, list(self._entries)))
        if odd := [rank for rank, (_, names) in enumerate(reports) if names != reports[0][1]]:
            says = f"rank 0 has {reports[0][1]}, but rank {odd[0]} has {reports[odd[0]][1]}"
            raise make_error("MismatchError", f"run_elastic: in `state`, {says}", odd)
        positions: list[Position] = [position for position, _ in reports]
        source = positions.index(newest := max(positions))
        lacking = [
            rank
            for rank, position in enumerate(positions)
            if rank != source and (position != newest or newest == _INITIAL)
        ]
        if comm.rank in lacking:
            self.live = None
        elif self.live is None:
            self._restore()
        if lacking:
            self._transfer(comm, [source, *lacking])
        # A newcomer may soon be the only survivor.
        if not self.is_the_jobs:
            self.commit(Position(view, newest.step))
        self.live = Position(view, newest.step)
        for parts in self.parts().values():
            parts.drop_gradients()
        return newest.step

    def _restore(self) -> None:
        for name, entry in self._entries.items():
            copy = self._copies[name]
            with _loading(name, entry, copy) as tensors:
                for tensor, saved in zip(tensors, copy.tensors, strict=True):
                    tensor.copy_(saved)
        self.live = self._committed

    def _transfer(self, comm: _core.Communicator, ranks: list[int]) -> None:
        """From the first of `ranks` to the others. It is received into the entries themselves, so
        that each rank still has its copy if the source dies on the way."""
        is_source = comm.rank == ranks[0]
        live = {name: _image_of(name, it) for name, it in self._entries.items() if is_source}
        outlines = {name: _Image(image.skeleton, image.specs, []) for name, image in live.items()}
        outlines = all_gather_objects(comm, outlines)[ranks[0]]
        with _broadcasts(comm, ranks) as broadcast:
            for name, outline in outlines.items():
                if is_source or comm.rank not in ranks:
                    for index, spec in enumerate(outline.specs):
                        broadcast(spec, live[name].tensors[index] if is_source else None)
                    continue
                with _loading(name, self._entries[name], outline) as tensors:
                    for spec, tensor in zip(outline.specs, tensors, strict=True):
                        broadcast(spec, tensor)


def _place_of(tensor: torch.Tensor) -> int:
    """Views of one buffer share it."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


@contextlib.contextmanager
def _broadcasts(
    comm: _core.Communicator, ranks: list[int]
) -> Iterator[Callable[[_Spec, torch.Tensor | None], None]]:
    """Ranks that need nothing keep step by barriers, or they would take the others for late."""
    labels, since_barrier = comm.global_ranks, 0
    config = make_config("elastic state", [labels[rank] for rank in ranks], comm.timeout, None)
    group = comm.split(FRONTEND, ranks, config) if comm.rank in ranks else None

    def broadcast(spec: _Spec, tensor: torch.Tensor | None) -> None:
        nonlocal since_barrier
        if group is not None and tensor is not None:
            staged = tensor.cpu()
            _core.ArrayApi(group).broadcast(staged, 0)
            if group.rank != 0 and staged is not tensor:
                tensor.copy_(staged)
        since_barrier += torch.Size(spec.shape).numel() * spec.dtype.itemsize
        if since_barrier >= _BYTES_BETWEEN_BARRIERS:
            since_barrier = 0
            _core.ArrayApi(comm).barrier()

    try:
        yield broadcast
    finally:
        if group is not None:
            group.close()


@contextlib.contextmanager
def _loading(name: str, entry: Any, image: _Image) -> Iterator[list[torch.Tensor]]:
    """Gives tensors to fill, and then loads them. They are never the copy's own, since
    `load_state_dict` may keep what it is given."""
    is_owner = isinstance(entry, _OWNERS)
    own = _image_of(name, entry) if is_owner else None
    if own is not None and own.specs == image.specs:
        tensors = own.tensors
    else:
        tensors = [spec.allocate("cpu" if is_owner else spec.device) for spec in image.specs]
    yield tensors
    value, flags = _Unpickler(image.skeleton, tensors).load()
    if not isinstance(entry, torch.Tensor):
        try:
            entry.load_state_dict(value)
        except Exception as error:
            error.add_note(
                f"run_elastic: `state[{name!r}]` could not load the job's. Give it its final form, "
                "with all layers and parameter groups, before `run_elastic` is called"
            )
            raise
        parts = Parts(name, entry)
        _undo_casts(_pickle(name, entry)[1], tensors, parts)
        parts.set_flags(flags)
    elif (value.shape, value.dtype) == (entry.shape, entry.dtype):
        entry.copy_(value)
    else:
        raise ValueError(
            f"`state[{name!r}]` is {entry.dtype} of {list(entry.shape)}, but the job's is "
            f"{value.dtype} of {list(value.shape)}; give it one shape and type on all ranks"
        )


def _undo_casts(loaded: list[torch.Tensor], given: list[torch.Tensor], parts: Parts) -> None:
    """Modules and optimizers round what they load to their parameters' type, and so would part from
    a rank that has loaded nothing."""
    if [it.shape for it in loaded] != [it.shape for it in given]:
        return
    if casts := [(a, b) for a, b in zip(loaded, given, strict=True) if a.dtype != b.dtype]:
        # A module's `state_dict` gives aliases.
        own = {it.data_ptr(): it for it in parts.module_tensors()}
        for tensor, exact in casts:
            own.get(tensor.data_ptr(), tensor).data = exact.to(tensor.device)


def _image_of(name: str, entry: Any) -> _Image:
    """Its tensors share the entry's memory."""
    skeleton, tensors = _pickle(name, entry, Parts(name, entry).flags())
    return _Image(skeleton, [*map(_Spec.of, tensors)], [tensor.detach() for tensor in tensors])


def _pickle(name: str, entry: Any, flags: Flags | None = None) -> tuple[bytes, list[torch.Tensor]]:
    value = entry if isinstance(entry, torch.Tensor) else entry.state_dict()
    pickler = _Pickler(name, skeleton := io.BytesIO())
    try:
        pickler.dump((value, flags))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"the `state_dict()` of `state[{name!r}]` must be picklable") from error
    return skeleton.getvalue(), pickler.tensors


class _Pickler(pickle.Pickler):
    def __init__(self, name: str, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._name = name
        self._places: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            _refuse_sharded(self._name, value)
            return None
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            return None
        if self._places.setdefault(id(value), len(self.tensors)) == len(self.tensors):
            self.tensors.append(value)
        return self._places[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, place: int) -> torch.Tensor:
        return self._tensors[place]


def _refuse_sharded(name: str, value: object) -> None:
    for kind in _SHARDED.intersection(base.__name__ for base in type(value).__mro__):
        raise ValueError(
            f"`state[{name!r}]` is sharded ({kind}), so a rank that dies would take its shard "
            "with it. run_elastic needs state that every rank holds whole; use DDP, or checkpoints"
        )
