"""Turns a reply's constraint into a grammar that a runner can safely take."""

import asyncio
import hashlib
import logging
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from tokenline.contract import Grammar, Vocabulary
from tokenline.errors import BadRequestError, OverloadedError, UnsupportedError
from tokenline.grammars.guidance import refusal
from tokenline.grammars.lanes import Lane
from tokenline.grammars.sandbox import Sandbox
from tokenline.grammars.wire import MEMORY_BYTES, Order
from tokenline.text.constraint import Constraint

# A grammar that runs out of one lane's time starts again in the next. The later lanes give way to
# the model.
LANE_CPU_SECONDS = (0.08, 0.5, 3.0)
LANE_NICENESS = (0, 2, 4)
WALL_SECONDS = 60  # for one try; only a machine that has no CPU time to spare comes near it
CACHED_GRAMMARS = 256
CACHED_BYTES = 32 << 20
MAX_SANDBOXES = 4  # one for each vocabulary; adapters may bring their own

Report = dict[str, Any]
logger = logging.getLogger("tokenline")


class GrammarCompiler:
    """Builds and tries each new grammar in a sandbox, and remembers the outcome.

    A crash, a hang or a cancelled call costs only that call. `close` ends its processes.
    """

    def __init__(self, lane_cpu_seconds: Sequence[float] = LANE_CPU_SECONDS) -> None:
        self._lanes = [Lane(*lane) for lane in zip(lane_cpu_seconds, LANE_NICENESS, strict=False)]
        self._sandboxes: OrderedDict[int, Sandbox] = OrderedDict()  # by the vocabulary's identity
        self._reports: OrderedDict[tuple[Sandbox, bytes], Report] = OrderedDict()

    async def compile(
        self, constraint: Constraint, vocabulary: Vocabulary
    ) -> tuple[Grammar, Sequence[str]]:
        """The grammar, and the parts of the schemas that it leaves out; or `BadRequestError`."""
        report = await self._report(constraint, vocabulary)
        if fields := report.get("refusal"):
            kind = UnsupportedError if fields["code"] == UnsupportedError.code else BadRequestError
            raise kind(**fields)
        if "grammar" not in report:
            raise refusal(
                "it is too large or too complex to compile within "
                f"{self._lanes[-1].cpu_seconds:g} s of CPU time and {MEMORY_BYTES >> 20} MiB",
                report.get("param", constraint.param),
            )
        fields = dict(report["grammar"])
        ignored = tuple(fields.pop("ignored"))
        return Grammar(vocabulary=vocabulary, **fields), ignored

    async def close(self) -> None:
        while self._sandboxes:
            await self._drop(next(iter(self._sandboxes.values())))

    async def _report(self, constraint: Constraint, vocabulary: Vocabulary) -> Report:
        pickled, digest = await asyncio.to_thread(_pickled, constraint)
        writer = getattr(constraint.write_lark, "func", constraint.write_lark)  # may be a partial
        report: Report = {}
        for lane in self._lanes:
            if known := self._recall(vocabulary, digest):
                return known
            async with lane.turn(len(pickled)):
                if known := self._recall(vocabulary, digest):  # its twin was ahead of it
                    return known
                order = Order(pickled, lane.cpu_seconds, lane.niceness)
                report = await self._run(order, writer.__module__, vocabulary)
                if "bug" in report:
                    raise RuntimeError(f"the grammar sandbox failed:\n{report['bug']}")
                if "grammar" in report or "refusal" in report or lane is self._lanes[-1]:
                    self._remember(vocabulary, digest, report)
                    break
        return report

    async def _run(self, order: Order, module: str, vocabulary: Vocabulary) -> Report:
        try:
            async with asyncio.timeout(WALL_SECONDS):
                sandbox = await self._sandbox(vocabulary)
                try:
                    return await sandbox.run(order, module)
                except OSError as error:
                    logger.warning("The grammar sandbox is gone (%s); starting another.", error)
                    await self._drop(sandbox)
                return await (await self._sandbox(vocabulary)).run(order, module)
        except TimeoutError:
            raise OverloadedError("the server had no time to compile the grammar") from None

    async def _sandbox(self, vocabulary: Vocabulary) -> Sandbox:
        key = id(vocabulary)
        while key not in self._sandboxes and len(self._sandboxes) >= MAX_SANDBOXES:
            await self._drop(next(iter(self._sandboxes.values())))
        if key not in self._sandboxes:
            self._sandboxes[key] = Sandbox(vocabulary)
        self._sandboxes.move_to_end(key)
        return self._sandboxes[key]

    async def _drop(self, sandbox: Sandbox) -> None:
        if self._sandboxes.get(id(sandbox.vocabulary)) is sandbox:
            del self._sandboxes[id(sandbox.vocabulary)]
            for key in [key for key in self._reports if key[0] is sandbox]:
                del self._reports[key]
            await asyncio.shield(sandbox.close())

    def _recall(self, vocabulary: Vocabulary, digest: bytes) -> Report | None:
        sandbox = self._sandboxes.get(id(vocabulary))
        if sandbox is None or (sandbox, digest) not in self._reports:
            return None
        self._reports.move_to_end((sandbox, digest))
        return self._reports[sandbox, digest]

    def _remember(self, vocabulary: Vocabulary, digest: bytes, report: Report) -> None:
        reports = self._reports
        if sandbox := self._sandboxes.get(id(vocabulary)):
            reports[sandbox, digest] = report
        while len(reports) > CACHED_GRAMMARS or sum(map(_size, reports.values())) > CACHED_BYTES:
            reports.popitem(last=False)


def _pickled(constraint: Constraint) -> tuple[bytes, bytes]:
    pickled = pickle.dumps(constraint)
    return pickled, hashlib.sha256(pickled).digest()


def _size(report: Report) -> int:
    grammar = report.get("grammar")
    return len(grammar["lark"]) + len(grammar["json_schema"] or "") if grammar else 0
