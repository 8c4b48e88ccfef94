"""An elastic job of forked processes, with the test as its launcher, and checks of what it did."""

import functools
import itertools
import json
import logging
import os
import pickle
import signal
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet
import ringlet._elastic.run  # once, and not in each rank
from harness import FORK, eventually, run_processes
from ports import vacant_port
from ringlet import _core

BATCH = 60
"""Any number of ranks up to 6 divides it."""
WAIT_LIMIT = 60


class Ledger:
    """The steps in a state, in the order in which they were applied."""

    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, saved):
        self.steps = saved["steps"]


class Trainer:
    """Its weights depend on the steps alone, however many ranks share each batch."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        self.model = torch.nn.Sequential(*layers).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.samples, self.ledger = torch.tensor(0), Ledger()
        self.state = dict(vars(self))

    def take(self, step, replica, rank=0, size=1, at=lambda place: None):
        generator = torch.Generator().manual_seed(step)
        batch = torch.randn(BATCH, 4, generator=generator, dtype=torch.float64)[rank::size]
        self.ledger.steps.append(step)
        at("before backward")
        (replica(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        self.optimizer.step()
        # Last, so that a gradient which outlived a fault would count twice.
        self.optimizer.zero_grad()
        self.schedule.step()
        at("after the update")
        count = torch.tensor(len(batch))
        if dist.is_initialized():
            dist.all_reduce(count)
        self.samples += count
        at("at the end")

    def summary(self):
        weights = torch.nn.utils.parameters_to_vector(self.model.parameters()).tolist()
        return {"weights": weights, "steps": self.ledger.steps, "samples": int(self.samples)}


def check_against_an_undisturbed_run(summaries, steps=None):
    assert all(summary == summaries[0] for summary in summaries)
    steps = len(summaries[0]["steps"]) if steps is None else steps
    assert summaries[0]["steps"] == list(range(steps))
    assert summaries[0]["samples"] == steps * BATCH
    alone = Trainer()
    for step in range(steps):
        alone.take(step, alone.model)
    torch.testing.assert_close(
        summaries[0]["weights"], alone.summary()["weights"], atol=1e-9, rtol=0
    )


class Job(ExitStack):
    """Trains for `steps`, or else until `finish`. `hook(job, seat, step, place)` runs in each step.

    `hosts` has each seat's, and the store is on the first's: in a process of its own, or in rank 0.
    """

    def __init__(self, size, *, steps=None, hook=None, hosts=None, store="own", env=None, **how):
        super().__init__()
        self.size, self.steps, self.hook, self.how = (
            size,
            steps,
            hook or (lambda *_: None),
            {"timeout": 30} | how,
        )
        self.hosts, self.store, self.env = hosts or [None] * size, store, env or {}
        self.address = hosts[0].address() if hosts else "127.0.0.1"
        self.port, self.processes, self.step_time = vacant_port(), {}, 0.005

    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "events").touch()
        if self.store == "own":
            self.start_store()
        for seat in range(self.size):
            self.start(seat)
        return self

    def _fork(self, name, host, function):
        def main():
            if host:
                host.enter()
            torch.set_num_threads(1)
            function()

        self.processes[name] = process = FORK.Process(target=main)
        process.start()
        self.callback(process.join)
        self.callback(process.kill)

    def start_store(self):
        def serve():
            with ExitStack() as stack:
                stack.callback(_core.StoreServer(self.address, self.port).close)
                signal.pause()

        self._fork("store", self.hosts[0], serve)

    def start(self, seat):
        self._fork(seat, self.hosts[seat], lambda: self._be(seat))

    def _be(self, seat):
        os.environ.update(RANK=str(seat), WORLD_SIZE=str(self.size), **self.env)
        os.environ.update(MASTER_ADDR=self.address, MASTER_PORT=str(self.port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(self.store == "own")
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self._note(seat=seat, warning=record.getMessage())
        logging.getLogger("ringlet").addHandler(handler)
        self.trainer = trainer = Trainer(seed=seat)
        try:
            ringlet.run_elastic(
                lambda run: self._train(run, trainer, seat), trainer.state, **self.how
            )
            outcome = trainer.summary()
        except BaseException as error:
            outcome = {"error": type(error).__name__, "text": traceback.format_exc()}
        (self.folder / str(os.getpid())).write_bytes(pickle.dumps(outcome))

    def _train(self, run, trainer, seat):
        rank, size, view = dist.get_rank(), dist.get_world_size(), run._membership.view
        replica = DistributedDataParallel(trainer.model)
        # As a user's program might: the old one's hooks must not fire in the next view.
        vars(self).setdefault("replicas", []).append(replica)
        for step in run.steps(self.steps or 10**9):
            began = time.monotonic()
            time.sleep(self.step_time)
            trainer.take(step, replica, rank, size, functools.partial(self.hook, self, seat, step))
            dist.all_reduce(is_over := torch.tensor((self.folder / "finish").exists()))
            times = {"began": began, "ended": time.monotonic()}
            self._note(seat=seat, step=step, size=size, view=[view.number, view.id], **times)
            if is_over:
                break

    def _note(self, **event):
        with open(self.folder / "events", "a") as events:
            events.write(json.dumps(event) + "\n")

    def once(self, name):
        """True for the first process that asks."""
        try:
            (self.folder / f"once {name}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def events(self, key="step"):
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if key in event]

    def warnings(self):
        return "\n".join(f"{it['seat']}: {it['warning']}" for it in self.events("warning"))

    def await_size(self, size, limit=WAIT_LIMIT):
        """Until a step that begins after this call has been taken by that many ranks."""
        now = time.monotonic()

        def has_stepped():
            time.sleep(0.05)
            return any(it["size"] == size and it["began"] > now for it in self.events()[-50:])

        try:
            eventually(has_stepped, limit)
        except AssertionError:
            ended = {
                seat: self.outcome(seat) for seat, it in self.processes.items() if it.exitcode == 0
            }
            raise AssertionError(f"no step of {size} ranks\n{self.warnings()}\n{ended}") from None

    def signal(self, name, number):
        os.kill(self.processes[name].pid, number)

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
        for name in names:
            self.processes[name].join()

    def finish(self):
        (self.folder / "finish").touch()

    def outcome(self, seat):
        process = self.processes[seat]
        process.join(WAIT_LIMIT)
        assert process.exitcode == 0, f"rank {seat}: {process.exitcode}\n{self.warnings()}"
        return pickle.loads((self.folder / str(process.pid)).read_bytes())

    def check(self, seats=None):
        """These ranks end with every step applied once, and there were never two jobs."""
        if self.steps is None:
            self.finish()
        outcomes = [self.outcome(seat) for seat in seats or range(self.size)]
        assert not [it["text"] for it in outcomes if "error" in it], self.warnings()
        check_against_an_undisturbed_run(outcomes, self.steps)
        views = {}
        for event in self.events():
            views.setdefault(tuple(event["view"]), []).append(event)
        for older, newer in itertools.combinations(sorted(views), 2):
            assert older[0] < newer[0], "two views have one number"
            # A rank that wakes may end one step with what the others had sent before they left.
            since = min(event["ended"] for event in views[newer])
            late = {event["step"] for event in views[older] if event["began"] > since}
            assert len(late) <= 1, f"view {older} went on beside {newer}"

    def longest_pause(self):
        ends = sorted(event["ended"] for event in self.events())
        return max(later - earlier for earlier, later in itertools.pairwise(ends))


def launched(size, function, only=None, **how):
    """Calls `function(rank)` in processes that have a launcher's variables."""
    port = vacant_port()

    def main(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        return function(rank)

    return run_processes(only or size, main, **how)
