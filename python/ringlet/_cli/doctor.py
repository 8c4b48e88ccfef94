"""`ringlet doctor`: what a bug report needs, and a self-test."""

import argparse

from ringlet._doctor.facts import Findings, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.epilog = (
        "To test a cluster, start it with `torchrun ... -m ringlet doctor`. "
        "The status is 1 if there is a problem."
    )


def run(arguments: argparse.Namespace) -> int:
    """Examine this machine, or the job that this is a rank of."""
    found = examine()
    if "torch" not in found.facts:
        return _report(found)
    from ringlet._doctor import self_test
    from ringlet._launch import is_launched

    if is_launched():
        return _examine_job(found)
    if not found.problems:
        self_test.run_here(found)
    return _report(found)


def _examine_job(own: Findings) -> int:
    from ringlet._doctor.job import Job

    with own.trying("meeting the other ranks"):
        job = Job()
        merged = job.examine(own)
        if job.rank == 0:
            _report(merged)
        job.leave()
        return 1 if merged.problems else 0
    return _report(own)


def _report(found: Findings) -> int:
    width = max(map(len, found.facts))
    lines = [f"{name:<{width}}  {text}" for name, text in found.facts.items()]
    lines += ["", *(f"warning: {text}" for text in found.warnings)]
    lines += [f"problem: {text}" for text in found.problems] or ["No problem was found."]
    print("\n".join(lines), flush=True)
    return 1 if found.problems else 0
