"""Runs programs that were written for Gloo twice: as they are, and with RINGLET_REPLACE_GLOO=1.

    nox -s frameworks [-- CASE ...]

Under the variable ringlet must have carried the calls, no rank may have a thread of Gloo's, and
every rank's results must be Gloo's and one process's. Ends with a table of times.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ringlet._bench.report import format_figure, markdown_table
from ringlet._format import format_size

LIMIT = 900
NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "RINGLET_SOCKET_IFNAME": "lo",
    # Without it vLLM finds its own address by connecting a socket to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
}
ON_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1)),
    # Or vLLM wants a NUMA node for each worker.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# Against Gloo only the order of a sum may differ; one process also multiplies other shapes.
TOLERANCES = {"weights": 1e-6, "losses": 1e-3, "tokens": 0, "log_probabilities": 2e-2}


@dataclass(frozen=True)
class Case:
    program: str
    package: str
    least: dict
    """The fewest calls of each kind that ringlet must have carried for a rank."""
    ranks: tuple = (2,)
    """How many torchrun starts, in each run. None where the program starts its own."""
    arguments: list = field(default_factory=list)


CASES = {
    "trainer": Case("with_trainer", "transformers", {"all_reduce": 8}),
    "tp_plan": Case("with_tp_plan", "transformers", {"all_reduce": 12 * 64}),
    "lightning": Case("with_lightning", "lightning", {"all_reduce": 16}, (None,)),
    "fsdp": Case("with_fsdp", "torch", {"all_gather": 14, "reduce_scatter": 14}, (2, 3)),
    "zero1": Case("with_deepspeed", "deepspeed", {"all_gather": 8}, arguments=["1"]),
    "zero2": Case("with_deepspeed", "deepspeed", {"all_gather": 8}, arguments=["2"]),
    "zero3": Case("with_deepspeed", "deepspeed", {"reduce_scatter": 8}, arguments=["3"]),
    "vllm": Case("with_vllm", "vllm-cpu", {"all_reduce": 12 * 64}, (None,)),
}
SET_UP = {"barrier": 1}
"""All that is left to torch.distributed where vLLM uses its own kernel."""


def download_models():
    from huggingface_hub import snapshot_download

    from frameworks import workload

    for model in (workload.TRAINED, workload.GENERATING):
        snapshot_download(model, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


def launch(python, ranks, program, folder, arguments=(), **variables):
    """Run a program to its end. Its output is shown only if it fails."""
    command = [python]
    if ranks is not None:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={ranks}"]
    command += ["-m", f"frameworks.{program}", str(folder), *arguments]
    env = os.environ | LOOPBACK | ON_THE_CPU | variables
    # DeepSpeed builds its kernel with the environment's ninja.
    env["PATH"] = f"{Path(python).parent}{os.pathsep}{env['PATH']}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, process_group=0)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(LIMIT)
            status = process.returncode
        finally:
            stop(process)
        log.seek(0)
        ending = f"ran for over {LIMIT} s" if status is None else f"ended with {status}"
        assert status == 0, f"{log.read()}\n{' '.join(command)} {ending}"


def stop(process):
    """SIGTERM first, since torchrun's ranks are in process groups of their own."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(40)


def reports_of(case, python, replace):
    with tempfile.TemporaryDirectory() as folder:
        for ranks in case.ranks:
            launch(
                python, ranks, case.program, folder, case.arguments, RINGLET_REPLACE_GLOO=replace
            )
        return [torch.load(f"{folder}/rank-{rank}.pt") for rank in range(case.ranks[-1] or 2)]


def check(case, ours, gloos, alone):
    assert gloos["has_gloo"], "Gloo's threads have other names now, so their absence proves nothing"
    assert not gloos["calls"]
    assert not ours["has_gloo"], "a group stayed Gloo's"
    for name, least in (SET_UP if ours.get("has_own_kernel") else case.least).items():
        assert ours["calls"].get(name, 0) >= least, f"ringlet carried only {ours['calls']}"
    for name, result in ours["results"].items():
        for expected in (gloos["results"][name], alone[name]):
            torch.testing.assert_close(result, expected, rtol=0, atol=TOLERANCES[name])


def run_case(name, python, alone):
    """Check a case, and return its row of the table."""
    case = CASES[name]
    gloos, ours = (reports_of(case, python, replace) for replace in "01")
    pairs = list(zip(ours, gloos, strict=True))
    for pair in pairs:
        check(case, *pair, alone)
    is_same = all(v.equal(b["results"][k]) for a, b in pairs for k, v in a["results"].items())
    ask = f"import importlib.metadata as m; print(m.version({case.package!r}))"
    version = subprocess.check_output([python, "-c", ask], text=True, timeout=LIMIT).strip()
    times = [format_figure(reports[0]["seconds"] * 1000) for reports in (gloos, ours)]
    carried = f"{sum(ours[0]['calls'].values())} calls, {format_size(ours[0]['bytes'])}"
    carried += ": set-up only" if ours[0].get("has_own_kernel") else ""
    return [name, f"{case.package} {version}", *times, carried, "same bits" if is_same else "close"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--vllm-python", default=sys.executable, help="of vLLM's environment")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"{', '.join(unknown)} is none of the cases: {', '.join(CASES)}")
    os.environ.update(NO_REPORTING)
    download_models()
    with tempfile.TemporaryDirectory() as folder:
        launch(sys.executable, None, "alone", folder)
        alone = torch.load(f"{folder}/alone.pt")
    rows = [["case", "version", "Gloo, ms", "ringlet, ms", "ringlet carried", "beside Gloo's"]]
    for name in arguments.cases or CASES:
        python = arguments.vllm_python if CASES[name].package == "vllm-cpu" else sys.executable
        rows.append(run_case(name, python, alone))
        print(f"{name} passed", flush=True)
    print(f"\nA step or a token, on 2 ranks\n\n{markdown_table(rows)}")


if __name__ == "__main__":
    main()
