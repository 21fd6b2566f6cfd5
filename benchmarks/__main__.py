"""`make bench`: measure cases, save the figures as they come, and print the table."""

import contextlib
import math
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from benchmarks import machine, report
from benchmarks.assets import CACHE
from benchmarks.cases import CASES, KL, NAMES, select
from benchmarks.comparisons import with_candidates
from benchmarks.main_cases import MODEL_1_7B, MODEL_135M
from benchmarks.results import Results
from benchmarks.rounds import Benchmark
from benchmarks.servers import ServerPool
from benchmarks.setups import LlamaCpp, Programs, Transformers, Vllm

CANDIDATE_HELP = "Flags in place of the chosen ones. Repeat it to compare candidates."


def main(
    names: Annotated[
        list[str] | None, Argument(help=f"all, a part before a dash, or: {', '.join(NAMES)}.")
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
    """Measure tokenline beside its peers; by default on the main cases, which end with kl."""
    try:
        chosen = select(names or [])
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    cases = {name: CASES[name] for name in chosen if name != KL}
    for name, case in cases.items():
        case = with_candidates(case, LlamaCpp, llama_flags or [])
        case = with_candidates(case, Vllm, vllm_flags or [])
        case = with_candidates(case, Transformers, transformers_dtype or [])
        if shrink:
            entries = [replace(entry, workload=entry.workload.shrunk()) for entry in case.entries]
            case = replace(case, entries=entries)
        cases[name] = case

    saved = Results.load(results) if results.exists() else Results()
    saved.machine = machine.describe()
    results.parent.mkdir(parents=True, exist_ok=True)
    # A suspended server would outlive us, so these signals must reach the clean-up too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    programs = Programs(llama_server, vllm_venv.absolute())
    with contextlib.closing(ServerPool(programs, CACHE / "logs")) as pool:
        Benchmark(pool, saved, results, rounds, seconds, without or ()).run(cases)
    if KL in chosen:
        from benchmarks import kl  # imports torch, which takes seconds

        print(KL, flush=True)
        saved.cases[KL] = (
            kl.measure(MODEL_135M, programs, 1) if shrink else kl.measure(MODEL_1_7B, programs)
        )
        saved.save(results)

    case_results = {name: saved.cases[name] for name in chosen}
    print(f"\n{report.markdown(Results(machine=saved.machine, cases=case_results))}")
    notes = [series.note or "" for result in case_results.values() for series in result.series]
    sys.exit(any(note.startswith("failed") for note in notes))


if __name__ == "__main__":
    typer.run(main)
