"""Point-to-point calls."""

import random
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, eventually
from versions import HAS_DISPATCHER

LARGE = 1_000_000
SIZES = pytest.mark.parametrize("count", [3, LARGE])


def ramp(count, start=0):
    return torch.arange(start, start + count, dtype=torch.int32)


def blank(count):
    return torch.zeros(count, dtype=torch.int32)


@SIZES
def test_a_polled_receive_completes_and_can_be_awaited_twice(world, count):
    def main(rank):
        tensor = blank(count) if rank else ramp(count)
        work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
        eventually(work.is_completed)
        assert torch.equal(tensor, ramp(count))
        assert work.wait()
        assert work.wait()

    world.run(2, main)


@SIZES
def test_a_send_whose_handle_is_dropped_is_delivered_though_the_sender_leaves(world, count):
    def main(rank):
        if rank == 0:
            dist.isend(ramp(count), 1)
        else:
            time.sleep(0.5)
            dist.recv(tensor := blank(count), 0)
            assert torch.equal(tensor, ramp(count))

    world.run(2, main)


@pytest.mark.cpu_engine("NCCL's first message waits for the peer")
def test_an_expired_wait_leaves_the_receive_posted(world):
    go = FORK.Event()

    def main(rank):
        if rank == 0:
            go.wait()
            dist.send(ramp(3), 1)
        else:
            work = dist.irecv(tensor := blank(3), 0)
            with pytest.raises(ringlet.PeerTimeoutError) as caught:
                work.wait(timedelta(milliseconds=50))
            assert caught.value.ranks == [0]
            go.set()
            work.wait()
            assert tensor.tolist() == [0, 1, 2]
        dist.barrier()

    world.run(2, main)


@pytest.mark.cpu_engine("on NCCL a message has the group's timeout")
def test_a_posted_receive_outlasts_the_group_timeout(world):
    def main(rank):
        if rank == 0:
            time.sleep(1)
            dist.send(ramp(3), 1)
        else:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            work = dist.irecv(blank(3), 0)
            eventually(work.is_completed)
            assert work.is_success()

    world.run(2, main)


@pytest.mark.parametrize("fault", [ringlet.PeerTimeoutError, ringlet.PeerLostError])
@pytest.mark.cpu_engine("NCCL has no tags")
def test_mpis_any_tag_is_only_a_tag_and_its_error_says_so(world, fault):
    failed = FORK.Event()

    def main(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1, tag=-1)
            dist.send(torch.ones(1), 1, tag=5)
            assert fault is ringlet.PeerLostError or failed.wait(60)
            return
        dist.recv(inbox := torch.zeros(1), 0, tag=-1)
        assert inbox.item() == 1
        limit = timedelta(seconds=0.2 if fault is ringlet.PeerTimeoutError else 60)
        with pytest.raises(fault, match="`tag` is -1, but there is no wildcard"):
            dist.irecv(inbox, 0, tag=-1).wait(limit)
        failed.set()

    world.run(2, main)


@pytest.mark.parametrize("kind", [np.int64, torch.tensor])
@pytest.mark.cpu_engine("NCCL has no tags")
def test_a_tag_may_be_any_kind_of_integer(world, kind):
    def main(rank):
        sends = [dist.isend(ramp(1, tag), 1 - rank, tag=kind(tag)) for tag in (3, 4)]
        dist.recv(first := blank(1), 1 - rank, tag=kind(4))
        dist.recv(second := blank(1), tag=kind(3))
        for send in sends:
            send.wait()
        assert (first.item(), second.item()) == (4, 3)

    world.run(2, main)


@pytest.mark.cpu_engine("NCCL has no tags")
def test_messages_match_by_tag_and_keep_their_order_within_one(world):
    rng = random.Random(0)
    counts = [0, 1, 100, 8000, 8193, 70_000]
    messages = [(rng.randrange(4), rng.choice(counts), start) for start in range(200)]

    def main(rank):
        # The first message is large and received last: it must not hold up the other tags.
        sends = [dist.isend(ramp(LARGE), 1 - rank, tag=99)]
        sends += [dist.isend(ramp(n, start), 1 - rank, tag=tag) for tag, n, start in messages]
        for tag, count, start in [*sorted(messages, key=lambda m: -m[0]), (99, LARGE, 0)]:
            dist.recv(
                tensor := blank(2 * count)[::2] if tag == 1 else blank(count), 1 - rank, tag=tag
            )
            assert torch.equal(tensor, ramp(count, start))
        for send in sends:
            send.wait()

    world.run(2, main)


@SIZES
@pytest.mark.cpu_engine("NCCL must be told the source")
def test_a_receive_from_any_rank_tells_its_source(world, count):
    def main(rank):
        group = dist.new_group([1, 2, 3])
        if rank > 1:
            dist.send(ramp(count, rank), 1, group)
        elif rank == 1:
            tensors = [blank(count), blank(count)]
            sources = [dist.recv(tensor, group=group) for tensor in tensors]
            assert sorted(sources) == [2, 3]
            assert [tensor[0].item() for tensor in tensors] == sources

    world.run(4, main)


@SIZES
def test_a_batch_around_a_ring_and_to_self(world, count):
    def main(rank):
        left, own = blank(count), blank(count)
        works = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, ramp(count, rank), (rank + 1) % 3),
                dist.P2POp(dist.isend, ramp(count, 9), rank),
                dist.P2POp(dist.irecv, left, (rank - 1) % 3),
                dist.P2POp(dist.irecv, own, rank),
            ]
        )
        is_coalesced = world.on_gpu and HAS_DISPATCHER
        assert [work.wait() for work in works] == [True] * (1 if is_coalesced else 4)
        assert torch.equal(left, ramp(count, (rank - 1) % 3))
        assert torch.equal(own, ramp(count, 9))

    world.run(3, main)


def test_messages_move_while_a_collective_waits(world):
    def main(rank):
        if rank == 0:
            dist.send(ramp(LARGE), 1)
            dist.barrier()
        else:
            work = dist.irecv(tensor := blank(LARGE), 0)
            dist.barrier()
            work.wait()
            assert torch.equal(tensor, ramp(LARGE))

    world.run(2, main)


@SIZES
@pytest.mark.cpu_engine("on NCCL it breaks the group")
def test_a_receive_that_does_not_fit_names_both_and_the_group_goes_on(world, count):
    def main(rank):
        for wrong, named in ((blank(count + 1), f"{count + 1} el"), (torch.ones(count), "float32")):
            work = dist.irecv(wrong, 0) if rank else dist.isend(ramp(count), 1)
            if rank == 1 or count == LARGE:
                both = f"(?s)sends {count} elements of int32.*expects.*{named}"
                with pytest.raises(ringlet.MismatchError, match=both):
                    work.wait()
        tensor = blank(3) if rank else ramp(3)
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        assert tensor.tolist() == [0, 1, 2]

    world.run(2, main)
