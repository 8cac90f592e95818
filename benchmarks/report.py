"""Results as a Markdown table, and as the plot of step time against table size."""

import pathlib

import numpy as np

from benchmarks.cases import OTHER, PLAIN
from benchmarks.race import Result

HEADER = (
    "| Case | Contender | Step (ms) | Time over the first (quartiles) |"
    " Over plain JAX | First step (s) | Peak (MB) | Temporary (MB) |\n"
    "| --- | --- | --: | --: | --: | --: | --: | --: |"
)


def lines(title: str, results: list[Result]) -> str:
    twins = {result.name + OTHER: result for result in results}
    plain = next((result for result in results if result.name.endswith(PLAIN)), None)

    def line(result: Result) -> str:
        is_first, temporary = result is results[0], result.temporary_megabytes
        note = " of this checkout" if result.name in twins else ""
        cells = (
            title if is_first else "",
            result.name,
            _digits(np.median(result.milliseconds)),
            _ratio(result, twins.get(result.name, results[0])) + note,
            "" if plain is None or is_first else _ratio(result, plain),
            f"{result.first_step_seconds:.2f}",
            f"{result.peak_megabytes:.0f}",
            "" if temporary is None else _digits(temporary),
        )
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, results))


def _ratio(result: Result, base: Result) -> str:
    if result is base:
        return ""
    ratios = np.divide(result.milliseconds, base.milliseconds)
    low, median, high = map(_digits, np.quantile(ratios, [0.25, 0.5, 0.75]))
    return f"**{median}** ({low} to {high})"


def _digits(x: float) -> str:
    return f"{x:.{2 if x < 10 else 1 if x < 100 else 0}f}"


def plot(by_rows: dict[int, list[Result]], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, dict[int, float]] = {}
    for rows, results in by_rows.items():
        for result in results:
            median = float(np.median(result.milliseconds))
            curves.setdefault(result.name, {})[rows] = median
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.loglog(list(points), list(points.values()), "o-", label=name)
    axes.set(xlabel="rows in the table", ylabel="milliseconds per step")
    axes.set_title("8,192 Zipf ids a step, width 16")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
