from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from socket import socket
from typing import Any, Literal, Self, TypeAlias, final, overload

from typing_extensions import disjoint_base

import ringlet

__all__ = [
    "OPS",
    "RENDEZVOUS_KEY",
    "Call",
    "Collectives",
    "Completions",
    "CudaEngine",
    "CudaLibraries",
    "CudaWork",
    "Front",
    "Group",
    "GroupConfig",
    "OpSpec",
    "StoreClient",
    "StoreServer",
    "View",
    "Work",
    "__version__",
    "choose_address",
    "count_interrupts",
    "instruction_set",
    "listen",
    "parse_bool",
    "parse_size",
    "usable_cores",
]

__version__: str
OPS: tuple[str, ...]
RENDEZVOUS_KEY: str

def instruction_set() -> str: ...
def count_interrupts() -> int: ...
def usable_cores() -> int: ...
def choose_address(store_host: str | None, peers: Sequence[str]) -> tuple[str, str]: ...
def listen(ip: str) -> int: ...
def parse_bool(name: str, text: str) -> bool: ...
def parse_size(name: str, text: str) -> int: ...

@final
class View:
    def __new__(
        cls,
        owner: object,
        *,
        address: int,
        dtype: str,
        itemsize: int,
        shape: Sequence[int],
        strides: Sequence[int],
        gpu: int | None = None,
        writable: bool = True,
    ) -> Self: ...

@final
class Front:
    def __new__(
        cls,
        make_error: Callable[[str, str, list[int]], Exception],
        view_of: Callable[[Any], View | None] | None = None,
    ) -> Self: ...

@final
class OpSpec:
    def __new__(cls, kind: str, *, output: str = "", input: str = "", peer: str = "") -> Self: ...

@final
class Call:
    @property
    def gpu(self) -> int | None: ...
    @staticmethod
    def coalesce(calls: Sequence[Call]) -> list[Call]: ...

@final
class Completions:
    def __new__(cls) -> Self: ...
    def put(self, token: int) -> None: ...
    def take(self) -> int | None: ...

@final
class Work:
    def wait(self, timeout: float | None = None) -> None: ...
    def is_done(self) -> bool: ...
    def error(self) -> Exception | None: ...
    @property
    def source(self) -> int | None: ...
    def interrupt(self) -> None: ...
    def collected(self) -> list[bytes]: ...
    def notify(self, completions: Completions, token: int) -> None: ...

@final
class GroupConfig:
    def __new__(
        cls,
        name: str,
        global_ranks: Sequence[int],
        timeout: float,
        options: Sequence[tuple[str, str]],
    ) -> Self: ...
    def settings(self) -> list[tuple[str, str]]: ...

@final
class Group:
    @staticmethod
    def join(
        front: Front, store: object, store_host: str | None, rank: int, config: GroupConfig
    ) -> Group: ...
    @staticmethod
    def for_threads(front: Front, config: GroupConfig) -> list[Group]: ...
    def with_front(self, front: Front) -> Group: ...
    def can_split(self, config: GroupConfig) -> bool: ...
    def split(self, ranks: Sequence[int], config: GroupConfig) -> Group: ...
    def shrink(self, require_majority: bool, timeout: float | None) -> Group: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def global_ranks(self) -> list[int]: ...
    @property
    def timeout(self) -> float: ...
    def set_timeout(self, seconds: float) -> None: ...
    def describe(
        self,
        form: OpSpec,
        output: object = None,
        input: object = None,
        op: int = 0,
        factor: object = None,
        peer: int | None = None,
        tag: int = 0,
    ) -> Call: ...
    def perform(
        self, form: OpSpec, output: object, input: object, op: int, root: int | None, /
    ) -> bool: ...
    def run(self, call: Call, timeout: float | None = None) -> None: ...
    def start(self, calls: Sequence[Call], timeout: float | None = None) -> Work: ...
    def abort(self, why: str) -> None: ...
    def abort_world(self, why: str) -> None: ...
    def close(self) -> None: ...
    def status(self) -> dict[str, Any]: ...

# Anything with the buffer protocol or DLPack. Before Python 3.12 no type can say so.
_Array: TypeAlias = Any
# A share for each rank: one array to cut evenly, a list of arrays, or `(array, rows_of_each)`.
_Parts: TypeAlias = Any
_Stream: TypeAlias = Any
_Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]

@disjoint_base
class Collectives:
    def __new__(cls, engine: Group, /, *_for_subclass: object) -> Self: ...
    @overload
    def all_reduce(
        self,
        array: _Array,
        op: _Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def all_reduce(
        self, array: _Array, op: _Op = "sum", *, async_op: Literal[True], stream: _Stream = None
    ) -> ringlet.Work: ...
    @overload
    def reduce(
        self,
        array: _Array,
        root: int,
        op: _Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def reduce(
        self,
        array: _Array,
        root: int,
        op: _Op = "sum",
        *,
        async_op: Literal[True],
        stream: _Stream = None,
    ) -> ringlet.Work: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, async_op: Literal[False] = False, stream: _Stream = None
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, async_op: Literal[True], stream: _Stream = None
    ) -> ringlet.Work: ...
    @overload
    def all_gather(
        self, out: _Parts, part: _Array, *, async_op: Literal[False] = False, stream: _Stream = None
    ) -> None: ...
    @overload
    def all_gather(
        self, out: _Parts, part: _Array, *, async_op: Literal[True], stream: _Stream = None
    ) -> ringlet.Work: ...
    @overload
    def reduce_scatter(
        self,
        part: _Array,
        whole: _Parts,
        op: _Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        part: _Array,
        whole: _Parts,
        op: _Op = "sum",
        *,
        async_op: Literal[True],
        stream: _Stream = None,
    ) -> ringlet.Work: ...
    @overload
    def all_to_all(
        self,
        out: _Parts,
        whole: _Parts,
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def all_to_all(
        self, out: _Parts, whole: _Parts, *, async_op: Literal[True], stream: _Stream = None
    ) -> ringlet.Work: ...
    @overload
    def gather(
        self,
        out: _Parts | None,
        part: _Array,
        root: int,
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def gather(
        self,
        out: _Parts | None,
        part: _Array,
        root: int,
        *,
        async_op: Literal[True],
        stream: _Stream = None,
    ) -> ringlet.Work: ...
    @overload
    def scatter(
        self,
        part: _Array,
        whole: _Parts | None,
        root: int,
        *,
        async_op: Literal[False] = False,
        stream: _Stream = None,
    ) -> None: ...
    @overload
    def scatter(
        self,
        part: _Array,
        whole: _Parts | None,
        root: int,
        *,
        async_op: Literal[True],
        stream: _Stream = None,
    ) -> ringlet.Work: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> ringlet.Work: ...

_Text: TypeAlias = str | bytes | bytearray
_Timeout: TypeAlias = float | timedelta | None

@final
class StoreServer:
    def __new__(
        cls,
        host: str,
        port: int,
        *,
        listener: socket | None = None,
        max_bytes: str | None = None,
        require_token: bool = True,
    ) -> Self: ...
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def requires_token(self) -> bool: ...
    @property
    def running(self) -> bool: ...
    def close(self) -> None: ...

@final
class StoreClient:
    def __new__(
        cls, host: str, port: int, timeout: _Timeout = None, *, exceptions: object = None
    ) -> Self: ...
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    def clone(self, prefix: str = "", timeout: _Timeout = None) -> StoreClient: ...
    def set(self, key: _Text, value: _Text, timeout: _Timeout = None) -> None: ...
    def multi_set(
        self, keys: Iterable[_Text], values: Iterable[_Text], timeout: _Timeout = None
    ) -> None: ...
    def append(self, key: _Text, value: _Text, timeout: _Timeout = None) -> None: ...
    def get(self, key: _Text, timeout: _Timeout = None) -> bytes: ...
    def multi_get(self, keys: Iterable[_Text], timeout: _Timeout = None) -> list[bytes]: ...
    def wait(self, keys: Iterable[_Text], timeout: _Timeout = None) -> None: ...
    def check(self, keys: Iterable[_Text], timeout: _Timeout = None) -> bool: ...
    def add(self, key: _Text, amount: int, timeout: _Timeout = None) -> int: ...
    def compare_set(
        self, key: _Text, expected: _Text, desired: _Text, timeout: _Timeout = None
    ) -> bytes: ...
    def delete_key(self, key: _Text, timeout: _Timeout = None) -> bool: ...
    def num_keys(self, timeout: _Timeout = None) -> int: ...
    def list_keys(self, timeout: _Timeout = None) -> list[str]: ...
    def queue_push(self, key: _Text, value: _Text, timeout: _Timeout = None) -> None: ...
    def queue_pop(self, key: _Text, block: bool = True, timeout: _Timeout = None) -> bytes: ...
    def queue_len(self, key: _Text, timeout: _Timeout = None) -> int: ...
    def barrier(self, key: _Text, world_size: int, timeout: _Timeout = None) -> None: ...
    def report_in(self, timeout: _Timeout = None) -> None: ...
    def await_ranks(self, world_size: int, timeout: _Timeout = None) -> None: ...

@final
class CudaLibraries:
    def __new__(cls, front: Front, driver: Sequence[str], nccl: Sequence[str]) -> Self: ...
    def current_gpu(self) -> int: ...
    def gpu_of(self, address: int) -> int | None: ...

@final
class CudaEngine:
    def __new__(
        cls, group: Group, libraries: CudaLibraries, gpu: int, stream_ordered_memory: bool
    ) -> Self: ...
    @property
    def gpu(self) -> int: ...
    def check_gpu(self, what: str, gpu: int) -> None: ...
    def connect(self) -> None: ...
    def run(
        self, calls: Call | Sequence[Call], stream: int, timeout: float | None = None
    ) -> None: ...
    def start(
        self, calls: Call | Sequence[Call], stream: int, timeout: float | None = None
    ) -> CudaWork: ...
    def chain(self, first: int, then: int) -> None: ...
    def close(self, results_matter: bool) -> None: ...

@final
class CudaWork:
    @property
    def gpu(self) -> int: ...
    @property
    def stream(self) -> int: ...
    def order_before(self, stream: int) -> None: ...
    def wait(self, timeout: float | None = None) -> None: ...
    def is_done(self) -> bool: ...
    def error(self) -> Exception | None: ...
    def notify(self, completions: Completions, token: int) -> None: ...
