"""A job that a test looks into from outside, on one host or several."""

import contextlib
import io
import json
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from harness import FORK, eventually
from ports import vacant_port
from ringlet._cli import main


class Job(contextlib.ExitStack):
    """Runs `work(rank)` on each of `hosts`, where None is this one, until the block ends."""

    def __init__(self, hosts, work, *, timeout=120, **variables):
        super().__init__()
        self.hosts, self.processes, self.results = hosts, [], []
        address = f"{hosts[0].address()}:29500" if hosts[0] else f"127.0.0.1:{vacant_port()}"
        started = FORK.Semaphore(0)

        def be(rank, results):
            if hosts[rank]:
                hosts[rank].enter()
            os.environ.update(variables)
            limit = timedelta(seconds=60)
            dist.init_process_group("ringlet", f"tcp://{address}", limit, len(hosts), rank)
            dist.all_reduce(torch.ones(1))
            dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            started.release()
            try:
                results.send(work(rank))
            except Exception as error:
                results.send(error)
            time.sleep(600)

        for rank in range(len(hosts)):
            ours, theirs = FORK.Pipe(duplex=False)
            self.processes.append(process := FORK.Process(target=be, args=(rank, theirs)))
            process.start()
            self.callback(process.join)
            self.callback(process.kill)
            self.results.append(self.enter_context(ours))
        assert all(started.acquire(timeout=60) for _ in hosts), "the job does not start"

    def pid(self, rank):
        return self.processes[rank].pid

    def result(self, rank):
        assert self.results[rank].poll(60), f"rank {rank} hangs"
        return self.results[rank].recv()

    def command(self, *words, on=0, prepare=lambda: None):
        """The status, the output and the errors of `ringlet status`, on the host of rank `on`."""

        def ask(results):
            if self.hosts[on]:
                self.hosts[on].enter()
            prepare()
            with (
                contextlib.redirect_stdout(io.StringIO()) as output,
                contextlib.redirect_stderr(io.StringIO()) as errors,
            ):
                status = main(["status", "--pid", str(self.pid(on)), *map(str, words)])
            results.send((status, output.getvalue(), errors.getvalue()))

        ours, theirs = FORK.Pipe(duplex=False)
        (process := FORK.Process(target=ask, args=(theirs,))).start()
        with ours, theirs:
            theirs.close()
            assert ours.poll(60)
            result = ours.recv()
        process.join()
        return result

    def text(self, *words, on=0):
        status, output, errors = self.command(*words, on=on)
        assert (status, errors) == (0, "")
        return output

    def answer(self, until=lambda answer: True, on=0):
        """The first answer of which `until` holds."""
        answers = []

        def holds():
            answers.append(json.loads(self.text("--json", on=on)))
            return until(answers[-1]) or time.sleep(0.1)

        try:
            eventually(holds, 30)
        except AssertionError as error:
            error.add_note(str(answers[-1:]))
            raise
        return answers[-1]

    def verdict(self, culprits, held_up, on=0):
        """Once that many ranks have waited for long enough to count."""

        def is_settled(answer):
            calls = [rank["call"] for rank in answer["ranks"] if rank["state"] == "waiting"]
            return (
                answer["culprits"] == culprits
                and sum(it["seconds"] > 0.6 for it in calls) == held_up
            )

        return self.answer(is_settled, on)
