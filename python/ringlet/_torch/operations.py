"""torch's name and arguments for each operation. Group and Backend both offer these."""

from datetime import timedelta
from typing import Any

from torch.autograd.graph import increment_version
from torch.distributed import ReduceOp

from ringlet import _core
from ringlet._core import OpSpec
from ringlet._torch import compat, private
from ringlet._torch.cuda import premul_factor
from ringlet._torch.sparse import start_if_sparse
from ringlet._torch.work import Work

_increment_version = private.find("_C._increment_version", "calls are slower") or increment_version

BARRIER = OpSpec("barrier")
OPERATIONS: dict[str, "Operation"] = {}


class Operation:
    """A row of the table. `forms` has the full arguments and then the short ones, `|` between.

    Each `[]` is a level of list. `versions` marks where Gloo tells autograd that it has written.
    """

    # `_core.Operation` reads these, and those that are set below.
    op_hashes = tuple(getattr(ReduceOp.RedOpType, name).value for name in _core.OPS)
    """A ReduceOp hashes to its kind's value, in a tenth of the time that asking for that takes."""
    work_class, factor_of, no_timeout = Work, staticmethod(premul_factor), timedelta(0)

    def __init__(
        self, name: str, spec: OpSpec, options: str, forms: str, *, versions: bool = False
    ) -> None:
        self.name, self.spec = name, spec
        self.options: Any = compat.options_class(options) if options else None
        self.forms = [form.split() for form in forms.split("|")]
        self.listed = self.forms[0][0].endswith("]") and name != "alltoall"
        self.coalesced = name.endswith("_coalesced")
        self.on_write = _increment_version if versions else None
        self.otherwise = start_if_sparse if name == "allreduce" else None
        self.run = _core.Operation(self).run
        OPERATIONS[name] = self


_ALL_REDUCE = OpSpec("all_reduce", output="tensor")
_ALL_GATHER = OpSpec("all_gather", output="tensor_list", input="tensor")
_ALL_GATHER_SINGLE = OpSpec("all_gather", output="output_tensor", input="input_tensor")
_REDUCE_SCATTER = OpSpec("reduce_scatter", output="output", input="input")
_RECV = OpSpec("recv", output="tensor", peer="src")
_GATHERS = "output_tensors[][] input_tensors[] opts | output_tensors[] input_tensor"
_SCATTERS = "output_tensors[] input_tensors[][] opts"
_SPLITS = "output input output_split_sizes[] input_split_sizes[]"
_SEVERAL = "outputs[] inputs[] opts"

# fmt: off
Operation("allreduce", _ALL_REDUCE, "Allreduce",
          "tensors[] opts | tensors[] op timeout | tensor op timeout")
Operation("allreduce_coalesced", _ALL_REDUCE, "AllreduceCoalesced", "tensors[] opts", versions=True)
Operation("reduce", OpSpec("reduce", output="tensor", peer="dst"), "Reduce",
          "tensors[] opts | tensor root op timeout")
Operation("broadcast", OpSpec("broadcast", output="tensor", peer="src"), "Broadcast",
          "tensors[] opts | tensor root timeout")
Operation("allgather", _ALL_GATHER, "Allgather", f"{_GATHERS} timeout", versions=True)
Operation("allgather_coalesced", _ALL_GATHER, "Allgather",
          "output_lists[][] input_list[] opts", versions=True)
Operation("all_gather_single", _ALL_GATHER_SINGLE, "Allgather", "output input opts", versions=True)
Operation("all_gather_single_coalesced", _ALL_GATHER_SINGLE, "Allgather", _SEVERAL, versions=True)
Operation("gather", OpSpec("gather", output="gather_list", input="tensor", peer="dst"), "Gather",
          f"{_GATHERS} root timeout", versions=True)
Operation("gather_single", OpSpec("gather", output="gather_tensor", input="tensor", peer="dst"),
          "Gather", "output input opts", versions=True)
Operation("scatter", OpSpec("scatter", output="tensor", input="scatter_list", peer="src"),
          "Scatter", f"{_SCATTERS} | output_tensor input_tensors[] root timeout")
Operation("reduce_scatter", OpSpec("reduce_scatter", output="output", input="input_list"),
          "ReduceScatter", f"{_SCATTERS} | output input[] op timeout", versions=True)
Operation("reduce_scatter_single", _REDUCE_SCATTER, "ReduceScatter",
          "outputTensor inputTensor opts", versions=True)
Operation("reduce_scatter_single_coalesced", _REDUCE_SCATTER, "ReduceScatter", _SEVERAL,
          versions=True)
Operation("alltoall", OpSpec("all_to_all", output="output_tensor_list", input="input_tensor_list"),
          "AllToAll", "output_tensors[] input_tensors[] opts", versions=True)
Operation("all_to_all_single", OpSpec("all_to_all", output="output", input="input"), "AllToAll",
          f"{_SPLITS} opts | {_SPLITS} timeout")
Operation("send", OpSpec("send", input="tensor", peer="dst"), "", "tensors[] dstRank tag")
Operation("recv", _RECV, "", "tensors[] srcRank tag")
Operation("recv_anysource", _RECV, "", "tensors[] tag")
# fmt: on
