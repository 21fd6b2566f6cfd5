"""Turns saved results into the table and the chart of `docs/performance.md`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.assets import CACHE, ROOT
from benchmarks.cases import NAMES
from benchmarks.results import LOWER_IS_BETTER, THROUGHPUT, CaseResult, Results, Series, Target

FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)
LABELS = {
    THROUGHPUT: "tokens/s",
    "texts_per_second": "texts/s",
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


class Row(NamedTuple):
    """One line of the table, as it is shown."""

    case: str
    figure: str
    measured: str
    against: str = ""
    ratio: str = ""
    target: str = ""
    met: str = ""


def markdown(results: Results, earlier: Sequence[Row] = ()) -> str:
    """The machine and the table. Rows in `earlier` stay, unless their case was run again."""
    rows = _merged_rows(results, earlier)
    return f"{_machine_line(results)}\n\n{_table(Row._fields, rows)}"


def chart(rows: Sequence[Row]) -> str:
    """A bar for each case whose rate is set against another server's."""
    ratios = {
        row.case: float(row.ratio.removesuffix("×"))
        for row in rows
        if row.figure.endswith("/s") and row.ratio and not row.against.startswith("tokenline")
    }
    left, scale = 170, 480 / max([1.0, *ratios.values()])  # in pixels
    shapes, y = [], 34
    for case, ratio in ratios.items():
        shapes += [
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(case)}</text>',
            f'<rect x="{left}" y="{y}" width="{ratio * scale:.1f}" height="15" fill="#2563eb"/>',
            f'<text x="{left + ratio * scale + 6:.1f}" y="{y + 12}">{_number(ratio)}×</text>',
        ]
        y += 20
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y + 6}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            '<text x="10" y="20">Speed, as a multiple of the fastest peer\'s (the line)</text>',
            *shapes,
            f'<path d="M{left + scale:.1f} 30V{y}" stroke="#111"/>',
            "</svg>\n",
        ]
    )


def main(
    results: Path = CACHE / "results.json", page: Path = ROOT / "docs" / "performance.md"
) -> None:
    """Write the saved cases into the page's table, and draw the chart beside it again.

    Rows of other cases stay if they were measured on the same kind of machine.
    """
    saved, text = Results.load(results), page.read_text(encoding="utf-8")
    if not (section := FIGURES.search(text)):
        raise typer.BadParameter(f"{page} has no <!-- figures --> section")
    earlier = _read_table(section[0]) if _machine_line(saved) in section[0] else []
    picture = page.with_suffix(".svg")
    figures = f"![Speed against the fastest peer]({picture.name})\n\n{markdown(saved, earlier)}"
    page.write_text(text[: section.start()] + figures + text[section.end() :], encoding="utf-8")
    picture.write_text(chart(_merged_rows(saved, earlier)), encoding="utf-8")


def _machine_line(results: Results) -> str:
    return f"Measured on: {results.machine}."


def _merged_rows(results: Results, earlier: Sequence[Row]) -> list[Row]:
    rows = [row for row in earlier if row.case not in results.cases]
    rows += [row for case, result in results.cases.items() for row in _rows(case, result)]
    places = {case: place for place, case in enumerate(NAMES)}
    return sorted(rows, key=lambda row: places.get(row.case, len(places)))


def _rows(case: str, result: CaseResult) -> Iterator[Row]:
    """A row for each target, and then for each server that no target mentions."""
    shown = set()
    for target in result.targets:
        yield _target_row(case, result, target)
        shown |= {target.of or result.series[0].name, *target.over}
    metric = result.targets[0].metric if result.targets else THROUGHPUT
    for name in dict.fromkeys(series.name for series in result.series):
        if name not in shown:
            yield Row(case, f"{name}: {LABELS[metric]}", _measurement(result, name, metric))


def _target_row(case: str, result: CaseResult, target: Target) -> Row:
    metric, value = target.metric, result.measured_value(target)
    unit = "×" if target.over else ""
    return Row(
        case,
        figure=f"{target.of}: {LABELS[metric]}" if target.of else LABELS[metric],
        measured=_measurement(result, target.of or result.series[0].name, metric),
        against="; ".join(f"{name}: {_measurement(result, name, metric)}" for name in target.over),
        ratio=_number(value) + unit if value is not None and target.over else "",
        target=f"{'≤' if metric in LOWER_IS_BETTER else '≥'} {target.bound:g}{unit}",
        met="not measured" if value is None else "yes" if target.is_met(value) else "**no**",
    )


def _measurement(result: CaseResult, name: str, metric: str) -> str:
    """The figure of the server's best candidate, or why it has none."""
    if best := result.best((name,), metric):
        return _median(best, metric) + (f" with `{best.flags}`" if best.flags else "")
    notes = (series.note for series in result.series if series.name == name and series.note)
    return next(notes, "not run")


def _median(series: Series, metric: str) -> str:
    values = series.values(metric)
    spread = f" ({_number(min(values))}–{_number(max(values))}, {len(values)} rounds)"
    return _number(series.median(metric)) + (spread if len(values) > 1 else "")


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _read_table(text: str) -> list[Row]:
    lines = [line for line in text.splitlines() if line.startswith("|")][2:]  # past the header
    cells = (re.split(r"(?<!\\)\|", line)[1:-1] for line in lines)
    return [Row(*(cell.strip().replace(r"\|", "|") for cell in line)) for line in cells]


if __name__ == "__main__":
    typer.run(main)
