import shutil
from xml.etree import ElementTree

from benchmarks import report
from benchmarks.assets import ROOT
from benchmarks.results import Outcome, Results, Series, Target


def series(name, *speeds, note=None):
    samples = [{"tokens_per_second": speed, "ready_seconds": 16} for speed in speeds]
    return Series(name=name, flags="", workload="1 × 1", samples=samples, note=note)


RESULTS = Results(
    machine="a box",
    cases={
        "batch": Outcome(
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
    assert "against llama.cpp (vLLM not run) | 1.50× | ≥ 1.5× | yes |" in table
    assert "against vLLM | not measured |" in table
    assert "llama.cpp: tokens/s against tokenline | 0.667× |" in table
    assert "| 16.0 | ≤ 15 | **no** |" in table
    assert "300 (290–900) tokens/s" in table and r"failed: a \| b" in table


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
    _, ours, theirs = ElementTree.parse(page.with_suffix(".svg")).findall("{*}rect")
    assert round(float(ours.get("width")) / float(theirs.get("width")), 2) == 1.5
