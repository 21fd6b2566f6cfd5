"""Run cases. Within a round every server gets one turn, on the same fresh prompts."""

import asyncio
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.comparisons import Case, Entry
from benchmarks.results import Outcome, Results, Series
from benchmarks.servers import Pool, ServerError
from tokenline.loadgen import LoadError


@dataclass
class Player:
    entry: Entry
    series: Series
    turn_seconds: list[float] = field(default_factory=list)


@dataclass
class Run:
    pool: Pool
    results: Results
    results_path: Path
    rounds: int
    seconds_each: float  # a server has no further turn in a case that would take it past this
    without: Collection[str] = ()  # the beginnings of entries' names, in any letter case
    seed: int = field(default_factory=time.time_ns)

    def play(self, cases: Mapping[str, Case]) -> None:
        """A server is started when a case first needs it, and stopped after the last that does."""
        later = list(cases.values())
        for name, case in cases.items():
            print(name, flush=True)
            self._play_case(name, later.pop(0))
            needed = {entry.setup for other in later for entry in other.entries}
            self.pool.stop({entry.setup for entry in case.entries} - needed)

    def _play_case(self, name: str, case: Case) -> None:
        players = [Player(entry, self._series(entry, case)) for entry in case.entries]
        self.results.cases[name] = Outcome(
            model=case.entries[0].setup.model,
            targets=case.targets,
            series=[player.series for player in players],
        )
        for number in range(self.rounds):
            playing = [player for player in players if self._plays_again(player)]
            setups = [player.entry.setup for player in playing]
            if case.restarts:
                self.pool.stop(setups)
            self.pool.start(setups)
            # Every other round goes backwards, so that a machine that drifts favours nobody.
            for player in reversed(playing) if number % 2 else playing:
                seed = f"{self.seed} {name} {number} {player.entry.workload}"
                self._take_turn(player, seed, warm_up=number == 0 or case.restarts)
                self.results.save(self.results_path)
        self.results.save(self.results_path)

    def _series(self, entry: Entry, case: Case) -> Series:
        left_out = any(entry.name.lower().startswith(word.lower()) for word in self.without)
        absence = "left out of this run" if left_out else entry.setup.absence(self.pool.programs)
        absence = case.absence or absence
        if absence:
            print(f"  {entry.name} is skipped: {absence}", flush=True)
        note = absence and f"skipped: {absence}"
        flags, workload = entry.setup.flags, str(entry.workload)
        return Series(name=entry.name, flags=flags, workload=workload, note=note)

    def _plays_again(self, player: Player) -> bool:
        seconds = player.turn_seconds
        return not player.series.note and sum(seconds + seconds[-1:]) <= self.seconds_each

    def _take_turn(self, player: Player, seed: str, warm_up: bool) -> None:
        server, workload = self.pool.servers[player.entry.setup], player.entry.workload
        try:
            server.wait_until_ready()
            with server.turn():
                if warm_up:
                    asyncio.run(workload.warm_up(server, random.Random(f"{seed} warm")))
                began = time.perf_counter()
                sample = asyncio.run(workload.measure(server, random.Random(seed)))
                player.turn_seconds.append(time.perf_counter() - began)
        except (ServerError, LoadError) as error:
            player.series.note = f"failed: {error}"
            print(f"  {player.entry.name} failed: {error}; see {server.log_path}", flush=True)
            return
        sample["resident_gb"] = server.resident_bytes() / 1e9
        if server.setup.timed_start and server.ready_seconds:
            sample["ready_seconds"] = server.ready_seconds
        player.series.samples.append(sample)
        figures = ", ".join(f"{key} {value:.4g}" for key, value in sample.items())
        print(f"  {player.entry.name} {player.series.flags}: {figures}", flush=True)
