"""Seeded random calls of every collective, compared with what one process computes."""

import random

import pytest
import torch
import torch.distributed as dist

import reference
import ringlet
from reference import all_gather_single, reduce_scatter_single

# Around a cache line, the slot that the tests set, and the default one.
COUNTS = [0, 1, 2, 7, 8, 9, 16, 63, 64, 65, 255, 257, 1000, 4099]
LAYOUTS = ["contiguous", "contiguous", "offset", "stepped", "transposed", "padded"]
NOT_IN_NCCL = [torch.int16, torch.uint16, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
# Peers read only contiguous buffers where they lie, and only if all ranks' are. So most cases
# have all of one kind.
MEMORIES = ["shared", "shared", "private", "either"]


class Case:
    """Every rank draws the same case from the seed, but for its own layouts."""

    def __init__(self, seed, rank, size, exact, scale, contiguous=False):
        self.rng, self.own_rng = random.Random(seed), random.Random(f"{seed} {rank}")
        self.generator = torch.Generator().manual_seed(seed)
        self.rank, self.size, self.exact, self.scale = rank, size, exact, scale
        self.dtype = self.rng.choice(reference.DTYPES)
        self.op = self.rng.choice(reference.ops_for(self.dtype))
        self.root = self.rng.randrange(size)
        self.factors = [self.rng.choice([0.5, 1.0, 2.0]) for _ in range(size)]
        self.async_op = self.own_rng.random() < 0.3
        self.layouts = LAYOUTS[:3] if contiguous else LAYOUTS
        self.memory = self.rng.choice(MEMORIES)

    def keep_to_nccl(self):
        """What it refuses, and how its AVG rounds, are in cuda/test_nccl.py."""
        is_too_new = self.dtype in reference.FLOAT8S and torch.cuda.get_device_capability(0) < (9,)
        if self.dtype in NOT_IN_NCCL or is_too_new:
            self.dtype, self.op = torch.float32, "SUM"
        if self.op.startswith("B") and (self.dtype != torch.bool or self.op == "BXOR"):
            self.op = "MAX"
        if self.op == "AVG" and self.dtype not in reference.SIGNED and self.size.bit_count() > 1:
            self.op = "SUM"

    def zeros(self, count):
        kind = self.own_rng.choice(MEMORIES[1:3]) if self.memory == "either" else self.memory
        allocate = ringlet.empty if kind == "shared" else torch.empty
        return allocate(count, dtype=self.dtype).zero_()

    def count(self):
        return self.rng.choice(COUNTS) * self.scale

    def counts(self):
        even = self.rng.random() < 0.5
        return [self.count()] * self.size if even else [self.count() for _ in range(self.size)]

    def values(self, count):
        dtype, generator = self.dtype, self.generator
        if dtype == torch.bool:
            return torch.rand(count, generator=generator) < 0.7
        if not (dtype.is_floating_point or dtype.is_complex):
            bound = 2 ** min(8 * dtype.itemsize, 59)
            return torch.randint(bound, (count,), generator=generator).to(dtype)
        if self.exact:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            return torch.randn(count, dtype=wide, generator=generator).to(dtype)
        # Between hosts the order of additions is free, so use values for which it cannot matter.
        return torch.randint(0, 2, (count,), generator=generator).to(torch.float32).to(dtype)

    def place(self, values):
        """`values` in memory of some layout."""
        count, layout = values.numel(), self.own_rng.choice(self.layouts)
        rows = next((rows for rows in (7, 5, 3, 2) if count and count % rows == 0), 1)
        memory = self.zeros(3 * count + 9)
        view = {
            "contiguous": lambda: memory[:count],
            "offset": lambda: memory[1 : 1 + count],
            "stepped": lambda: memory[: 3 * count : 3],
            "transposed": lambda: memory[:count].view(count // rows, rows).t(),
            "padded": lambda: memory[: count + rows].view(rows, -1)[:, :-1],
        }[layout]()
        return view.copy_(values.view(view.shape))

    def blank(self, count):
        return self.place(torch.zeros(count, dtype=self.dtype))

    def call(self, function, *args, **kwargs):
        if work := function(*args, **kwargs, async_op=self.async_op):
            work.wait()

    def reduce_op(self):
        if self.op == "PREMUL_SUM":
            return reference.premul_sum(self.factors[self.rank])
        return getattr(dist.ReduceOp, self.op)

    def reduce(self, tensors):
        return reference.reduce(self.op, tensors, self.factors)


def all_reduce(case):
    count = case.count()
    inputs = [case.values(count) for _ in range(case.size)]
    tensor = case.place(inputs[case.rank])
    case.call(dist.all_reduce, tensor, case.reduce_op())
    return [tensor], [case.reduce(inputs)]


def reduce(case):
    count = case.count()
    inputs = [case.values(count) for _ in range(case.size)]
    tensor = case.place(inputs[case.rank])
    case.call(dist.reduce, tensor, case.root, case.reduce_op())
    return [tensor], [case.reduce(inputs) if case.rank == case.root else inputs[case.rank]]


def broadcast(case):
    values = case.values(case.count())
    tensor = case.place(values) if case.rank == case.root else case.blank(len(values))
    case.call(dist.broadcast, tensor, case.root)
    return [tensor], [values]


def all_gather(case):
    inputs = [case.values(count) for count in case.counts()]
    outputs = [case.blank(len(part)) for part in inputs]
    case.call(dist.all_gather, outputs, case.place(inputs[case.rank]))
    return outputs, inputs


def all_gather_into_one(case):
    count = case.count()
    inputs = [case.values(count) for _ in range(case.size)]
    output = case.blank(count * case.size)
    case.call(all_gather_single, output, case.place(inputs[case.rank]))
    return [output], [torch.cat(inputs)]


def gather(case):
    inputs = [case.values(count) for count in case.counts()]
    outputs = [case.blank(len(part)) for part in inputs] if case.rank == case.root else []
    case.call(dist.gather, case.place(inputs[case.rank]), outputs, case.root)
    return outputs, inputs[: len(outputs)]


def scatter(case):
    parts = [case.values(count) for count in case.counts()]
    inputs = [case.place(part) for part in parts] if case.rank == case.root else []
    output = case.blank(len(parts[case.rank]))
    case.call(dist.scatter, output, inputs, case.root)
    return [output], [parts[case.rank]]


def reduce_scatter(case):
    counts = case.counts()
    inputs = [[case.values(count) for count in counts] for _ in range(case.size)]
    own, output = [case.place(part) for part in inputs[case.rank]], case.blank(counts[case.rank])
    case.call(dist.reduce_scatter, output, own, case.reduce_op())
    expected = case.reduce([parts[case.rank] for parts in inputs])
    return [output, *own], [expected, *inputs[case.rank]]


def reduce_scatter_from_one(case):
    count = case.count()
    inputs = [case.values(count * case.size) for _ in range(case.size)]
    output = case.blank(count)
    case.call(reduce_scatter_single, output, case.place(inputs[case.rank]), case.reduce_op())
    return [output], [case.reduce(inputs)[count * case.rank :][:count]]


def all_to_all(case):
    matrix = [[case.values(count) for count in case.counts()] for _ in range(case.size)]
    expected = [row[case.rank] for row in matrix]
    outputs = [case.blank(len(part)) for part in expected]
    case.call(dist.all_to_all, outputs, [case.place(part) for part in matrix[case.rank]])
    return outputs, expected


def all_to_all_from_one(case):
    matrix = [[case.values(2 * count) for count in case.counts()] for _ in range(case.size)]
    sent, expected = matrix[case.rank], [row[case.rank] for row in matrix]
    source = torch.cat(sent).view(-1, 2)
    output = torch.zeros(2, sum(map(len, expected)) // 2, dtype=case.dtype).t()
    rows = [[len(part) // 2 for part in parts] for parts in (expected, sent)]
    case.call(dist.all_to_all_single, output, source, *rows)
    return [output], [torch.cat(expected)]


COLLECTIVES = [
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    all_gather_into_one,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_from_one,
    all_to_all,
    all_to_all_from_one,
]


def check(world, size, seeds, scale=1, env=None, contiguous=False):
    # Other routes lead to the same algorithms, and more ranks take turns at the same cores.
    if world.route != "direct" or size > 4:
        seeds = seeds[: len(seeds) // 2]
    if world.on_gpu:
        seeds = seeds[: len(seeds) // 3]
    # NCCL adds in an order of its own.
    exact = world.is_one_host and not world.uses_nccl

    def main(rank):
        for seed in seeds:
            case = Case(seed, rank, size, exact, scale, contiguous)
            if case.op == "PREMUL_SUM" and not world.has_premul_sum:
                case.op = "SUM"
            if world.uses_nccl:
                case.keep_to_nccl()
            collective = COLLECTIVES[seed % len(COLLECTIVES)]
            for got, expected in zip(*collective(case), strict=True):
                description = f"seed {seed}: {collective.__name__} {case.dtype} {case.op}"
                assert reference.same_bits(got.reshape(-1), expected), description

    world.run(size, main, env=env)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
@pytest.mark.host_memory("slots and threads are the CPU engine's")
def test_small_slots_put_every_boundary_within_reach(world, size):
    check(world, size, range(1000 * size, 1000 * size + 330), env={"RINGLET_SLOT_SIZE": "1K"})


@pytest.mark.parametrize(("size", "threads"), [(2, "1"), (3, "3"), (5, "2")])
@pytest.mark.host_memory("slots and threads are the CPU engine's")
def test_buffers_that_peers_can_read_on_any_number_of_threads(world, size, threads):
    if world.placement == "tcp" or world.route not in ("direct", "asynchronous"):
        pytest.skip("this is decided below the routes, and within a host")
    env = {"RINGLET_SLOT_SIZE": "1K", "RINGLET_THREADS": threads}
    check(world, size, range(100 * size, 100 * size + 330), scale=9, env=env, contiguous=True)


@pytest.mark.parametrize("size", [2, 5])
def test_default_settings(world, size):
    check(world, size, range(220))
    check(world, size, range(300, 344), scale=61)
