import shutil
from xml.etree import ElementTree

from benchmarks import report
from benchmarks.assets import ROOT
from benchmarks.results import CaseResult, Results, Series, Target


def series(name, *speeds, note=None):
    samples = [{"tokens_per_second": speed, "ready_seconds": 16} for speed in speeds]
    return Series(name=name, flags="", workload="1 × 1", samples=samples, note=note)


RESULTS = Results(
    machine="a box",
    cases={
        "batch": CaseResult(
            model="m",
            targets=[
                Target(bound=1.5, over=("llama.cpp", "vLLM")),
                Target(bound=2, over=("vLLM",)),
                Target(bound=15, metric="ready_seconds"),
                Target(bound=1, of="llama.cpp", over=("tokenline",)),
            ],
            series=[
                series("tokenline", 290, 900, 300),
                series("llama.cpp", 100),
                series("llama.cpp", 150, 250),
                series("vLLM", 999, note="failed: a | b"),
            ],
        )
    },
)


def test_the_median_is_set_against_the_best_candidate_that_ran():
    table = report.markdown(RESULTS)
    ours, peers = (
        "300 (290–900, 3 rounds)",
        r"llama.cpp: 200 (150–250, 2 rounds); vLLM: failed: a \| b",
    )
    assert f"| batch | tokens/s | {ours} | {peers} | 1.50× | ≥ 1.5× | yes |" in table
    assert "|  | ≥ 2× | not measured |" in table
    assert (
        f"| llama.cpp: tokens/s | 200 (150–250, 2 rounds) | tokenline: {ours} | 0.667× |" in table
    )
    assert "| 16.0 (16.0–16.0, 3 rounds) |  |  | ≤ 15 | **no** |" in table


def test_rows_of_other_cases_stay_only_on_the_same_machine(tmp_path):
    page, results = tmp_path / "performance.md", tmp_path / "results.json"
    page.write_text("<!-- figures -->\n<!-- /figures -->")

    def rows_after(machine, case):
        Results(machine=machine, cases={case: RESULTS.cases["batch"]}).save(results)
        report.main(results, page)
        return [line for line in page.read_text().splitlines() if line.startswith("| batch")]

    first = rows_after("a box", "batch")
    assert len(first) == 4
    assert rows_after("a box", "single") == first
    assert rows_after("a box", "batch") == first
    assert rows_after("another box", "single") == []


def test_the_main_cases_lead_the_page_in_whatever_order_they_ran(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("<!-- figures -->\n<!-- /figures -->")
    cases = dict.fromkeys(["batch", "q4_0-batch"], RESULTS.cases["batch"])
    Results(cases=cases).save(tmp_path / "results.json")
    report.main(tmp_path / "results.json", page)
    assert page.read_text().index("| q4_0-batch |") < page.read_text().index("| batch |")


def test_the_page_keeps_its_text_and_gets_figures_and_a_chart(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(ROOT / "docs" / "performance.md", page)
    head, tail = report.FIGURES.split(page.read_text())
    RESULTS.save(tmp_path / "results.json")
    report.main(tmp_path / "results.json", page)
    text = page.read_text()
    assert text.startswith(head) and text.endswith(tail) and "a box" in text
    chart = ElementTree.parse(page.with_suffix(".svg"))
    [_, bar], line = chart.findall("{*}rect"), chart.find("{*}path")
    peer_width = float(line.get("d")[1:].split()[0]) - float(bar.get("x"))
    assert round(float(bar.get("width")) / peer_width, 2) == 1.5
