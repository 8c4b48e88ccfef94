"""Any state reaches a peer whole, and a copy shares nothing with it."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

import ringlet
from harness import World
from ringlet._elastic.state import Position, State
from ringlet._member import comm_of


class Holder:
    """Keeps what it is given, as many a `load_state_dict` does."""

    def __init__(self, **fields):
        self.fields = fields

    def state_dict(self):
        return self.fields

    def load_state_dict(self, fields):
        self.fields = fields


def entries(seed, steps):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    for _ in range(steps):
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    holder = Holder(
        history=torch.randn(2 + steps, 3).t(),
        narrow=torch.randn(5).bfloat16(),
        mask=torch.rand(4) > 0.5,
        nothing=torch.empty(0),
        waves=torch.randn(2, dtype=torch.complex64).conj(),
        sparse=torch.eye(2 + seed).to_sparse(),
        array=np.arange(seed + 1.0),
    )
    bare = torch.randn(4, 2, requires_grad=True)
    return {"model": model, "optimizer": optimizer, "holder": holder, "bare": bare}


def values(state):
    return {k: v.detach() if k == "bare" else v.state_dict() for k, v in state.items()}


def assert_alike(got, expected):
    got, expected = copy.deepcopy(values(got)), copy.deepcopy(values(expected))
    assert got["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def spoil(state):
    with torch.no_grad():
        tensors = [state["bare"], state["holder"].fields["history"], *state["model"].parameters()]
        tensors += [it["exp_avg"] for it in state["optimizer"].state.values()]
        for tensor in tensors:
            tensor.fill_(torch.nan)


def test_the_newest_copy_wins_however_often_it_is_restored():
    def main(rank):
        own = entries(rank, steps=[0, 2, 1][rank])
        state, history = State(own), own["holder"].fields["history"]
        state.commit([Position(1, 9), Position(2, 5), Position(2, 4)][rank])
        before = history.clone()
        for view in (3, 4):
            state.live = None
            assert state.synchronize(comm_of(None), view) == 5
            assert_alike(own, entries(1, steps=2))
            assert all(parameter.grad is None for parameter in own["model"].parameters())
            spoil(own)
        assert torch.equal(history, before), "it may have been a view of the user's data"

    World().run(3, main)


@pytest.mark.parametrize(
    ("dtype", "make_optimizer"),
    [(torch.float32, partial(torch.optim.Adam, fused=True)), (torch.bfloat16, torch.optim.NAdam)],
    ids=["fused", "finer than its parameters"],
)
def test_an_optimizer_that_was_loaded_goes_on_as_one_that_was_not(dtype, make_optimizer):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 3).to(dtype, memory_format=torch.channels_last)
        return {"model": model, "optimizer": make_optimizer(model.parameters(), lr=0.1)}

    def train(own):
        torch.manual_seed(1)
        for _ in range(3):
            own["optimizer"].zero_grad()
            own["model"](torch.randn(2, 3, 5, 5).to(dtype)).square().sum().backward()
            own["optimizer"].step()
        return own

    def main(rank):
        state = State(own := make())
        if rank == 0:
            train(own)
            state.commit(Position(1, 3))
        state.live = None
        state.synchronize(comm_of(None), 2)
        assert_alike(train(own), train(train(make())))

    World().run(2, main)


def test_ranks_whose_states_differ_in_form_are_told():
    def main(rank):
        with pytest.raises(ringlet.MismatchError, match=r"rank 1 has \['b'\]"):
            State({"ab"[rank]: torch.ones(1)}).synchronize(comm_of(None), 1)
        state = State({"a": torch.ones(1 + rank)})
        if rank == 0:
            return state.synchronize(comm_of(None), 1)
        with pytest.raises(ValueError, match=r"of \[2\], but the job's is torch.float32 of \[1\]"):
            state.synchronize(comm_of(None), 1)

    World().run(2, main)
