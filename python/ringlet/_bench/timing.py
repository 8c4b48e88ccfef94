"""Times a collective and checks its answer, in the same way for every library.

It needs only NumPy, so that an environment with an MPI and no ringlet can load it by path.

Calls run back to back in batches. A batch starts at a barrier and lasts as long as its slowest
rank. Batches grow until they are long enough to time, which also warms up, and the result is the
median batch's time for a call. Sizes and bandwidths mean what they mean in nccl-tests.
"""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Call = Callable[[], object]

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "barrier")
OTHER_CALLS = ("async_all_reduce", "round_trip")
"""An all_reduce that is started and awaited, and a message from rank 0 to rank 1 and back."""
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")

BATCH_SECONDS = 0.01
BATCHES = 5

_CACHE_LINE = 64
# A prime, so that a piece which lands a power of two away from its place is noticed.
_PERIOD = 4099


class Library(Protocol):
    """One rank's handle on a way of running collectives."""

    rank: int
    size: int

    def bind(self, collective: str, output: Array, input: Array, dtype: str) -> Call:
        """The call to time. all_reduce sums `output` in place, and rank 0 broadcasts it."""

    def empty(self, size: int, dtype: Any, /) -> Array:
        """Where its buffers come from."""

    def barrier(self) -> object: ...

    def maximum(self, value: float) -> float:
        """The largest `value` that any rank passed."""


class WrongAnswerError(Exception):
    """A collective finished, and left other values than it should have."""


def time_calls(library: Library, call: Call, batch_seconds: float = BATCH_SECONDS) -> float:
    """Seconds for one `call`. Every rank makes as many calls, and gets the same figure."""
    call()
    calls = 1
    samples: list[float] = []
    while len(samples) < BATCHES:
        library.barrier()
        start = time.perf_counter()
        for _ in itertools.repeat(None, calls):
            call()
        seconds = library.maximum(time.perf_counter() - start)
        if seconds >= batch_seconds / 2:
            samples.append(seconds / calls)
        else:
            # Earlier batches of this length looked long enough only because they were disturbed.
            samples.clear()
            calls = math.ceil(calls * min(batch_seconds / seconds, 20))
    return statistics.median(samples)


def measure(library: Library, collective: str, size: int, dtype: str = "float32") -> float:
    """Seconds for one call of `collective` on about `size` bytes, with its answer checked."""
    case = _Case(library, collective, size, dtype)
    # A sum in place grows with every call. Terms that cancel never overflow or turn subnormal.
    cancelling = collective.endswith("all_reduce")
    case.load(cancelling)
    seconds = time_calls(library, case.call)
    case.check(cancelling)
    if cancelling:
        case.run_once()
    return seconds


def round_trip(
    rank: int, send: Callable[..., object], recv: Callable[..., object], output: Any, input: Any
) -> Call:
    """Rank 0's `input` goes to rank 1's `output`, and from there to rank 0's."""

    def ask() -> None:
        send(input, 1)
        recv(output, 1)

    def answer() -> None:
        recv(output, 0)
        send(output, 0)

    return (ask, answer)[rank]


def verify(library: Library, collective: str, size: int, dtype: str = "float32") -> None:
    """Make one call, and raise `WrongAnswerError` on every rank unless all got the right answer."""
    _Case(library, collective, size, dtype).run_once()


def exact_size(collective: str, size: int, dtype: str, ranks: int) -> int:
    """The bytes that `measure` uses: whole elements, and at least one for each part."""
    if collective == "barrier":
        return 0
    parts = ranks if collective in ("reduce_scatter", "all_gather", "all_to_all") else 1
    step = parts * _storage(dtype).itemsize
    return max(size // step, 1) * step


def bus_factor(collective: str, ranks: int) -> float:
    """The bytes that a rank's link must carry for each byte of the message."""
    remote = (ranks - 1) / ranks
    return {"all_reduce": 2 * remote, "broadcast": 1.0}.get(collective, remote)


def _storage(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def _allocate(library: Library, size: int, dtype: str) -> Array:
    """Aligned as torch aligns a tensor."""
    raw = library.empty(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(_storage(dtype))


@functools.cache
def _pattern(source: int, destination: int = 0) -> Array:
    """Integers so small that their sums are exact in any type and any order."""
    return np.random.default_rng([source, destination]).integers(-3, 4, _PERIOD, np.int16)


class _Case:
    """One rank's buffers. Each is a row of equal parts, and each part repeats a pattern."""

    def __init__(self, library: Library, collective: str, size: int, dtype: str) -> None:
        self._library, self._dtype = library, dtype
        self._collective = collective.removeprefix("async_")
        self._size = whole = exact_size(collective, size, dtype, library.size)
        part = whole // library.size
        inputs = dict.fromkeys(["reduce_scatter", "all_to_all", "round_trip"], whole)
        inputs["all_gather"] = part
        self.input = _allocate(library, inputs.get(collective, 0), dtype)
        self.output = _allocate(library, part if collective == "reduce_scatter" else whole, dtype)
        self.call = library.bind(collective, self.output, self.input, dtype)

    def run_once(self) -> None:
        self.load(cancelling=False)
        self.call()
        self.check(cancelling=False)

    def load(self, cancelling: bool) -> None:
        rank, size = self._library.rank, self._library.size
        before = np.full(_PERIOD, -99)
        if self._collective == "all_reduce":
            before = _pattern(rank) - (_pattern((rank + 1) % size) if cancelling else 0)
        elif self._collective == "broadcast" and rank == 0:
            before = _pattern(rank)
        parts = 1 if self._collective in ("all_gather", "round_trip") else size
        inputs = [_pattern(rank, peer) for peer in range(parts)]
        for target, values in self._pair(self.output, [before]) + self._pair(self.input, inputs):
            target[...] = values

    def check(self, cancelling: bool) -> None:
        right = [np.zeros(_PERIOD)] if cancelling else self._answer()
        pairs = self._pair(self.output, right)
        is_wrong = any((found != values).any() for found, values in pairs)
        culprit = self._library.maximum(self._library.rank if is_wrong else -1)
        if culprit >= 0:
            raise WrongAnswerError(
                f"{self._collective} of {self._size} bytes of {self._dtype} "
                f"gave a wrong answer on rank {culprit:.0f}"
            )

    def _answer(self) -> list[Array]:
        is_scattered = self._collective in ("reduce_scatter", "all_to_all")
        destination = self._library.rank if is_scattered else 0
        parts = [_pattern(source, destination) for source in range(self._library.size)]
        if self._collective in ("all_reduce", "reduce_scatter"):
            return [np.sum(parts, axis=0)]
        return parts[:1] if self._collective in ("broadcast", "round_trip") else parts

    def _pair(self, buffer: Array, patterns: list[Array]) -> list[tuple[Array, Array]]:
        """The bits of `buffer` in pieces, each with the bits that broadcast over it."""
        bits = buffer.view(f"u{buffer.itemsize}")
        pairs = []
        for part, pattern in zip(np.split(bits, len(patterns)), patterns, strict=True):
            if self._dtype == "bfloat16":
                values = (pattern.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
            else:
                values = pattern.astype(self._dtype).view(bits.dtype)
            rest = part.size % _PERIOD
            body, tail = np.split(part, [part.size - rest])
            pairs += [(body.reshape(-1, _PERIOD), values), (tail, values[:rest])]
        return pairs
