"""Phrases that messages share."""

import itertools
from collections.abc import Iterable


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3` or `ranks 0-7, 9, 10`, as in the engine's errors."""
    ordered = sorted(ranks)
    words = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(words)}" if ordered else "no rank"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
