"""`make bench`: measure cases, save the figures as they come, and print the table."""

import contextlib
import math
import platform
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import psutil
import typer
from typer import Argument, Option

from benchmarks import report
from benchmarks.assets import CACHE
from benchmarks.cases import CASES, select, with_candidates
from benchmarks.peers import LlamaCpp, Programs, Transformers, Vllm, usable_cores
from benchmarks.results import Results
from benchmarks.rounds import Run
from benchmarks.servers import Pool

CANDIDATE_HELP = "Flags in place of the chosen ones. Repeat it to compare candidates."


def main(
    names: Annotated[
        list[str] | None, Argument(help=f"all, a part before a dash, or: {', '.join(CASES)}.")
    ] = None,
    rounds: Annotated[int, Option(min=1)] = 3,
    seconds: Annotated[
        float, Option(min=0, help="Fewer rounds for a server that would spend longer on a case.")
    ] = math.inf,
    without: Annotated[
        list[str] | None, Option(help="Leave out the entries whose names begin so.")
    ] = None,
    llama_server: Annotated[
        Path | None, Option(exists=True, dir_okay=False, resolve_path=True)
    ] = None,
    llama_flags: Annotated[list[str] | None, Option(help=CANDIDATE_HELP)] = None,
    vllm_venv: Path = Programs.vllm_venv,
    vllm_flags: Annotated[list[str] | None, Option(help=CANDIDATE_HELP)] = None,
    transformers_dtype: Annotated[
        list[str] | None, Option(help="In place of the chosen ones.")
    ] = None,
    results: Annotated[Path, Option(help="Cases that are run replace theirs in it.")] = CACHE
    / "results.json",
    shrink: Annotated[bool, Option("--shrink", help="Tiny sizes, to try the harness.")] = False,
) -> None:
    """Measure tokenline beside its peers; by default on single, batch, adapters and prefix."""
    try:
        cases = select(names or [])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    for name, case in cases.items():
        case = with_candidates(case, LlamaCpp, llama_flags or [])
        case = with_candidates(case, Vllm, vllm_flags or [])
        case = with_candidates(case, Transformers, transformers_dtype or [])
        if shrink:
            entries = [replace(entry, workload=entry.workload.shrunk()) for entry in case.entries]
            case = replace(case, entries=entries)
        cases[name] = case

    saved = Results.load(results) if results.exists() else Results()
    saved.machine = describe_machine()
    results.parent.mkdir(parents=True, exist_ok=True)
    # A suspended server would outlive us, so these signals must reach the clean-up too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    programs = Programs(llama_server, vllm_venv.absolute())
    with contextlib.closing(Pool(programs, CACHE / "logs")) as pool:
        Run(pool, saved, results, rounds, seconds, without or ()).play(cases)

    outcomes = {name: saved.cases[name] for name in cases}
    print(f"\n{report.markdown(Results(machine=saved.machine, cases=outcomes))}")
    notes = [series.note or "" for outcome in outcomes.values() for series in outcome.series]
    sys.exit(any(note.startswith("failed") for note in notes))


def describe_machine() -> str:
    facts = {}
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
    flags = facts.get("flags", "").split()
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else platform.machine()
    cpu = facts.get("model name", platform.processor())
    memory = psutil.virtual_memory().total / 2**30
    return f"{cpu}, {usable_cores()} cores ({vectors}), {memory:.0f} GiB, {platform.system()}"


if __name__ == "__main__":
    typer.run(main)
