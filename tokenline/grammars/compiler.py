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
from tokenline.grammars.sandbox import Sandbox
from tokenline.grammars.sandbox_protocol import MEMORY_BYTES, BuildRequest
from tokenline.grammars.tiers import Tier
from tokenline.text.constraint import Constraint

# A multilevel queue: a grammar that runs out of one tier's time starts again in the next. The later
# tiers run at a lower priority than the model.
TIER_CPU_SECONDS = (0.08, 0.5, 3.0)
TIER_NICENESS = (0, 2, 4)
WALL_SECONDS = 60  # for one try; only a machine that has no CPU time to spare comes near it
CACHED_GRAMMARS = 256
CACHED_BYTES = 32 << 20
MAX_SANDBOXES = 4  # one for each vocabulary; adapters may bring their own

Report = dict[str, Any]  # the merged messages of `sandbox_process`
logger = logging.getLogger("tokenline")


class GrammarCompiler:
    """Builds and tests each new grammar in a sandbox, and caches the outcome.

    A crash, a hang or a cancelled call costs only that call. `close` ends its processes.
    """

    def __init__(self, tier_cpu_seconds: Sequence[float] = TIER_CPU_SECONDS) -> None:
        self._tiers = [Tier(*tier) for tier in zip(tier_cpu_seconds, TIER_NICENESS, strict=False)]
        self._sandboxes: OrderedDict[int, Sandbox] = OrderedDict()  # by the vocabulary's identity
        self._reports: OrderedDict[tuple[Sandbox, bytes], Report] = OrderedDict()

    async def compile(
        self, constraint: Constraint, vocabulary: Vocabulary
    ) -> tuple[Grammar, Sequence[str]]:
        """Return the grammar and the keywords that it leaves out, or raise `BadRequestError`."""
        report = await self._report(constraint, vocabulary)
        if fields := report.get("refusal"):
            kind = UnsupportedError if fields["code"] == UnsupportedError.code else BadRequestError
            raise kind(**fields)
        if "grammar" not in report:
            raise refusal(
                "it is too large or too complex to compile within "
                f"{self._tiers[-1].cpu_seconds:g} s of CPU time and {MEMORY_BYTES >> 20} MiB",
                report.get("param", constraint.param),
            )
        fields = dict(report["grammar"])
        ignored = tuple(fields.pop("ignored"))
        return Grammar(vocabulary=vocabulary, **fields), ignored

    async def close(self) -> None:
        while self._sandboxes:
            await self._drop(next(iter(self._sandboxes.values())))

    async def _report(self, constraint: Constraint, vocabulary: Vocabulary) -> Report:
        """Return the cached outcome, or try the tiers in turn until one is long enough."""
        pickled, digest = await asyncio.to_thread(_pickled, constraint)
        writer = getattr(constraint.write_lark, "func", constraint.write_lark)  # may be a partial
        report: Report = {}
        for tier in self._tiers:
            if cached := self._cached_report(vocabulary, digest):
                return cached
            async with tier.slot(len(pickled)):
                if cached := self._cached_report(vocabulary, digest):  # built while this one waited
                    return cached
                request = BuildRequest(pickled, tier.cpu_seconds, tier.niceness)
                report = await self._run(request, writer.__module__, vocabulary)
                if "bug" in report:
                    raise RuntimeError(f"the grammar sandbox failed:\n{report['bug']}")
                if "grammar" in report or "refusal" in report or tier is self._tiers[-1]:
                    self._cache_report(vocabulary, digest, report)
                    break
        return report

    async def _run(self, request: BuildRequest, module: str, vocabulary: Vocabulary) -> Report:
        try:
            async with asyncio.timeout(WALL_SECONDS):
                sandbox = await self._sandbox(vocabulary)
                try:
                    return await sandbox.run(request, module)
                except OSError as error:
                    logger.warning("The grammar sandbox is gone (%s); starting another.", error)
                    await self._drop(sandbox)
                return await (await self._sandbox(vocabulary)).run(request, module)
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

    def _cached_report(self, vocabulary: Vocabulary, digest: bytes) -> Report | None:
        sandbox = self._sandboxes.get(id(vocabulary))
        if sandbox is None or (sandbox, digest) not in self._reports:
            return None
        self._reports.move_to_end((sandbox, digest))
        return self._reports[sandbox, digest]

    def _cache_report(self, vocabulary: Vocabulary, digest: bytes, report: Report) -> None:
        reports = self._reports
        if sandbox := self._sandboxes.get(id(vocabulary)):
            reports[sandbox, digest] = report
        while (
            len(reports) > CACHED_GRAMMARS or sum(map(_size_bytes, reports.values())) > CACHED_BYTES
        ):
            reports.popitem(last=False)


def _pickled(constraint: Constraint) -> tuple[bytes, bytes]:
    pickled = pickle.dumps(constraint)
    return pickled, hashlib.sha256(pickled).digest()


def _size_bytes(report: Report) -> int:
    grammar = report.get("grammar")
    return len(grammar["lark"]) + len(grammar["json_schema"] or "") if grammar else 0
