"""torch's operations, each turned into calls of the engine. Group and Backend both offer these.

Each takes the arguments that `torch.distributed` passes, and returns a Work. A blocking one may
return None, but for those whose C++ callers would crash on that.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ringlet import _core
from ringlet._torch import compat
from ringlet._torch.cuda import fit_factor
from ringlet._torch.router import NO_TIMEOUT, Router
from ringlet._torch.sparse import SparseSum
from ringlet._torch.work import Work

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def _operation(function: _F) -> _F:
    OPERATIONS[function.__name__] = function
    return function


ALL_REDUCE = _core.OpSpec("all_reduce", output="tensor")
_REDUCE = _core.OpSpec("reduce", output="tensor", peer="dst")
BROADCAST = _core.OpSpec("broadcast", output="tensor", peer="src")
_ALL_GATHER = _core.OpSpec("all_gather", output="tensor_list", input="tensor")
ALL_GATHER_SINGLE = _core.OpSpec("all_gather", output="output_tensor", input="input_tensor")
_GATHER = _core.OpSpec("gather", output="gather_list", input="tensor", peer="dst")
_GATHER_SINGLE = _core.OpSpec("gather", output="gather_tensor", input="tensor", peer="dst")
_SCATTER = _core.OpSpec("scatter", output="tensor", input="scatter_list", peer="src")
_REDUCE_SCATTER = _core.OpSpec("reduce_scatter", output="output", input="input_list")
REDUCE_SCATTER_SINGLE = _core.OpSpec("reduce_scatter", output="output", input="input")
_ALL_TO_ALL = _core.OpSpec("all_to_all", output="output_tensor_list", input="input_tensor_list")
ALL_TO_ALL_SINGLE = _core.OpSpec("all_to_all", output="output", input="input")
_SEND = _core.OpSpec("send", input="tensor", peer="dst")
_RECV = _core.OpSpec("recv", output="tensor", peer="src")
BARRIER = _core.OpSpec("barrier")

# A ReduceOp hashes to its kind's value, in a tenth of the time that asking for that takes.
_OP_CODES = {getattr(ReduceOp.RedOpType, name).value: code for code, name in enumerate(_core.OPS)}
_PREMUL_SUM = _core.OPS.index("PREMUL_SUM")
FACTORLESS_OPS = {kind: code for kind, code in _OP_CODES.items() if code != _PREMUL_SUM}


def _op(opts: Any, tensor: Tensor) -> tuple[int, float | Tensor | None]:
    """The op's code, and its factor for `tensor`."""
    code = _OP_CODES[hash(op := opts.reduceOp)]
    return code, fit_factor(compat.premul_factor(op), tensor) if code == _PREMUL_SUM else None


def _only(items: Sequence[_T], argument: str) -> _T:
    if len(items) != 1:
        raise ValueError(
            f"`{argument}` has {len(items)} entries, but a rank passes exactly one; "
            "use the coalesced form for several tensors"
        )
    return items[0]


def _pairs(outputs: Sequence[_T], inputs: Sequence[Tensor]) -> list[tuple[_T, Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"`outputs` has {len(outputs)} entries, but `inputs` {len(inputs)}")
    return list(zip(outputs, inputs, strict=True))


def _limit(opts: Any) -> float | None:
    return opts.timeout.total_seconds() if opts.timeout > NO_TIMEOUT else None


def _coalesced(router: Router, calls: list[_core.Call], outputs: list[Tensor], opts: Any) -> Any:
    return router.start(calls, outputs, _limit(opts), blocking=not opts.asyncOp)


@_operation
def allreduce(router: Router, tensors: list[Tensor], opts: Any) -> Any:
    try:
        [tensor] = tensors
        code, factor = _op(opts, tensor)
        call = router.engine.describe(ALL_REDUCE, tensor, None, code, factor)
    except (TypeError, ValueError):
        if not _only(tensors, "tensors").is_sparse:
            raise
    else:
        return router.submit(call, tensors, opts)
    return allreduce_sparse(router, tensors, opts)


@_operation
def allreduce_sparse(router: Router, tensors: list[Tensor], opts: Any) -> Any:
    return SparseSum.start(router.engine, _only(tensors, "tensors"), opts.reduceOp)


@_operation
def allreduce_coalesced(router: Router, tensors: list[Tensor], opts: Any) -> Any:
    calls = [router.engine.describe(ALL_REDUCE, t, None, *_op(opts, t)) for t in tensors]
    return _coalesced(router, calls, tensors, opts)


@_operation
def reduce(router: Router, tensors: list[Tensor], opts: Any) -> Any:
    tensor = _only(tensors, "tensors")
    call = router.engine.describe(_REDUCE, tensor, None, *_op(opts, tensor), opts.rootRank)
    return router.submit(call, tensors, opts)


@_operation
def broadcast(router: Router, tensors: list[Tensor], opts: Any) -> Any:
    call = router.engine.describe(BROADCAST, _only(tensors, "tensors"), peer=opts.rootRank)
    return router.submit(call, tensors, opts)


@_operation
def allgather(router: Router, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
    parts = list(_only(outputs, "output_tensors"))
    call = router.engine.describe(_ALL_GATHER, parts, _only(inputs, "input_tensors"))
    return router.submit(call, parts, opts)


@_operation
def allgather_coalesced(
    router: Router, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
) -> Any:
    """`outputs[rank][i]` gets that rank's `inputs[i]`."""
    by_rank = [_pairs(parts, inputs) for parts in outputs]
    calls = [
        router.engine.describe(_ALL_GATHER, [pairs[i][0] for pairs in by_rank], tensor)
        for i, tensor in enumerate(inputs)
    ]
    return _coalesced(router, calls, [part for parts in outputs for part in parts], opts)


@_operation
def all_gather_single(router: Router, output: Tensor, input: Tensor, opts: Any) -> Any:
    return router.submit(router.engine.describe(ALL_GATHER_SINGLE, output, input), [output], opts)


@_operation
def all_gather_single_coalesced(
    router: Router, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Any:
    calls = [router.engine.describe(ALL_GATHER_SINGLE, *pair) for pair in _pairs(outputs, inputs)]
    return _coalesced(router, calls, outputs, opts)


@_operation
def gather(router: Router, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
    parts = list(_only(outputs, "output_tensors")) if outputs else []
    tensor = _only(inputs, "input_tensors")
    call = router.engine.describe(_GATHER, parts, tensor, peer=opts.rootRank)
    return router.submit(call, parts, opts)


@_operation
def gather_single(router: Router, output: Tensor, input: Tensor, opts: Any) -> Any:
    call = router.engine.describe(_GATHER_SINGLE, output, input, peer=opts.rootRank)
    return router.submit(call, [output], opts)


@_operation
def scatter(router: Router, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Any:
    parts = list(_only(inputs, "input_tensors")) if inputs else []
    tensor = _only(outputs, "output_tensors")
    call = router.engine.describe(_SCATTER, tensor, parts, peer=opts.rootRank)
    return router.submit(call, outputs, opts)


@_operation
def reduce_scatter(
    router: Router, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
) -> Any:
    output, parts = _only(outputs, "output_tensors"), list(_only(inputs, "input_tensors"))
    call = router.engine.describe(_REDUCE_SCATTER, output, parts, *_op(opts, output))
    return router.submit(call, outputs, opts)


@_operation
def reduce_scatter_single(router: Router, output: Tensor, input: Tensor, opts: Any) -> Any:
    call = router.engine.describe(REDUCE_SCATTER_SINGLE, output, input, *_op(opts, output))
    return router.submit(call, [output], opts)


@_operation
def reduce_scatter_single_coalesced(
    router: Router, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Any:
    calls = [
        router.engine.describe(REDUCE_SCATTER_SINGLE, output, input, *_op(opts, output))
        for output, input in _pairs(outputs, inputs)
    ]
    return _coalesced(router, calls, outputs, opts)


@_operation
def alltoall(router: Router, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Any:
    call = router.engine.describe(_ALL_TO_ALL, list(outputs), list(inputs))
    return router.submit(call, outputs, opts)


@_operation
def all_to_all_single(
    router: Router,
    output: Tensor,
    input: Tensor,
    output_rows: Sequence[int],
    input_rows: Sequence[int],
    opts: Any,
) -> Any:
    call = router.engine.describe(
        ALL_TO_ALL_SINGLE,
        (output, output_rows) if len(output_rows) else output,
        (input, input_rows) if len(input_rows) else input,
    )
    return router.submit(call, [output], opts) or Work((), [output])


@_operation
def send(router: Router, tensors: list[Tensor], peer: int, tag: int) -> Any:
    call = router.engine.describe(_SEND, None, _only(tensors, "tensors"), peer=peer, tag=tag)
    return router.post(call, tensors)


@_operation
def recv(router: Router, tensors: list[Tensor], peer: int | None, tag: int) -> Any:
    call = router.engine.describe(_RECV, _only(tensors, "tensors"), peer=peer, tag=tag)
    return router.post(call, tensors)


@_operation
def recv_anysource(router: Router, tensors: list[Tensor], tag: int) -> Any:
    return recv(router, tensors, None, tag)


def barrier(router: Router, device: torch.device, opts: Any) -> Any:
    call = router.engine.describe(BARRIER)
    if device.type == "cuda" and router.cuda is not None:
        return router.cuda.barrier(call, device.index, not opts.asyncOp, _limit(opts))
    return router.submit(call, [], opts)
