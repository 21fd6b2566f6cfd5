"""What a case is made of: entries that take turns, and targets for their figures."""

from dataclasses import dataclass, replace

from benchmarks.results import Target
from benchmarks.setups import Setup
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Entry:
    """One server under one workload, and the name that the table gives it."""

    name: str
    setup: Setup
    workload: Workload


@dataclass(frozen=True)
class Case:
    """Entries that are measured in turns, and the targets for their figures."""

    entries: list[Entry]  # a target is about the first, unless it names another
    targets: list[Target]
    restarts: bool = False  # each round has a new server
    skip_reason: str | None = None  # why it cannot run on this machine


def solo_case(name: str, setup: Setup, workload: Workload, **bounds: float) -> Case:
    """A case of one entry. `bounds` gives a bound for each metric."""
    targets = [Target(bound=bound, metric=metric) for metric, bound in bounds.items()]
    return Case([Entry(name, setup, workload)], targets)


def with_baseline(case: Case, entry: Entry, bound: float, **other_bounds: float) -> Case:
    """Add an entry, and bound the first entry's ratio to it: in throughput, then other metrics."""
    over = (entry.name,)
    targets = [Target(bound=bound, over=over)]
    targets += [Target(bound=b, over=over, metric=metric) for metric, b in other_bounds.items()]
    return replace(case, entries=[*case.entries, entry], targets=[*case.targets, *targets])


def with_candidates(case: Case, kind: type[Setup], candidates: list[str]) -> Case:
    """Each server of `kind` takes part once for each candidate's flags, in place of its own."""
    entries = [
        replace(entry, setup=replace(entry.setup, flags=flags))
        for entry in case.entries
        for flags in (candidates if type(entry.setup) is kind else []) or [entry.setup.flags]
    ]
    return replace(case, entries=list(dict.fromkeys(entries)))
