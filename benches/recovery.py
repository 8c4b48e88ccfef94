"""How much of a job's time goes into steps that are kept, while a rank is killed again and again.

Three ways to survive run the same training: `run_elastic`, torchrun's restart from a checkpoint
over Gloo, and torchft over Gloo. Each killed rank is started again as a new Python process.

A step counts if it is in the final weights. Its time runs from when the first rank began it to
when the last ended it, less the most CPU time that any rank spent between the step before and this
one: the whole job is charged for a copy or a checkpoint. At most twice the median counts, so a long
wait inside a step is no work. torchft's agreement on each step counts as part of the step. A pause
lasts from a kill to the start of a kept step.
"""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

WAYS = ["run_elastic", "torchrun", "torchft"]
WIDTHS = {"17M": 2048, "small": 64}
OPTIMIZERS = {"sgd": ("SGD", {}), "momentum": ("SGD", {"momentum": 0.9}), "adamw": ("AdamW", {})}
TIMEOUT = timedelta(seconds=60)


class Rank:
    """Four square layers. The ranks share each step's batch."""

    def __init__(self, arguments):
        import torch

        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.arguments, self.folder = arguments, Path(arguments.folder)
        self.seat, self.width = int(os.environ["RANK"]), WIDTHS[arguments.model]
        layers = [(torch.nn.Linear(self.width, self.width), torch.nn.Tanh()) for _ in range(4)]
        self.model = torch.nn.Sequential(*itertools.chain(*layers))
        kind, settings = OPTIMIZERS[arguments.optimizer]
        self.optimizer = getattr(torch.optim, kind)(self.model.parameters(), lr=1e-4, **settings)
        self.last_ended = None
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def save(self):
        return {name: entry.state_dict() for name, entry in self.state.items()}

    def load(self, saved):
        for name, entry in self.state.items():
            entry.load_state_dict(saved[name])

    def take(self, step, replica, optimizer, rank, size, is_kept=lambda: True):
        import torch

        began, generator = time.monotonic(), torch.Generator().manual_seed(step)
        between = time.thread_time() - (self.last_ended or time.thread_time())
        self.last_ended = None
        batch = torch.randn(self.arguments.batch, self.width, generator=generator)[rank::size]
        optimizer.zero_grad()
        (replica(batch) - batch.tanh()).square().mean().backward()
        optimizer.step()
        check = self.model[-2].bias.sum().item()
        line = {
            "step": step,
            "seat": self.seat,
            "pid": os.getpid(),
            "check": check,
            "between": between,
        }
        if is_kept():
            with open(self.folder / "steps", "a") as steps:
                steps.write(json.dumps(line | {"began": began, "ended": time.monotonic()}) + "\n")
        self.last_ended = time.thread_time()

    def run_elastic(self):
        import torch
        import torch.distributed as dist

        import ringlet

        def train(run):
            self.last_ended = None
            replica = torch.nn.parallel.DistributedDataParallel(self.model)
            for step in run.steps(10**9):
                self.take(step, replica, self.optimizer, dist.get_rank(), dist.get_world_size())

        ringlet.run_elastic(train, self.state)

    def torchrun(self):
        import torch
        import torch.distributed as dist

        # The agent's store outlives a restart, and would give Gloo the addresses of the dead.
        store, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        checkpoint, first = self.folder / "checkpoint", 0
        if checkpoint.exists():
            first, saved = torch.load(checkpoint)
            self.load(saved)
        replica, due = torch.nn.parallel.DistributedDataParallel(self.model), 0
        for step in itertools.count(first):
            self.take(step, replica, self.optimizer, rank, size)
            if rank == 0 and time.monotonic() > due:
                torch.save((step + 1, self.save()), draft := self.folder / "draft")
                draft.replace(checkpoint)
                due = time.monotonic() + self.arguments.checkpoint_every

    def torchft(self):
        import torch
        import torchft
        from torchft.checkpointing.pg_transport import PGTransport

        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        group = torchft.ProcessGroupGloo(TIMEOUT)
        manager = torchft.Manager(
            group,
            self.load,
            self.save,
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            replica_id=str(self.seat),
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
        )

        class Replica(torchft.DistributedDataParallel):
            @staticmethod
            def _comm_hook(state, bucket):
                # torchft 0.2.0's own fails an assertion when an all_reduce has failed.
                state.allreduce(bucket.buffer()).wait()
                (future := torch.futures.Future()).set_result(bucket.buffer())
                return future

        replica = Replica(manager, self.model)
        optimizer = torchft.Optimizer(manager, self.optimizer)
        while True:
            # A replica that heals jumps ahead, and has had no part in that step.
            step, size = manager.current_step(), manager.num_participants() or self.arguments.ranks
            is_kept = lambda step=step: manager.current_step() == step + 1  # noqa: E731
            self.take(step, replica, optimizer, self.seat % size, size, is_kept)


def launch(way, arguments, folder, stack):
    """Starts the job, whose launchers start killed ranks again."""
    script = [__file__, "--rank-of", way, "--folder", folder, *sys.argv[1:]]
    supervisor = [sys.executable, "-m", "ringlet", "run", "--max-restarts", "1000"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*supervisor, "-n", str(arguments.ranks), *script]
    if way == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--max-restarts", "1000"]
        command += ["--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(arguments.ranks), *script]
    log = stack.enter_context(open(f"{folder}/log", "w"))  # noqa: SIM115
    if way == "torchft":
        # It takes a replica for dead after 1 s here, and after 5 s by default.
        serve = "import signal, torchft.coordination as c; "
        serve += "s = c.LighthouseServer('127.0.0.1:0', 2, 1000, 10, 1000); "
        serve += "print(s.address(), flush=True); signal.pause()"
        how = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        lighthouse = stack.enter_context(subprocess.Popen([sys.executable, "-c", serve], **how))
        stack.callback(lighthouse.kill)
        port = lighthouse.stdout.readline().strip().rpartition(":")[2]
        environment["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{port}"
    job = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    stack.callback(job.terminate)
    return job


def read_steps(folder):
    return [json.loads(line) for line in Path(folder, "steps").read_text().split("\n")[:-1]]


def measure(way, arguments):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "steps").touch()
        job, deadline = launch(way, arguments, folder, stack), time.monotonic() + 300
        while len({it["seat"] for it in read_steps(folder) if it["step"] > 3}) < arguments.ranks:
            assert job.poll() is None, Path(folder, "log").read_text()
            assert time.monotonic() < deadline, "the job does not start"
            time.sleep(0.5)
        # The first interval is not measured, so that each of the others begins with a kill.
        kills = [time.monotonic() + arguments.interval * n for n in range(1, arguments.kills + 2)]
        for number, moment in enumerate(kills):
            time.sleep(max(0, moment - time.monotonic()))
            pids = {it["seat"]: it["pid"] for it in read_steps(folder)}
            if number < arguments.kills:
                kills[number] = time.monotonic()
                kill_rank(pids[number % arguments.ranks], job)
        assert job.poll() is None, Path(folder, "log").read_text()
        return summarize(read_steps(folder), kills)


def kill_rank(pid, job):
    with suppress(OSError):
        if int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) == job.pid:
            return os.kill(pid, signal.SIGKILL)
    raise AssertionError("the last kill's replacement has not made a step; raise --interval")


def summarize(lines, kills):
    # A rank that takes a step again, or an earlier one, undoes what was there from that step on.
    attempts = {}
    for line in sorted(lines, key=lambda line: line["began"]):
        earlier = attempts.get(line["step"], [])
        if earlier and line["began"] > min(it["ended"] for it in earlier):
            attempts = {step: it for step, it in attempts.items() if step < line["step"]}
        attempts.setdefault(line["step"], []).append(line)
    assert sorted(attempts) == list(range(min(attempts), max(attempts) + 1)), "a step is missing"
    assert all(len({it["check"] for it in ranks}) == 1 for ranks in attempts.values()), (
        "ranks differ"
    )
    spans, ended = [], 0
    for _, ranks in sorted(attempts.items()):
        began = max(ended, min(it["began"] for it in ranks)) + max(it["between"] for it in ranks)
        ended = max(it["ended"] for it in ranks)
        spans.append((min(began, ended), ended))
    median = statistics.median(ended - began for began, ended in spans)
    start, stop = kills[0], kills[-1]
    spans = [(max(began, ended - 2 * median), ended) for began, ended in spans]
    kept = sum(max(0, min(ended, stop) - max(began, start)) for began, ended in spans)
    # From the kill until the ranks have begun a step that is kept. One may have been about to end.
    pauses = [
        min((began for began, _ in spans if began > kill), default=stop) - kill
        for kill in kills[:-1]
    ]
    count = sum(start < ended <= stop for _, ended in spans)
    return kept / (stop - start), statistics.median(pauses), max(pauses), median, count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--model", choices=WIDTHS, default="17M")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--batch", type=int, default=96, help="of all ranks together")
    parser.add_argument("--kills", type=int, default=6)
    parser.add_argument("--interval", type=float, default=30, help="seconds between kills")
    parser.add_argument("--checkpoint-every", type=float, default=5, help="seconds, for torchrun")
    parser.add_argument("--rank-of", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        return getattr(Rank(arguments), arguments.rank_of)()
    print("| | Time in kept steps | Pause, median | longest | A step | Kept steps |")
    print("|---|--:|--:|--:|--:|--:|")
    for way in arguments.ways:
        share, pause, longest, step, count = measure(way, arguments)
        cells = f"{share:.1%} | {pause:.2f} s | {longest:.2f} s | {1000 * step:.0f} ms | {count}"
        print(f"| {way} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
