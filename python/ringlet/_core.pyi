from collections.abc import Callable, Iterable, Sequence
from socket import socket
from typing import Any, Literal, Self, TypeAlias, final, overload

from typing_extensions import disjoint_base

from ringlet._errors import Error
from ringlet._options import Duration

__all__ = [
    "OPS",
    "RENDEZVOUS_KEY",
    "ArrayApi",
    "Communicator",
    "Completions",
    "CudaLibraries",
    "Frontend",
    "Gate",
    "GroupConfig",
    "OpSpec",
    "Operation",
    "StoreClient",
    "StoreServer",
    "View",
    "Work",
    "__version__",
    "choose_address",
    "count_interrupts",
    "instruction_set",
    "listen",
    "name_ranks",
    "parse_bool",
    "parse_choice",
    "parse_list",
    "parse_size",
    "seconds",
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
def name_ranks(ranks: Sequence[int]) -> str: ...
def parse_bool(name: str, text: str) -> bool: ...
def parse_choice(name: str, text: str, names: Sequence[str]) -> str: ...
def parse_list(text: str) -> list[str]: ...
def parse_size(name: str, text: str) -> int: ...
def seconds(timeout: Duration) -> float: ...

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
class Frontend:
    def __new__(
        cls,
        make_error: Callable[[str, str, list[int]], Exception],
        view_of: Callable[[Any], View | None] | None = None,
        streams_of: Callable[..., tuple[list[int], Callable[[int], Iterable[int]]]] | None = None,
        stream_ordered_memory: bool = False,
    ) -> Self: ...

@final
class OpSpec:
    def __new__(
        cls, op_type: str, *, output: str = "", input: str = "", peer: str = ""
    ) -> Self: ...

@final
class Gate:
    def __new__(
        cls,
        plain: Sequence[type],
        observers: Sequence[Callable[[], object]],
        is_grad_enabled: Callable[[], bool],
    ) -> Self: ...
    def is_open(self, args: tuple[object, ...], count: int) -> bool: ...

@final
class Operation:
    def __new__(
        cls,
        spec: OpSpec,
        *,
        listed: bool,
        coalesced: bool,
        op_hashes: Sequence[int],
        factor_of: Callable[[Any, Any], object],
        on_write: Callable[[Any], None] | None,
    ) -> Self: ...
    def run(
        self, comm: Communicator, args: tuple[object, ...]
    ) -> tuple[Work, list[Any]] | None: ...

@final
class Completions:
    def __new__(cls) -> Self: ...
    def put(self, token: int) -> None: ...
    def take(self) -> int | None: ...

@final
class Work:
    def wait(self, timeout: _Timeout = None) -> None: ...
    def is_completed(self) -> bool: ...
    def source_rank(self) -> int: ...
    @staticmethod
    def _ended(frontend: Frontend) -> Work: ...
    def _error(self) -> Exception | None: ...
    def _stream(self) -> tuple[int, int] | None: ...
    def _take_collected(self) -> list[bytes]: ...
    def _interrupt(self) -> None: ...
    def _notify(self, completions: Completions, token: int) -> None: ...

@final
class GroupConfig:
    def __new__(
        cls,
        name: str,
        global_ranks: Sequence[int],
        timeout: Duration,
        options: Sequence[tuple[str, str]],
    ) -> Self: ...
    def settings(self) -> list[tuple[str, str]]: ...

@final
class Communicator:
    @staticmethod
    def join(
        frontend: Frontend,
        store: object,
        store_host: str | None,
        rank: int,
        config: GroupConfig,
        devices: _Devices = None,
    ) -> Communicator: ...
    @staticmethod
    def for_threads(frontend: Frontend, config: GroupConfig) -> list[Communicator]: ...
    def can_split(self, config: GroupConfig) -> bool: ...
    def split(
        self,
        frontend: Frontend,
        ranks: Sequence[int],
        config: GroupConfig,
        devices: _Devices = None,
    ) -> Communicator: ...
    def shrink(self, require_majority: bool, timeout: _Timeout) -> Communicator: ...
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
    def set_timeout(self, timeout: Duration) -> None: ...
    @property
    def gpu(self) -> int | None: ...
    def connect_gpu(self, gpu: int) -> None: ...
    def submit(
        self,
        spec: OpSpec,
        array: object = None,
        peer: int | None = None,
        tag: int = 0,
        async_op: bool = False,
        stream: object = None,
        *,
        timeout: _Timeout = None,
        gpu: int | None = None,
    ) -> Work | Any: ...
    def start_batch(self, cuda: bool) -> None: ...
    def end_batch(self) -> Work: ...
    def abort(self, why: str) -> None: ...
    def abort_world(self, why: str) -> None: ...
    def close(self, results_matter: bool = True) -> None: ...
    def issued(self) -> int: ...
    def error(self) -> Error | None: ...
    def status(self) -> dict[str, Any]: ...

# Anything with the buffer protocol or DLPack. Before Python 3.12 no type can say so.
_Array: TypeAlias = Any
# A share for each rank: one array to cut evenly, a list of arrays, or `(array, rows_of_each)`.
_Parts: TypeAlias = Any
_Stream: TypeAlias = Any
_Devices: TypeAlias = Sequence[str] | None
_Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]

@disjoint_base
class ArrayApi:
    def __new__(cls, comm: Communicator, /, *_for_subclass: object) -> Self: ...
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
    ) -> Work: ...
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
    ) -> Work: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, async_op: Literal[False] = False, stream: _Stream = None
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, root: int, *, async_op: Literal[True], stream: _Stream = None
    ) -> Work: ...
    @overload
    def all_gather(
        self, out: _Parts, part: _Array, *, async_op: Literal[False] = False, stream: _Stream = None
    ) -> None: ...
    @overload
    def all_gather(
        self, out: _Parts, part: _Array, *, async_op: Literal[True], stream: _Stream = None
    ) -> Work: ...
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
    ) -> Work: ...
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
    ) -> Work: ...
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
    ) -> Work: ...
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
    ) -> Work: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...

_Text: TypeAlias = str | bytes | bytearray
_Timeout: TypeAlias = Duration | None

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
        cls, host: str, port: int, timeout: Duration, *, exceptions: object = None
    ) -> Self: ...
    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    def clone(self, prefix: str, timeout: _Timeout = None) -> StoreClient: ...
    def disconnect(self) -> None: ...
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
    def queue_pop(self, key: _Text, block: bool, timeout: _Timeout = None) -> bytes: ...
    def queue_len(self, key: _Text, timeout: _Timeout = None) -> int: ...
    def barrier(self, key: _Text, world_size: int, timeout: _Timeout = None) -> None: ...
    def report_in(self, timeout: _Timeout = None) -> None: ...
    def await_ranks(self, world_size: int, timeout: _Timeout = None) -> None: ...

@final
class CudaLibraries:
    def __new__(cls, frontend: Frontend) -> Self: ...
    def current_gpu(self) -> int: ...
    def gpu_of(self, address: int) -> int | None: ...
