"""Turn saved results into the tables and the chart of `docs/performance.md`."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import typer

from benchmarks.assets import CACHE, ROOT
from benchmarks.cases import NAMES
from benchmarks.results import LOWER_IS_BETTER, THROUGHPUT, Outcome, Results, Series, Target

FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)
LABELS = {
    THROUGHPUT: "tokens/s",
    "ready_seconds": "seconds to ready",
    "resident_gb": "GB resident",
    "pause_share": "longest pause / time to read the prompt",
    "adapter_cache_share": "adapter memory / its budget",
    "second_turn_share": "second turn's time to first token / the first's",
    "load_seconds": "seconds to load",
    "peak_added_mb": "MB added at the peak",
    "left_mb": "MB left after deleting",
    "peak_extra_gb": "GB at the peak, beyond the file and KV",
    "flood_slowdown": "time to first token beside a flood / beside a batch",
    "push_seconds": "seconds from push to answer",
    "kl": "KL from float32",
}


def markdown(results: Results) -> str:
    targets = [
        _target_row(name, outcome, target)
        for name, outcome in results.cases.items()
        for target in outcome.targets
    ]
    measurements = [
        _series_row(name, outcome, series)
        for name, outcome in results.cases.items()
        for series in outcome.series
    ]
    return "\n".join(
        [
            f"Measured on: {results.machine}.\n",
            _table(["case", "figure", "measured", "target", "met"], targets),
            _table(
                ["case", "server", "workload", "median (range)", "rounds", "flags"],
                measurements,
            ),
        ]
    )


def chart(results: Results) -> str:
    """A bar for each server's median and a line for its range. Each case has its own scale."""
    shapes, y = [], 34
    for name, outcome in results.cases.items():
        names = dict.fromkeys(series.name for series in outcome.series)
        bars = [best for each in names if (best := outcome.best((each,), THROUGHPUT))]
        if len(bars) < 2:
            continue
        scale = 380 / max(value for series in bars for value in series.values(THROUGHPUT))
        shapes.append(f'<text x="10" y="{y + 12}" font-weight="bold">{escape(name)}</text>')
        for series in bars:
            values, median = series.values(THROUGHPUT), series.median(THROUGHPUT)
            low, high = 290 + min(values) * scale, 290 + max(values) * scale
            colour = "#2563eb" if series.name == outcome.series[0].name else "#a8b0bd"
            shapes += [
                f'<text x="282" y="{y + 12}" text-anchor="end">{escape(series.name)}</text>',
                f'<rect x="290" y="{y}" width="{median * scale:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y + 7.5}H{high:.1f}" stroke="#111"/>',
                f'<text x="{high + 6:.1f}" y="{y + 12}">{_number(median)}</text>',
            ]
            y += 18
        y += 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="20">Output tokens per second: median and range</text>',
            *shapes,
            "</svg>\n",
        ]
    )


def main(
    results: Path = CACHE / "results.json", page: Path = ROOT / "docs" / "performance.md"
) -> None:
    """Rewrite the figures in the page, and the chart beside it."""
    saved = Results.load(results)
    saved.cases = {name: saved.cases[name] for name in NAMES if name in saved.cases}
    picture = page.with_suffix(".svg")
    figures = f"![Output tokens per second]({picture.name})\n\n{markdown(saved)}"
    text, count = FIGURES.subn(lambda _: figures, page.read_text(encoding="utf-8"))
    if not count:
        raise typer.BadParameter(f"{page} has no <!-- figures --> section")
    page.write_text(text, encoding="utf-8")
    picture.write_text(chart(saved), encoding="utf-8")


def _target_row(name: str, outcome: Outcome, target: Target) -> list[str]:
    other = outcome.best(target.over, target.metric)
    figure = LABELS[target.metric]
    if target.of:
        figure = f"{target.of}: {figure}"
    if target.over:
        figure += f" against {other.name if other else ' or '.join(target.over)}"
    missing = [peer for peer in target.over if not outcome.best((peer,), target.metric)]
    if other and missing:
        figure += f" ({', '.join(missing)} not run)"
    unit = "×" if target.over else ""
    bound = f"{'≤' if target.metric in LOWER_IS_BETTER else '≥'} {target.bound:g}{unit}"
    value = outcome.reached(target)
    if value is None:
        return [name, figure, "not measured", bound, ""]
    return [name, figure, _number(value) + unit, bound, "yes" if target.is_met(value) else "**no**"]


def _series_row(name: str, outcome: Outcome, series: Series) -> list[str]:
    figures = []
    for metric in dict.fromkeys([THROUGHPUT, *(target.metric for target in outcome.targets)]):
        if values := series.values(metric):
            low, high = min(values), max(values)
            spread = f" ({_number(low)}–{_number(high)})" if low < high else ""
            figures.append(f"{_number(series.median(metric))}{spread} {LABELS[metric]}")
    figure = series.note or "; ".join(figures)
    flags = f"`{series.flags}`" if series.flags and not series.note else ""
    return [name, series.name, series.workload, figure, str(len(series.samples)), flags]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


if __name__ == "__main__":
    typer.run(main)
