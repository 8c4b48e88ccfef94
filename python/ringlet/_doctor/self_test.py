"""Runs every kind of collective on CPU tensors, small and large, and checks the answers."""

import logging
import os
import sys
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from ringlet._bench import timing
from ringlet._bench.torch_library import TorchLibrary
from ringlet._doctor.facts import Findings
from ringlet._launch import InitArguments, run_ranks
from ringlet._options import logger

_SIZES = (8, 4 << 20)
_TIMEOUT = timedelta(seconds=30)
_LOCAL_RANKS = 2
_TRANSPORTS = {"auto": "shared memory", "tcp": "loopback TCP"}


def run(init_arguments: InitArguments) -> None:
    """This rank's part. It raises if anything is wrong."""
    # The report has the warnings already.
    logger.setLevel(logging.ERROR)
    dist.init_process_group("ringlet", timeout=_TIMEOUT, **init_arguments)
    try:
        library = TorchLibrary()
        for collective in timing.COLLECTIVES:
            for size in _SIZES:
                timing.verify(library, collective, size)
    finally:
        dist.destroy_process_group()


def run_here(found: Findings) -> None:
    """On ranks of its own, once for each transport."""
    outcomes = []
    for transport, name in _TRANSPORTS.items():
        has_failed = run_ranks(_LOCAL_RANKS, partial(_rank_main, transport))
        outcomes.append(f"{'failed' if has_failed else 'passed'} over {name}")
        if has_failed:
            found.problems.append(f"the self-test failed over {name}")
    found.facts["self-test"] = f"{_LOCAL_RANKS} ranks {' and '.join(outcomes)}"


def _rank_main(transport: str, init_arguments: InitArguments) -> int:
    os.environ["RINGLET_TRANSPORT"] = transport
    try:
        run(init_arguments)
    except Exception as error:
        print(f"rank {init_arguments['rank']}: {error}", file=sys.stderr)
        return 1
    return 0
