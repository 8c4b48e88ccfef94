"""Object collectives, which torch builds from tensors of bytes."""

import torch.distributed as dist

SIZE = 3


def thing(rank):
    """From a few bytes to more than a slot holds."""
    return [None, {"rank": rank, "text": "é" * 50}, bytes(range(256)) * 5000][rank]


EVERY = [thing(rank) for rank in range(SIZE)]


def test_object_collectives(world):
    def main(rank):
        dist.all_gather_object(gathered := [0] * SIZE, thing(rank))
        assert gathered == EVERY
        for root in range(SIZE):
            things = list(EVERY) if rank == root else [0] * SIZE
            dist.broadcast_object_list(things, root)
            assert things == EVERY
            gathered = [0] * SIZE if rank == root else None
            dist.gather_object(thing(rank), gathered, root)
            assert gathered == (EVERY if rank == root else None)
            dist.scatter_object_list(mine := [0], EVERY if rank == root else None, root)
            assert mine == [thing(rank)]

    world.run(SIZE, main)


def test_objects_from_one_rank_to_another(world):
    def main(rank):
        if rank == 2:
            dist.send_object_list(EVERY, 0)
        elif rank == 0:
            assert dist.recv_object_list(things := [0] * SIZE, 2) == 2
            assert things == EVERY

    world.run(SIZE, main)


def test_objects_in_a_subgroup(world):
    def main(rank):
        group = dist.new_group([1, 2])
        if rank != 0:
            dist.all_gather_object(gathered := [0, 0], thing(rank), group)
            assert gathered == EVERY[1:]
            dist.broadcast_object_list(things := [thing(rank)], src=2, group=group)
            assert things == [thing(2)]

    world.run(SIZE, main)
