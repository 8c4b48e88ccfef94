"""Ranks on which each call is made on copies of its tensors on a GPU, so that the conformance suite
can be run there."""

import collections
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import ringlet
from harness import World, eventually
from ringlet._torch import compat
from ringlet._torch.group import Group
from ringlet._torch.operations import OPERATIONS

from .rig import launcher, like


class Mirror:
    """A copy on the GPU of each storage that a pending call uses, and so of its views' overlaps."""

    def __init__(self, rig):
        self.rig, self.lock = rig, threading.RLock()
        self.copies, self.users = {}, collections.Counter()

    def lend(self, tensor):
        storage = tensor.untyped_storage()
        with self.lock:
            if not self.users[storage]:
                self.copies[storage] = self.rig.upload(storage)
            self.users[storage] += 1
            return like(tensor, self.copies[storage])

    def take_back(self, tensors):
        with self.lock:
            for storage in {tensor.untyped_storage() for tensor in tensors}:
                storage.copy_(self.rig.download(self.copies[storage]))
            self.users.subtract(tensor.untyped_storage() for tensor in tensors)


class Work(dist.Work):
    """It has ended once its results are back on the host."""

    def __init__(self, work, mirror, tensors, outputs):
        super().__init__()
        self.work, self.mirror, self.tensors, self.outputs = work, mirror, tensors, outputs

    def wait(self, timeout=None):
        # With a timeout the host waits, and so hears of a mismatch in this very call.
        self.work.wait(timeout or timedelta(seconds=100))
        return self.take_back()

    def take_back(self):
        with self.mirror.lock:
            tensors, self.tensors = self.tensors, []
            self.mirror.take_back(tensors)
        return True

    def is_completed(self):
        return self.work.is_completed() and (self.exception() is not None or self.wait())

    def is_success(self):
        return self.is_completed() and self.work.is_success()

    def exception(self):
        return self.work.exception()

    def result(self):
        return self.wait() and self.outputs

    def _source_rank(self):
        return self.work._source_rank()

    def get_future(self):
        return self.work.get_future().then(lambda _: self.result())


def can_be_mirrored(tensor):
    has_memory = tensor.layout == torch.strided and tensor.is_cpu
    return has_memory and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def mirror_calls(rig):
    mirror, batch = Mirror(rig), []

    def wrap(method):
        def on_gpu(group, *args):
            # What comes last may be a tag that is a tensor.
            count = len(args) - (not isinstance(args[-1], list))
            operands, rest = args[:count], args[count:]
            tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, torch.Tensor)]
            if not all(map(can_be_mirrored, tensors)):
                return method(group, *args)
            work = method(group, *tree_map_only(torch.Tensor, mirror.lend, operands), *rest)
            if not getattr(args[-1], "asyncOp", True) and not (work and work.inner._is_deferred()):
                eventually(lambda: not ringlet.status(group).pending)
                if error := ringlet.status(group).error:
                    raise error
                mirror.take_back(tensors)
                return work
            batch.append(work := Work(work, mirror, tensors, tree_leaves(args[0])))
            return work

        return lambda group, *args, **named: on_gpu(group, *args, *named.values())

    def start_coalescing(group, _):
        batch.clear()
        start(group, rig.device)

    def end_coalescing(group, _):
        tensors = [tensor for work in batch for tensor in vars(work).pop("tensors")]
        outputs = [tensor for work in batch for tensor in work.outputs]
        for work in batch:
            work.tensors = []
        return Work(end(group, rig.device), mirror, tensors, outputs)

    for name in OPERATIONS.keys() | compat.OLDER_SPELLINGS.keys():
        if callable(method := vars(Group).get(name)):
            setattr(Group, name, wrap(method))
    start, end = Group.start_coalescing, Group.end_coalescing
    Group._start_coalescing, Group._end_coalescing = start_coalescing, end_coalescing
    # For `batch_isend_irecv`, which asks the backend of the tensors that it was given.
    dist.group.WORLD._backends["cpu"]._device = rig.device


@dataclass
class GpuWorld(World):
    """Each rank has a GPU and uses NCCL, or if `is_staged` all share one."""

    make_rig: object = None
    is_staged: bool = False

    on_gpu = True

    @property
    def uses_nccl(self):
        return not self.is_staged

    def run(self, size, function, *, timeout=60, env=None):
        def main(rig):
            rig.set_timeout(timeout)
            mirror_calls(rig)
            return function(rig.rank)

        how = {"bound": True, "shared": self.is_staged, "env": env or {}}
        return launcher(self.make_rig)(size, **how)(main)
