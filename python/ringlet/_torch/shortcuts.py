"""A short way for the commonest calls: blocking ones on plain tensors on the CPU.

Such a call, if small, is mostly Python, so here it takes one frame and one call into the engine.
"""

from collections.abc import Callable
from typing import Any

import torch

from ringlet._torch import compat, operations
from ringlet._torch.compat import dispatch_modes, profiler_enabled
from ringlet._torch.operations import FACTORLESS_OPS
from ringlet._torch.overloads import options_of
from ringlet._torch.router import NO_TIMEOUT
from ringlet._torch.work import Work

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})

_FORMS = {
    "allreduce": operations.ALL_REDUCE,
    "broadcast": operations.BROADCAST,
    "all_gather_single": operations.ALL_GATHER_SINGLE,
    "reduce_scatter_single": operations.REDUCE_SCATTER_SINGLE,
    "all_to_all_single": operations.ALL_TO_ALL_SINGLE,
}


def shorten(operation: str, arity: int, general: Callable[..., Any]) -> Callable[..., Any]:
    """A method of the group that runs what it can of `operation`, and passes on the rest."""
    if operation not in _FORMS:
        return general
    form, options = _FORMS[operation], options_of(operation)
    reduces, is_rooted = hasattr(options, "reduceOp"), hasattr(options, "rootRank")
    # Its callers in C++ would crash on None.
    ended = Work((), []) if operation == "all_to_all_single" else None

    def method(group: Any, *args: Any, **kwargs: Any) -> Any:
        match args:
            case (
                [[output as input], opts] | [output, input, opts] | [output, input, [], [], opts]
            ) if (
                type(opts) is options
                and type(output) in PLAIN
                and type(input) in PLAIN
                and len(args) == arity
                and output.is_cpu
                and not (kwargs or opts.asyncOp or profiler_enabled() or dispatch_modes())
                and opts.timeout <= NO_TIMEOUT
                and (engine := group._shortcut) is not None
                and (op := FACTORLESS_OPS.get(hash(opts.reduceOp)) if reduces else 0) is not None
            ):
                root = opts.rootRank if is_rooted else None
                try:
                    if engine.perform(form, output, input, op, root):
                        return ended
                except TypeError:
                    # Nothing was sent, and the general way has its own answer to a sparse tensor.
                    if not output.is_sparse:
                        raise
        return general(group, *args, **kwargs)

    compat.hide_from_compiler(method)  # type: ignore[arg-type]
    return method
