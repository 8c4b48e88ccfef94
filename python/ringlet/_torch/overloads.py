"""Turns a ProcessGroup method's short forms and keywords into its full arguments.

torch's own overloads would call back through C++, which on some releases strips the Work of all
but `wait`, or never comes back.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, SupportsIndex

from torch import Tensor
from torch.distributed import ReduceOp

from ringlet._torch.operations import Operation

_OPTIONAL = {"opts", "op", "timeout"}
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_TYPES: dict[str, Any] = {
    "opts": (),
    "op": (ReduceOp, ReduceOp.RedOpType),
    "timeout": (timedelta, type(None)),
    **dict.fromkeys(("root", "dstRank", "srcRank", "tag"), (int, SupportsIndex)),
}


def full_arguments(
    operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    options, forms = operation.options, operation.forms
    for form in forms:
        if (given := _bind(form, args, kwargs)) is not None:
            break
    else:
        accepted = " or ".join(f"({', '.join(form)})" for form in forms)
        raise TypeError(f"{operation.name}: the arguments must be {accepted}")
    operands = [(p, value) for p, value in given.items() if p not in _FIELDS and p != "opts"]
    full = [
        [value] if short.count("[") < long.count("[") else value
        for (short, value), long in zip(operands, forms[0], strict=False)
    ]
    if options is None:
        return tuple(full)
    opts = given.get("opts") or options()
    for parameter, field in _FIELDS.items():
        if given.get(parameter) is not None:
            setattr(opts, field, given[parameter])
    return (*full, opts)


def _bind(
    parameters: list[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """The value of each parameter that has one, in order; None if the call has another form."""
    given = dict(zip(parameters, args, strict=False))
    given |= {p: kwargs[name] for p in parameters[len(args) :] if (name := p.strip("[]")) in kwargs}
    if len(given) != len(args) + len(kwargs) or not set(parameters) - _OPTIONAL <= given.keys():
        return None
    for parameter, value in given.items():
        operand = Sequence if parameter.endswith("]") else Tensor
        # The direct route reads any kind of options that has the fields.
        is_options = parameter == "opts" and hasattr(value, "asyncOp")
        if not (is_options or isinstance(value, _TYPES.get(parameter, operand))):
            return None
    return given
