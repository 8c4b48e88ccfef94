"""Turns a ProcessGroup method's short forms and keywords into its full arguments.

torch's own overloads would call back through C++, which on some releases strips the Work of all
but `wait`, or never comes back.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from ringlet._torch import compat

_SPLITS = "output input output_split_sizes[] input_split_sizes[]"

# The kind of options, then the full form, then the short ones. Each `[]` is a level of list.
_FORMS = {
    "allreduce": ("Allreduce", "tensors[] opts", "tensors[] op timeout", "tensor op timeout"),
    "allreduce_coalesced": ("AllreduceCoalesced", "tensors[] opts"),
    "reduce": ("Reduce", "tensors[] opts", "tensor root op timeout"),
    "broadcast": ("Broadcast", "tensors[] opts", "tensor root timeout"),
    "allgather": (
        "Allgather",
        "output_tensors[][] input_tensors[] opts",
        "output_tensors[] input_tensor timeout",
    ),
    "allgather_coalesced": ("Allgather", "output_lists[][] input_list[] opts"),
    "all_gather_single": ("Allgather", "output input opts"),
    "all_gather_single_coalesced": ("Allgather", "outputs[] inputs[] opts"),
    "gather": (
        "Gather",
        "output_tensors[][] input_tensors[] opts",
        "output_tensors[] input_tensor root timeout",
    ),
    "gather_single": ("Gather", "output input opts"),
    "scatter": (
        "Scatter",
        "output_tensors[] input_tensors[][] opts",
        "output_tensor input_tensors[] root timeout",
    ),
    "reduce_scatter": (
        "ReduceScatter",
        "output_tensors[] input_tensors[][] opts",
        "output input[] op timeout",
    ),
    "reduce_scatter_single": ("ReduceScatter", "outputTensor inputTensor opts"),
    "reduce_scatter_single_coalesced": ("ReduceScatter", "outputs[] inputs[] opts"),
    "alltoall": ("AllToAll", "output_tensors[] input_tensors[] opts"),
    "all_to_all_single": ("AllToAll", f"{_SPLITS} opts", f"{_SPLITS} timeout"),
    "send": ("", "tensors[] dstRank tag"),
    "recv": ("", "tensors[] srcRank tag"),
    "recv_anysource": ("", "tensors[] tag"),
}
_OPTIONAL = {"opts", "op", "timeout"}
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_TYPES: dict[str, Any] = {
    "op": (ReduceOp, ReduceOp.RedOpType),
    "timeout": (timedelta, type(None)),
    **dict.fromkeys(("root", "dstRank", "srcRank", "tag"), int),
}


def options_of(operation: str) -> Any:
    """The class of the operation's options, or None if it takes none."""
    kind = _FORMS[operation][0]
    return compat.options_class(kind) if kind else None


def full_arguments(operation: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    options, forms = options_of(operation), _FORMS[operation][1:]
    for form in forms:
        if (given := _bind(form.split(), args, kwargs, options)) is not None:
            break
    else:
        accepted = " or ".join(f"({', '.join(form.split())})" for form in forms)
        raise TypeError(f"{operation}: the arguments must be {accepted}")
    operands = [(p, value) for p, value in given.items() if p not in _FIELDS and p != "opts"]
    full = [
        [value] if short.count("[") < long.count("[") else value
        for (short, value), long in zip(operands, forms[0].split(), strict=False)
    ]
    if options is None:
        return full
    opts = given.get("opts") or options()
    for parameter, field in _FIELDS.items():
        if given.get(parameter) is not None:
            setattr(opts, field, given[parameter])
    return [*full, opts]


def _bind(
    parameters: list[str], args: Sequence[Any], kwargs: dict[str, Any], options: Any
) -> dict[str, Any] | None:
    """The value of each parameter that has one, in order; None if the call has another form."""
    given = dict(zip(parameters, args, strict=False))
    given |= {p: kwargs[name] for p in parameters[len(args) :] if (name := p.strip("[]")) in kwargs}
    if len(given) != len(args) + len(kwargs) or not set(parameters) - _OPTIONAL <= given.keys():
        return None
    for parameter, value in given.items():
        operand = Sequence if parameter.endswith("]") else Tensor
        if not isinstance(
            value, options if parameter == "opts" else _TYPES.get(parameter, operand)
        ):
            return None
    return given
