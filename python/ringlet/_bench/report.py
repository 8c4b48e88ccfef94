"""Measurements as people read them: a table and a plot."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence

from ringlet._bench.timing import bus_factor
from ringlet._format import format_size


@dataclasses.dataclass(frozen=True)
class Result:
    """Bandwidths are in bytes a second."""

    backend: str
    collective: str
    bytes: int
    seconds: float
    algorithm_bandwidth: float
    bus_bandwidth: float

    @classmethod
    def of(cls, backend: str, collective: str, size: int, seconds: float, ranks: int) -> "Result":
        rate = size / seconds
        return cls(backend, collective, size, seconds, rate, rate * bus_factor(collective, ranks))


def format_figure(value: float) -> str:
    """Three digits or so, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def show_progress(text: str) -> None:
    """Replace the line of progress on a terminal, and add one to a log. No text erases it."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def markdown_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first row is the heading. Columns of figures follow those of text."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * w if i < text_columns else "-" * (w - 1) + ":" for i, w in enumerate(widths)]
    sides = [str.ljust if i < text_columns else str.rjust for i in range(len(widths))]
    lines = (
        " | ".join(pad(cell, width) for pad, cell, width in zip(sides, row, widths, strict=True))
        for row in (rows[0], rule, *rows[1:])
    )
    return "\n".join(f"| {line} |" for line in lines)


def tables(results: Sequence[Result]) -> str:
    """One table a collective. Each size's results are neighbours, with ringlet's first."""
    sections = []
    for collective, group in itertools.groupby(results, lambda result: result.collective):
        sizes = [list(same) for _, same in itertools.groupby(group, lambda result: result.bytes)]
        heading = ["size", "time (us)", "algbw (GB/s)", "busbw (GB/s)"]
        for rival in sizes[0][1:]:
            heading += [f"{rival.backend} time (us)", f"{rival.backend} busbw", "speed-up"]
        rows = [heading, *(_row(*same) for same in sizes)]
        sections.append(f"{collective}\n{markdown_table(rows, text_columns=0)}")
    return "\n\n".join(sections)


def _row(ours: Result, *rivals: Result) -> list[str]:
    figures = [ours.seconds * 1e6, ours.algorithm_bandwidth / 1e9, ours.bus_bandwidth / 1e9]
    for rival in rivals:
        figures += [rival.seconds * 1e6, rival.bus_bandwidth / 1e9, rival.seconds / ours.seconds]
    return [format_size(ours.bytes), *map(format_figure, figures)]


def plot(results: Sequence[Result], caption: str, path: str) -> None:
    """Time against size, in one panel a collective. The file's suffix gives its format."""
    from matplotlib.figure import Figure

    collectives = list(dict.fromkeys(result.collective for result in results if result.bytes))
    backends = list(dict.fromkeys(result.backend for result in results))
    figure = Figure(figsize=(9, 4.2 * len(collectives)), dpi=110, layout="constrained")
    panels = figure.subplots(len(collectives), squeeze=False)[:, 0]
    for collective, axes in zip(collectives, panels, strict=True):
        for backend in backends:
            line = [r for r in results if (r.collective, r.backend) == (collective, backend)]
            sizes, times = [r.bytes for r in line], [r.seconds * 1e6 for r in line]
            width = 2.4 if backend.startswith("ringlet") else 1.2
            axes.loglog(sizes, times, "o-", label=backend, linewidth=width, markersize=3.5)
        axes.set_xscale("log", base=2)
        axes.set_xticks(sorted({r.bytes for r in results if r.collective == collective}))
        axes.xaxis.set_major_formatter(lambda size, _: format_size(size))
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.tick_params(axis="x", labelrotation=45)
        axes.set(title=f"{collective}, {caption}", ylabel="microseconds a call (lower is better)")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)
