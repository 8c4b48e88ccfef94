"""The stand-in enforces the rules that the engine keeps, so that no other test comes upon them."""

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pytest
import torch

from harness import eventually

INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS, UNSET = 4, 5, 7, -(2**31)


class Id(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 128)]


class Config(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("magic", c_uint), ("rest", c_int * 15)]


def init(rig, blocking):
    config = Config(ctypes.sizeof(Config), 0xCAFEBEEF, (0, blocking, *[UNSET] * 3, *[0] * 9, UNSET))
    rig.store.compare_set("name", "", f"ringlet-test-{threading.get_native_id()}")
    comm, arguments = c_void_p(), (rig.size, Id(rig.store.get("name")), rig.rank, byref(config))
    with rig.fake.on_device(0):
        return comm, rig.fake.library.ncclCommInitRankConfig(byref(comm), *arguments)


def all_reduce(rig, comm, tensor):
    at, float32, add = c_uint64(tensor.data_ptr()), 7, 0
    with rig.fake.on_device(0):
        return rig.fake.library.ncclAllReduce(at, at, c_size_t(1), float32, add, comm, None)


def test_two_ranks_on_one_gpu_are_refused(on_stand_in):
    @on_stand_in(2, shared=True)
    def _(rig):
        assert init(rig, blocking=True)[1] == INVALID_USAGE
        assert rig.fake.take_violations() == ["two ranks of a communicator have one GPU"]


def test_no_call_may_come_while_one_is_in_progress(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        rig.fake.inject("init_stalls", 1)
        comm, status = init(rig, blocking=False)
        assert (status, all_reduce(rig, comm, rig.put(torch.ones(1)))) == (
            IN_PROGRESS,
            INVALID_ARGUMENT,
        )
        assert rig.fake.take_violations() == ["a call came before the last had ended"]
        rig.fake.ncclCommAbort(comm)


@pytest.mark.parametrize("is_revoked", [False, True])
def test_an_abort_after_a_revoke_waits_for_no_kernel(on_stand_in, is_revoked):
    @on_stand_in(1)
    def _(rig):
        (comm, _), tensor = init(rig, blocking=True), rig.put(torch.ones(1))
        rig.fake.inject("launch_stalls", 1)
        aborter = threading.Thread(target=rig.fake.ncclCommAbort, args=[comm])
        with rig.held():
            launcher = threading.Thread(target=all_reduce, args=[rig, comm, tensor])
            launcher.start()
            eventually(lambda: rig.fake.count("launches"))
            if is_revoked:
                rig.fake.ncclCommRevoke(comm, 0)
            rig.fake.inject("launch_stalls", 0)
            launcher.join()
            aborter.start()
            aborter.join(20 if is_revoked else 0.1)
            assert aborter.is_alive() != is_revoked
        aborter.join()
        rig.synchronize()
