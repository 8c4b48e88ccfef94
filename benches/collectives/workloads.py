"""The work other than single collectives. Each function checks its answer.

It returns seconds, unless it says otherwise.
"""

import contextlib
import ctypes
import functools
import statistics
import subprocess
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn import functional

from ringlet import _core
from ringlet._bench import timing

DDP_WIDTH, DDP_LAYERS, DDP_BATCH = 2048, 4, 16
TOKEN_WIDTH, TOKEN_BLOCKS, TOKEN_CONTEXT = 768, 12, 32
WAIT_SECONDS = 0.5
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def new_group(library):
    """Making a group of all ranks. It is then checked and destroyed, off the clock."""
    samples = []
    for _ in range(3):
        library.barrier()
        start = time.perf_counter()
        group = dist.new_group()
        samples.append(library.maximum(time.perf_counter() - start))
        count = torch.ones(1)
        dist.all_reduce(count, group=group)
        _check_close(count, torch.tensor(float(library.size)))
        library.barrier()
        dist.destroy_process_group(group)
    return statistics.median(samples)


def async_call(library):
    """An asynchronous all_reduce of 8 bytes with its `wait()`, over the time of a blocking one."""
    tensor = torch.zeros(2)
    calls = (lambda: dist.all_reduce(tensor, async_op=True).wait(), lambda: dist.all_reduce(tensor))
    asynchronous, blocking = (timing.time_calls(library, call) for call in calls)
    tensor.fill_(1)
    calls[0]()
    _check_close(tensor, torch.full((2,), float(library.size)))
    return asynchronous / blocking


def beside_busy(library):
    """An all_reduce of 4 bytes beside a busy process for each core. Its batches are many time
    slices long, so that the slices that it loses count."""
    tensor = torch.zeros(1)
    with contextlib.ExitStack() as stack:
        for _ in range(library.rank, _core.usable_cores(), library.size):
            # It ends by itself if this rank is killed.
            busy = subprocess.Popen(["sh", "-c", "while [ -e /proc/$PPID ]; do :; done"])
            stack.callback(stack.enter_context(busy).kill)
        seconds = timing.time_calls(library, lambda: dist.all_reduce(tensor), batch_seconds=0.1)
    dist.all_reduce(tensor.fill_(1))
    _check_close(tensor, torch.tensor(float(library.size)))
    return seconds


def long_wait(library):
    """The CPU time, of all its threads, that a rank uses for each second of waiting."""
    library.barrier()
    start = time.process_time()
    if library.rank == 0:
        time.sleep(WAIT_SECONDS)
    library.barrier()
    return library.maximum(time.process_time() - start) / WAIT_SECONDS


def ddp_step(library, communicates=True):
    """Forward, backward and SGD for a perceptron of 17M parameters, with 16 samples a rank."""
    return timing.time_calls(library, _checked_ddp_step(library.rank, library.size, communicates))


@functools.cache
def _checked_ddp_step(rank, size, communicates):
    # Otherwise glibc gives back the gradients' memory in each step, and page faults drown the rest.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    torch.manual_seed(0)
    pairs = [(nn.Linear(DDP_WIDTH, DDP_WIDTH), nn.Tanh()) for _ in range(DDP_LAYERS)]
    model = nn.Sequential(*(layer for pair in pairs for layer in pair))
    batches = torch.randn(size, DDP_BATCH, DDP_WIDTH)
    right = torch.autograd.grad(model(batches).square().mean(), list(model.parameters()))
    replica = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        replica(batches[rank]).square().mean().backward()
        optimizer.step()

    if not communicates:
        replica.register_comm_hook(None, noop_hook)
        return step
    step()
    for parameter, gradient in zip(model.parameters(), right, strict=True):
        _check_close(parameter.grad, gradient)
    return step


@torch.inference_mode()
def token(library, communicates=True):
    """One token through GPT-2's twelve blocks, split between the ranks: 24 all_reduce calls."""
    shards, start, right = _token_model(library.rank, library.size)

    def forward():
        state = start
        for shard in shards:
            update = shard(state)
            if communicates:
                dist.all_reduce(update)
            state = state + update
        return state

    seconds = timing.time_calls(library, forward)
    if communicates:
        _check_close(forward(), right)
    return seconds


@functools.cache
def _token_model(rank, size):
    """This rank's shards, an input, and the output that one process computes from all shards."""
    torch.manual_seed(0)
    own = []
    start = state = torch.randn(1, TOKEN_WIDTH)
    for make_shard in (_attention_shard, _perceptron_shard) * TOKEN_BLOCKS:
        shards = [make_shard(TOKEN_WIDTH // size) for _ in range(size)]
        state = state + sum(shard(state) for shard in shards)
        own.append(shards[rank])
    return own, start, state


def _attention_shard(width):
    into, back = nn.Linear(TOKEN_WIDTH, 3 * width), nn.Linear(width, TOKEN_WIDTH)
    keys, values = torch.randn(2, TOKEN_CONTEXT, width)

    def attend(state):
        query, key, value = into(functional.layer_norm(state, [TOKEN_WIDTH])).chunk(3, dim=1)
        weights = (query @ torch.cat([keys, key]).T / width**0.5).softmax(dim=1)
        return back(weights @ torch.cat([values, value]))

    return attend


def _perceptron_shard(width):
    into, back = nn.Linear(TOKEN_WIDTH, 4 * width), nn.Linear(4 * width, TOKEN_WIDTH)
    return lambda state: back(functional.gelu(into(functional.layer_norm(state, [TOKEN_WIDTH]))))


def _check_close(found, right):
    if not (found - right).norm() <= 1e-4 * right.norm():
        raise timing.WrongAnswerError("the result differs from what one process computes")
