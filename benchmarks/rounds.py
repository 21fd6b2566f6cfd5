"""Run cases. Within a round every server gets one turn, on the same fresh prompts."""

import asyncio
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.comparisons import Case, Entry
from benchmarks.results import CaseResult, Results, Series
from benchmarks.servers import ServerError, ServerPool
from tokenline.loadgen import LoadError


@dataclass
class Participant:
    """An entry while its case runs, with its figures and the time of each turn so far."""

    entry: Entry
    series: Series
    turn_seconds: list[float] = field(default_factory=list)


@dataclass
class Benchmark:
    """Runs cases in rounds, and saves the results after each turn."""

    pool: ServerPool
    results: Results
    results_path: Path
    rounds: int
    max_seconds: float  # for each server in each case; it always gets one turn
    without: Collection[str] = ()  # the beginnings of entries' names, in any letter case
    seed: int = field(default_factory=time.time_ns)

    def run(self, cases: Mapping[str, Case]) -> None:
        """Run the cases in order. A server stays up until the last case that needs it has run."""
        later = list(cases.values())
        for name, case in cases.items():
            print(name, flush=True)
            self._run_case(name, later.pop(0))
            needed = {entry.setup for other in later for entry in other.entries}
            self.pool.stop({entry.setup for entry in case.entries} - needed)

    def _run_case(self, name: str, case: Case) -> None:
        participants = [Participant(entry, self._series(entry, case)) for entry in case.entries]
        self.results.cases[name] = CaseResult(
            model=case.entries[0].setup.model,
            targets=case.targets,
            series=[participant.series for participant in participants],
        )
        for number in range(self.rounds):
            active = [
                participant for participant in participants if self._gets_another_turn(participant)
            ]
            setups = [participant.entry.setup for participant in active]
            if case.restarts:
                self.pool.stop(setups)
            self.pool.start(setups)
            # Every other round goes backwards, so that a machine that drifts favours nobody.
            for participant in reversed(active) if number % 2 else active:
                seed = f"{self.seed} {name} {number} {participant.entry.workload}"
                self._take_turn(participant, seed, warm_up=number == 0 or case.restarts)
                self.results.save(self.results_path)
        self.results.save(self.results_path)

    def _series(self, entry: Entry, case: Case) -> Series:
        left_out = any(entry.name.lower().startswith(word.lower()) for word in self.without)
        skip_reason = (
            "left out of this run" if left_out else entry.setup.skip_reason(self.pool.programs)
        )
        skip_reason = case.skip_reason or skip_reason
        if skip_reason:
            print(f"  {entry.name} is skipped: {skip_reason}", flush=True)
        note = skip_reason and f"skipped: {skip_reason}"
        flags, workload = entry.setup.flags, str(entry.workload)
        return Series(name=entry.name, flags=flags, workload=workload, note=note)

    def _gets_another_turn(self, participant: Participant) -> bool:
        seconds = participant.turn_seconds
        return not participant.series.note and sum(seconds + seconds[-1:]) <= self.max_seconds

    def _take_turn(self, participant: Participant, seed: str, warm_up: bool) -> None:
        server, workload = self.pool.servers[participant.entry.setup], participant.entry.workload
        try:
            server.wait_until_ready()
            with server.turn():
                if warm_up:
                    asyncio.run(workload.warm_up(server, random.Random(f"{seed} warm")))
                began = time.perf_counter()
                sample = asyncio.run(workload.measure(server, random.Random(seed)))
                participant.turn_seconds.append(time.perf_counter() - began)
        except (ServerError, LoadError) as error:
            participant.series.note = f"failed: {error}"
            print(f"  {participant.entry.name} failed: {error}; see {server.log_path}", flush=True)
            return
        sample["resident_gb"] = server.resident_bytes() / 1e9
        if server.setup.times_start and server.ready_seconds:
            sample["ready_seconds"] = server.ready_seconds
        participant.series.samples.append(sample)
        figures = ", ".join(f"{key} {value:.4g}" for key, value in sample.items())
        print(f"  {participant.entry.name} {participant.series.flags}: {figures}", flush=True)
