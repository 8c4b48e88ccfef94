"""Makes one rank's call for a step, and works out alone what the call must leave."""

import functools
import random

import torch
import torch.distributed as dist

import ringlet
from reference import all_gather_single, reduce_scatter_single

_COMBINE = {"SUM": torch.add, "MIN": torch.minimum, "MAX": torch.maximum}
_UNEVEN = ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all", "all_to_all_single")
# Sums of these are exact in any type and order.
_VALUES = torch.randint(16, [(1 << 17) + 8191], generator=torch.Generator().manual_seed(0))
_UNWRITTEN = 200


class Call:
    """`checks` pairs each tensor that is passed with what it must hold afterwards."""

    def __init__(self, step, group, members, rank, rng, shared):
        self.step, self.group, self.members, self.rng = step, group, members, rng
        self.me, self.ranks = members.index(rank), range(len(members))
        self.checks, self.shared = [], shared

    def data(self, source, target):
        """What `source` has for `target`. An uneven part's size goes by its owner."""
        step = self.step
        owner = {"all_gather": source, "gather": source}.get(step.call, target)
        key = (step.number, owner, source * step.call.startswith("all_to_all"))
        count = step.count
        if step.call in _UNEVEN and step.number % 2:
            count = random.Random(hash(key)).randint(0, count)
        start = random.Random(hash((step.number, self.members[source], target))).randrange(8191)
        return _VALUES[start : start + count].to(getattr(torch, step.dtype))

    def reduced(self, target):
        terms = (self.data(source, target) for source in self.ranks)
        return functools.reduce(_COMBINE[self.step.op], terms)

    def tensor(self, before, after=None):
        """One time in five it has gaps."""
        stride = 2 if self.rng.random() < 0.2 else 1
        empty = ringlet.empty if self.rng.random() < self.shared else torch.empty
        tensor = empty(stride * len(before), dtype=before.dtype)[::stride].copy_(before)
        self.checks.append((tensor, before if after is None else after))
        return tensor

    def output(self, after):
        return self.tensor(torch.full_like(after, _UNWRITTEN), after)

    def start(self, async_op):
        """Returns the Work, if there is one."""
        step, me, ranks, data = self.step, self.me, self.ranks, self.data
        op, root, is_root = (
            getattr(dist.ReduceOp, step.op),
            self.members[step.root],
            me == step.root,
        )
        how = {"group": self.group, "async_op": async_op}
        match step.call:
            case "barrier":
                return dist.barrier(**how)
            case "all_reduce":
                return dist.all_reduce(self.tensor(data(me, 0), self.reduced(0)), op, **how)
            case "reduce":
                tensor = self.tensor(data(me, 0), self.reduced(0) if is_root else None)
                return dist.reduce(tensor, root, op, **how)
            case "broadcast":
                return dist.broadcast(self.tensor(data(me, 0), data(step.root, 0)), root, **how)
            case "all_gather":
                parts = [self.output(data(rank, 0)) for rank in ranks]
                return dist.all_gather(parts, self.tensor(data(me, 0)), **how)
            case "all_gather_single":
                whole = self.output(torch.cat([data(rank, 0) for rank in ranks]))
                return all_gather_single(whole, self.tensor(data(me, 0)), **how)
            case "gather":
                parts = [self.output(data(rank, 0)) for rank in ranks] if is_root else None
                return dist.gather(self.tensor(data(me, 0)), parts, root, **how)
            case "scatter":
                parts = [self.tensor(data(me, rank)) for rank in ranks] if is_root else None
                return dist.scatter(self.output(data(step.root, me)), parts, root, **how)
            case "reduce_scatter":
                parts = [self.tensor(data(me, rank)) for rank in ranks]
                return dist.reduce_scatter(self.output(self.reduced(me)), parts, op, **how)
            case "reduce_scatter_single":
                whole = self.tensor(torch.cat([data(me, rank) for rank in ranks]))
                return reduce_scatter_single(self.output(self.reduced(me)), whole, op, **how)
            case "all_to_all":
                parts = [self.output(data(rank, me)) for rank in ranks]
                return dist.all_to_all(parts, [self.tensor(data(me, r)) for r in ranks], **how)
            case "all_to_all_single":
                due, sent = [data(rank, me) for rank in ranks], [data(me, rank) for rank in ranks]
                tensors = self.output(torch.cat(due)), self.tensor(torch.cat(sent))
                return dist.all_to_all_single(*tensors, [*map(len, due)], [*map(len, sent)], **how)
        return self._start_message(async_op)

    def _start_message(self, async_op):
        step, message = self.step, self.data(self.step.root, self.step.peer)
        sender, receiver = self.members[step.root], self.members[step.peer]
        if self.me == step.root:
            send = dist.isend if async_op else dist.send
            return send(self.tensor(message), receiver, self.group, step.tag)
        if self.me != step.peer:
            return None
        arguments = self.output(message), None if step.call == "any_source" else sender
        if async_op:
            return dist.irecv(*arguments, self.group, step.tag)
        assert dist.recv(*arguments, self.group, step.tag) == sender, f"wrong sender: {step}"
        return None

    def check(self):
        for tensor, right in self.checks:
            assert torch.equal(tensor, right), f"wrong value: {self.step}"
