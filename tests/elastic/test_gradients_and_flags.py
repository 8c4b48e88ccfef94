"""What no `state_dict` holds is neither lost in a fault nor left as the fault found it."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from elastic.job import launched
from harness import die, logged_warnings


def test_gradients_that_accumulate_over_steps_are_not_lost():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 2)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}

    def train(run):
        for step in run.steps(16):
            scaler.scale(model(-torch.ones(1))).backward()
            if step % 4 == 3:
                scaler.step(optimizer)
                if (dist.get_rank(), step) == (1, 11):
                    die()
                dist.barrier()
                scaler.update()
                optimizer.zero_grad()

    def main(rank):
        ringlet.run_elastic(train, state, commit_every=3)
        return model.weight.item()

    assert launched(2, main, may_die=[1])[0] == 16


def test_one_optimizers_update_does_not_hide_that_another_accumulates():
    weights = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    often, seldom = (torch.optim.SGD([weight], 1) for weight in weights)

    def train(run):
        for step in run.steps(12):
            (-sum(weights)).backward()
            for optimizer in [often, seldom] if step % 4 == 3 else [often]:
                optimizer.step()
                optimizer.zero_grad()
            if (dist.get_rank(), step) == (1, 6):
                die()
            dist.barrier()

    def main(rank):
        state = {"first": weights[0], "second": weights[1], "often": often, "seldom": seldom}
        ringlet.run_elastic(train, state, commit_every=1)
        return [weight.item() for weight in weights]

    assert launched(2, main, may_die=[1])[0] == [12, 12]


def test_gradients_that_are_never_used_are_warned_of():
    weight = torch.zeros(1, requires_grad=True)

    def main(rank):
        with logged_warnings() as warnings:
            train = lambda run: [weight.backward() for _ in run.steps(1100)]  # noqa: E731
            ringlet.run_elastic(train, {"idle": torch.optim.SGD([weight])})
        return warnings

    [[warning]] = launched(1, main)
    assert "`state['idle']` has gradients" in warning


def test_a_fault_leaves_no_module_frozen_or_in_evaluation():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout().eval())
    model[0].bias.requires_grad_(False)

    def train(run):
        for step in run.steps(8):
            model(torch.rand(2, 1))
            model[0].eval().weight.requires_grad_(False)
            if (dist.get_rank(), step) == (1, 6):
                die()
            dist.barrier()
            model[0].train().weight.requires_grad_(True)

    def main(rank):
        ringlet.run_elastic(train, {"model": model}, commit_every=4)
        return model[0].num_batches_tracked.item(), model[1].training, model[0].bias.requires_grad

    assert launched(2, main, may_die=[1])[0] == (8, False, False)


class Wrapper:
    def __init__(self, **entries):
        self.entries = entries

    def state_dict(self):
        return {name: entry.state_dict() for name, entry in self.entries.items()}

    def load_state_dict(self, saved):
        for name, entry in self.entries.items():
            entry.load_state_dict(saved[name])


class Plain:
    """All ranks take the same batch, so their number changes nothing."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def backward(self, replica, step):
        replica(torch.full((1, 2), step / 8, dtype=self.model[0].bias.dtype)).sum().backward()
        if (dist.get_rank(), step) == (1, 6):
            die()
        dist.barrier()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def replicate(self):
        return self.model

    def take(self, replica, step):
        self.backward(replica, step)
        self.update()

    def train(self, run):
        replica = self.replicate()
        for step in run.steps(12):
            self.take(replica, step)


class Wrapped(Plain):
    def __init__(self):
        super().__init__()
        self.state = {"all": Wrapper(**self.state)}


class WrappedAndAccumulating(Wrapped):
    def take(self, replica, step):
        self.backward(replica, step)
        if step % 4 == 3:
            self.update()


class WithMasterWeights(WrappedAndAccumulating):
    def __init__(self):
        super().__init__()
        self.masters = torch.nn.ParameterList(
            it.detach().double() for it in self.model.parameters()
        )
        self.optimizer = torch.optim.SGD(self.masters, lr=0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer, "masters": self.masters}

    def update(self):
        pairs = list(zip(self.masters, self.model.parameters(), strict=True))
        for master, parameter in pairs:
            master.grad, parameter.grad = parameter.grad.double(), None
        super().update()
        for master, parameter in pairs:
            parameter.data.copy_(master.data)


class UpdatingFirst(Plain):
    def take(self, replica, step):
        self.update()
        self.backward(replica, step)


class Recast(Plain):
    def take(self, replica, step):
        if step == 6:
            self.model.bfloat16()
        super().take(replica, step)


class FrozenAtFirst(Plain):
    def replicate(self):
        assert all(parameter.requires_grad for parameter in self.model.parameters())
        return DDP(self.model, find_unused_parameters=True)

    def take(self, replica, step):
        if step in (0, 8):
            self.model[0].requires_grad_(step == 8)
        super().take(replica, step)


class FrozenBeforeTheLoop(Plain):
    def replicate(self):
        self.model[0].requires_grad_(False)
        return DDP(self.model)


@pytest.mark.parametrize(
    "program",
    [
        Wrapped,
        WrappedAndAccumulating,
        WithMasterWeights,
        UpdatingFirst,
        Recast,
        FrozenAtFirst,
        FrozenBeforeTheLoop,
    ],
)
def test_a_fault_changes_no_weight(program):
    class Undisturbed:
        steps = range

    def main(rank):
        ringlet.run_elastic((elastic := program()).train, elastic.state, commit_every=1)
        (plain := program()).train(Undisturbed)
        torch.testing.assert_close(
            elastic.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0
        )

    launched(2, main, may_die=[1])


@pytest.mark.parametrize("reset", [lambda it: None, lambda it: it.zero_(), torch.zeros_like])
def test_gradients_that_are_spent_hold_up_no_copy(reset):
    weight, steps = torch.zeros(1, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 1)

    def train(run):
        for step in run.steps(8):
            steps.append(step)
            weight.backward()
            optimizer.step()
            weight.grad = reset(weight.grad)
            if (dist.get_rank(), step) == (1, 6):
                die()
            dist.barrier()

    def main(rank):
        ringlet.run_elastic(train, {"weight": weight, "optimizer": optimizer}, commit_every=1)
        return weight.item(), len(steps)

    value, taken = launched(2, main, may_die=[1])[0]
    assert (value, taken < 12) == (-8, True)


def test_a_parameter_that_is_updated_must_be_in_the_state():
    def main(rank):
        del (program := WithMasterWeights()).state["masters"]
        with pytest.raises(ValueError, match=r"`state\['optimizer'\]` updates a parameter"):
            ringlet.run_elastic(program.train, program.state)

    launched(1, main)
