import contextlib
import json
import math
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.cases import CASES, select
from benchmarks.comparisons import Case, Entry, with_candidates
from benchmarks.results import Results
from benchmarks.rounds import Benchmark
from benchmarks.servers import ServerPool
from benchmarks.setups import LlamaCpp, Programs, Setup, Tokenline, Vllm
from benchmarks.workloads import Workload, pause_figures
from tests.support.fake import eventually
from tokenline.loadgen import LoadError, Trace

WORKLOAD = Workload(clients=1, prompt_tokens=20, output_tokens=9, shared_tokens=5)


class Stub(Setup):
    """`model` is the journal's path, and `flags` the server's name."""

    def command(self, programs, port):
        script = Path(__file__).with_name("stub_server.py")
        return [sys.executable, "-S", str(script), str(port), self.model, self.flags]


@pytest.fixture
def pool(tmp_path):
    with contextlib.closing(ServerPool(Programs(vllm_venv=tmp_path / "none"), tmp_path)) as made:
        yield made


@pytest.fixture
def run(pool, tmp_path):
    def run_case(*names, more=(), rounds=2, seconds=math.inf, restarts=False):
        """The saved series, and the timed requests in the order in which they came."""
        journal, saved = tmp_path / "journal", tmp_path / "results.json"
        entries = [Entry(name, Stub(str(journal), name), WORKLOAD) for name in names]
        case = Case([*entries, *more], [], restarts)
        Benchmark(pool, Results(), saved, rounds, seconds).run({"case": case})
        requests = map(json.loads, journal.read_text().splitlines())
        timed = [request for request in requests if request["max_tokens"] == 9]
        return Results.load(saved).cases["case"].series, timed

    return run_case


def test_servers_take_turns_on_the_same_fresh_prompts(run, pool):
    series, requests = run("a", "b")
    assert [request["server"] for request in requests] == ["a", "b", "b", "a"]
    prompts = [request["prompt"].split() for request in requests]
    assert prompts[0] == prompts[1] != prompts[2] == prompts[3]
    assert prompts[0][:5] == prompts[2][:5]
    assert [len(each.values("tokens_per_second")) for each in series] == [2, 2]
    assert not pool.servers


@pytest.mark.parametrize(("restarts", "processes"), [(False, 1), (True, 2)])
def test_a_server_starts_once_unless_its_start_is_the_subject(run, restarts, processes):
    _, requests = run("a", restarts=restarts)
    assert len({request["pid"] for request in requests}) == processes


def test_a_server_past_its_time_has_one_round(run):
    [series], _ = run("a", rounds=5, seconds=0)
    assert len(series.samples) == 1


def test_absent_and_failing_peers_get_a_note_and_the_others_go_on(run):
    absent = [Entry("x", setup, WORKLOAD) for setup in (LlamaCpp("m"), Vllm("m"))]
    series, _ = run("a", "crashes", "stops-early", "miscounts", more=absent)
    causes = ["did not start", "not the 4 asked", "as 26", "--llama-server", "install-vllm"]
    assert len(series[0].samples) == 2
    for each, cause in zip(series[1:], causes, strict=True):
        assert cause in each.note and not each.samples


def test_a_case_that_the_cpu_cannot_run_starts_no_server(pool, tmp_path):
    case = Case([Entry("a", Stub("unused", "crashes"), WORKLOAD)], [], skip_reason="no such CPU")
    results = Results()
    Benchmark(pool, results, tmp_path / "results.json", 1, math.inf).run({"case": case})
    assert results.cases["case"].series[0].note == "skipped: no such CPU"
    assert not list(tmp_path.glob("*.log"))


def test_a_server_is_suspended_outside_its_turn_and_gone_at_the_end(pool, tmp_path):
    setup, before = Stub(str(tmp_path / "journal"), "a"), set(psutil.Process().children())
    pool.start([setup, setup])
    [process] = set(psutil.Process().children()) - before
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    with pool.servers[setup].turn():
        assert pool.servers[setup].get("/health")[0] == 200
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    pool.close()
    assert not process.is_running()


def test_only_pauses_during_the_long_prompt_count():
    def trace(sent, *arrivals):
        return Trace(sent, arrivals, arrivals[-1], "", 0, 0, 0)

    long = trace(10, 20)
    assert pause_figures(long, [trace(0, 1, 9, 12, 17, 21, 40)])["pause_share"] == 0.5
    with pytest.raises(LoadError, match="whole of the long prompt"):
        pause_figures(long, [trace(0, 1, 9, 12)])


def test_cases_are_chosen_by_name_or_family():
    assert {"q4_0-single", "push", "kl"} <= set(select([])) < set(select(["all"]))
    assert select(["int8", "pause", "int8-batch"]) == ["int8-single", "int8-batch", "pause"]
    with pytest.raises(ValueError, match="'quick' is no case"):
        select(["quick"])


def test_every_target_is_against_entries_of_its_case():
    for case in CASES.values():
        others = {entry.name for entry in case.entries[1:]}
        assert {target.of for target in case.targets} <= {None, case.entries[0].name, *others}
        assert isinstance(case.entries[0].setup, Tokenline)
        assert case.targets and all(set(target.over) <= others for target in case.targets)


def test_candidates_replace_one_peers_flags():
    entries = with_candidates(CASES["batch"], LlamaCpp, ["-fa on", "-fa off"]).entries
    assert [e.setup.flags for e in entries if e.name == "llama.cpp"] == ["-fa on", "-fa off"]
    assert len(entries) == len(CASES["batch"].entries) + 1
