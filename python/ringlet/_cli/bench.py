"""`ringlet bench`: times collectives through `torch.distributed`, and checks their answers."""

import argparse
import dataclasses
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ringlet import _core
from ringlet._bench import report, timing
from ringlet._errors import Error
from ringlet._format import format_size
from ringlet._options import Options, replaces

_DEFAULT_RANKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("-n", "--ranks", type=int, help=f"how many to start here (default: {_DEFAULT_RANKS})")
    add(
        "--collectives",
        type=_list_of(functools.partial(_core.parse_choice, "a name", names=timing.COLLECTIVES)),
        default="all_reduce",
        metavar="NAME,...",
        help=f"any of {', '.join(timing.COLLECTIVES)} (default: %(default)s)",
    )
    add(
        "--sizes",
        type=_list_of(functools.partial(_core.parse_size, "a size")),
        default="8,128,1K,8K,64K,256K,1M,4M,16M,128M",
        metavar="SIZE,...",
        help="the bytes in a call's largest buffer (default: %(default)s)",
    )
    add("--dtype", **_one_of(timing.DTYPES), default="float32", help="(default: %(default)s)")
    add("--compare", **_one_of(["gloo"]), help="time this backend too, in turns with ringlet")
    add("--json", action="store_true", help="print JSON in place of the tables")
    add("--plot", metavar="FILE", help="draw time against size in a .png, .svg or .pdf file")
    parser.epilog = "On a cluster, start it with `torchrun ... -m ringlet bench`, without -n."


def _checked(parse: Callable[[str], Any], text: str) -> Any:
    """argparse shows the message of no other exception."""
    try:
        return parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [_checked(parse, word) for word in _core.parse_list(text) or [text]]


def _one_of(names: Sequence[str]) -> dict[str, Any]:
    parse = functools.partial(_core.parse_choice, "the name", names=names)
    return {"choices": names, "type": functools.partial(_checked, parse)}


def run(arguments: argparse.Namespace) -> int:
    """Measure on every rank, and report on rank 0."""
    try:
        Options()
        _check(arguments)
    except ValueError as error:
        print(f"ringlet bench: {error}", file=sys.stderr)
        return 2
    from ringlet._launch import run_ranks

    return run_ranks(arguments.ranks or _DEFAULT_RANKS, functools.partial(_rank_main, arguments))


def _check(arguments: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after all the measuring."""
    if arguments.ranks is not None and arguments.ranks < 1:
        raise ValueError(f"-n is {arguments.ranks}, but must be 1 or more")
    if replaces("gloo") and arguments.compare:
        raise ValueError("ringlet would be compared with itself; unset RINGLET_REPLACE_GLOO")
    if arguments.plot is not None and os.environ.get("RANK", "0") == "0":
        path = Path(arguments.plot)
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--plot needs matplotlib; install it, or the extra `ringlet[plot]`")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot is {arguments.plot!r}, but must end in .png, .svg or .pdf")
        if not os.access(path.parent, os.W_OK):
            raise ValueError(f"--plot cannot write in {path.parent}; name a folder that exists")
        if set(arguments.collectives) == {"barrier"}:
            raise ValueError("--plot draws time against size, and barrier has no size")
    from ringlet._launch import is_launched

    if arguments.ranks is not None and is_launched():
        raise ValueError("the launcher has started the ranks already; leave out -n")


def _rank_main(arguments: argparse.Namespace, init_arguments: dict[str, Any]) -> int:
    import torch.distributed as dist

    from ringlet._bench.torch_library import TorchLibrary

    try:
        dist.init_process_group("ringlet", **init_arguments)
        libraries: dict[str, timing.Library] = {"ringlet": TorchLibrary()}
        if arguments.compare:
            libraries[arguments.compare] = TorchLibrary(dist.new_group(backend=arguments.compare))
        results = _measure(arguments, libraries)
    except (Error, MemoryError, timing.WrongAnswerError) as error:
        print(f"\nringlet bench: {error}", file=sys.stderr)
        return 1
    if dist.get_rank() == 0:
        _report(arguments, results, dist.get_world_size())
    dist.destroy_process_group()
    return 0


def _measure(
    arguments: argparse.Namespace, libraries: dict[str, timing.Library]
) -> list[report.Result]:
    rank, ranks, dtype = libraries["ringlet"].rank, libraries["ringlet"].size, arguments.dtype
    cases = dict.fromkeys(
        (collective, timing.exact_size(collective, size, dtype, ranks))
        for collective in arguments.collectives
        for size in sorted(arguments.sizes)
    )
    results = []
    for number, (collective, size) in enumerate(cases, 1):
        if rank == 0:
            report.show_progress(f"[{number}/{len(cases)}] {collective} {format_size(size)}")
        for name, library in libraries.items():
            seconds = timing.measure(library, collective, size, dtype)
            results.append(report.Result.of(name, collective, size, seconds, ranks))
    return results


def _report(arguments: argparse.Namespace, results: list[report.Result], ranks: int) -> None:
    import torch

    report.show_progress("")
    caption = f"{arguments.dtype}, {ranks} rank{'s' * (ranks > 1)}"
    if arguments.json:
        versions = {"ringlet": _core.__version__, "torch": torch.__version__}
        rows = [dataclasses.asdict(result) for result in results]
        facts = {"ranks": ranks, "dtype": arguments.dtype, "results": rows}
        print(json.dumps(versions | facts, indent=2))
    else:
        print(f"ringlet {_core.__version__}, torch {torch.__version__}, {caption}")
        print(f"\n{report.tables(results)}\n\nAll answers were right.")
    if arguments.plot:
        report.plot(results, caption, arguments.plot)
