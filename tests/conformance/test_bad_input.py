"""A bad argument is named before anything is sent, and the group stays usable."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from reference import all_gather_single, premul_sum, reduce_scatter_single


def ones(*shape, dtype=torch.float32):
    return torch.ones(*shape, dtype=dtype)


def freed():
    view = ones(8)[2:]
    view.untyped_storage().resize_(0)
    return view


def sliding():
    return ones(8).as_strided((3, 3), (1, 1))


BAD_CALLS = [
    (TypeError, "`op`.*BAND.*float32", lambda: dist.all_reduce(ones(2), ReduceOp.BAND)),
    (TypeError, "`op`.*AVG.*bool", lambda: dist.all_reduce(ones(2) > 0, ReduceOp.AVG)),
    (TypeError, "`op`.*MAX.*complex64", lambda: dist.reduce(ones(2) * 1j, 0, ReduceOp.MAX)),
    (TypeError, "`op`.*int64", lambda: dist.all_reduce(ones(2).long(), premul_sum(0.5))),
    (TypeError, "`op`", lambda: dist.all_reduce(ones(2).view(torch.bits8))),
    (ValueError, "`src` is 2.*0 to 1", lambda: dist.broadcast(ones(2), group_src=2)),
    (ValueError, "`dst` is -1", lambda: dist.reduce(ones(2), group_dst=-1)),
    (ValueError, "`dst` is 9", lambda: dist.isend(ones(2), group_dst=9)),
    (ValueError, "`tensor_list` has 3 entries", lambda: dist.all_gather([*ones(3, 1)], ones(1))),
    (ValueError, "`tensor_list` has room for 1", lambda: dist.all_gather([*ones(2, 1)], ones(2))),
    (ValueError, "`gather_list` has 1 entries", lambda: dist.gather(ones(1), [ones(1)], 0)),
    (ValueError, "`scatter_list` has 1", lambda: dist.scatter(ones(1), [ones(1)], 0)),
    (ValueError, "`output_tensor` has room", lambda: all_gather_single(ones(6), ones(2))),
    (ValueError, "`input` has 3 elements", lambda: reduce_scatter_single(ones(1), ones(3))),
    (TypeError, "float64.*float32", lambda: all_gather_single(ones(2).double(), ones(1))),
    (
        ValueError,
        r"`input_split_sizes` is \[1, 2\]",
        lambda: dist.all_to_all_single(ones(4), ones(4), [2, 2], [1, 2]),
    ),
    (
        ValueError,
        r"`output_split_sizes` is \[5, -1\]",
        lambda: dist.all_to_all_single(ones(4), ones(4), [5, -1], [2, 2]),
    ),
    (ValueError, "`tensor` overlaps itself", lambda: dist.all_reduce(ones(1).expand(4))),
    (ValueError, "`tensor` overlaps itself", lambda: dist.irecv(sliding(), 1)),
    (ValueError, "`tensor_list` overlaps", lambda: dist.all_gather([ones(1)] * 2, ones(1))),
    (TypeError, "`tensor`.*not dense", lambda: dist.broadcast(ones(2).to_sparse(), 0)),
    (ValueError, "`tensor`.*no memory", lambda: dist.all_reduce(freed())),
]


def test_bad_calls_are_refused_by_name_and_send_nothing(world):
    def main(rank):
        for kind, message, call in BAD_CALLS if rank == 0 else []:
            with pytest.raises(kind, match=message):
                call()
        tensor = ones(2)
        dist.all_reduce(tensor)
        assert tensor.tolist() == [2, 2]

    world.run(2, main)


def test_a_meta_tensor_sends_nothing(world):
    def main(rank):
        if rank == 0 and world.route in ("dispatcher", "mode", "profiler"):
            # torch's own kernel may take it, for those who count a model's operations.
            with contextlib.suppress(NotImplementedError):
                dist.all_reduce(torch.ones(2, device="meta"))
        elif rank == 0:
            with pytest.raises(ValueError, match=r"`tensor`.*meta"):
                dist.all_reduce(torch.ones(2, device="meta"))
        dist.all_reduce(tensor := ones(2))
        assert tensor.tolist() == [2, 2]

    world.run(2, main)


def test_what_only_looks_like_overlap_is_accepted(world):
    def main(rank):
        grid = torch.zeros(3, 2)
        dist.all_gather(list(grid.unbind(1)), torch.tensor([rank + 1.0]).expand(3))
        assert grid.tolist() == [[1, 2]] * 3
        interleaved = ones(9).as_strided((3, 2), (2, 3))
        dist.all_reduce(interleaved)
        assert interleaved.unique().tolist() == [2]

    world.run(2, main)
