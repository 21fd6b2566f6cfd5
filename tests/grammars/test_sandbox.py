"""No schema costs more than its own request."""

import asyncio
import re
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.grammars import writers
from tests.grammars.kit import VOCABULARY, accepts, compile_schema
from tests.service import hostile_schemas
from tests.service.hostile_schemas import HOSTILE_SCHEMAS
from tokenline.errors import BadRequestError
from tokenline.grammars import compiler as compiler_module
from tokenline.grammars.compiler import GrammarCompiler
from tokenline.grammars.tiers import Tier
from tokenline.text.constraint import Constraint, RequestSchema, plain_json_lark

INTEGER = {"type": "integer"}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def first_pid(path):
    await until(lambda: path.exists() and path.read_text().endswith("\n"))
    return int(path.read_text().split()[0])


@pytest.mark.parametrize(
    "name",
    [
        "chain of 1,000 definitions",
        "40,000 required names",
        "doubling definitions",
        "600 optional properties",
        "600 optional properties, later",
        "allOf of 7 pairs",
        "allOf of 20 pairs",
        "reference to itself",
    ],
)
async def test_a_schema_that_cannot_be_run_is_refused_in_our_words(compiler, name):
    with pytest.raises(BadRequestError, match=r"^The JSON schema cannot be enforced") as refusal:
        await compile_schema(compiler, HOSTILE_SCHEMAS[name])
    assert refusal.value.param == "response_format"
    assert not re.search(r"left-recursive|backtrace|panic|guidance|\n", refusal.value.message)
    grammar, _ = await compile_schema(compiler, {"const": name})
    assert accepts(grammar, name)


@pytest.mark.parametrize(
    "part", [hostile_schemas.optional_properties(600), {"$ref": "#/properties/b/items"}]
)
async def test_a_part_that_would_fail_only_if_the_model_went_there_is_refused(compiler, part):
    schema = {"type": "object", "properties": {"a": INTEGER, "b": {"type": "array", "items": part}}}
    with pytest.raises(BadRequestError, match=r"at response_format\.properties\.b\.items"):
        await compile_schema(compiler, schema)


async def test_large_schemas_that_can_be_run_are(compiler):
    grammar, _ = await compile_schema(compiler, hostile_schemas.optional_properties(300))
    assert accepts(grammar, {"k0": 1, "k299": 2}) and not accepts(grammar, {"k0": "1"})
    grammar, _ = await compile_schema(compiler, hostile_schemas.chain_of_definitions(200))
    assert accepts(grammar, {"next": {"next": {}}}) and not accepts(grammar, {"next": 1})


@pytest.mark.parametrize("writer", [writers.spin, writers.hog_memory])
async def test_time_and_memory_are_bounded(compiler, writer):
    with pytest.raises(BadRequestError, match=r"within 0\.6 s of CPU time and 512 MiB"):
        await compile_schema(compiler, INTEGER, write_lark=writer)


async def test_a_hang_up_ends_the_process_and_frees_its_tier(compiler, tmp_path):
    hang = partial(writers.hang, str(tmp_path / "pid"))
    task = asyncio.create_task(compile_schema(compiler, INTEGER, write_lark=hang))
    pid = await first_pid(tmp_path / "pid")
    task.cancel()
    await until(lambda: not psutil.pid_exists(pid))
    await compile_schema(compiler, {"const": "after a hang-up"})


async def test_costly_schemas_do_not_hold_up_a_cheap_one(tmp_path):
    compiler = GrammarCompiler(tier_cpu_seconds=[0.08, 5])
    slow = partial(writers.spin_then_hang, str(tmp_path / "pid"))
    flood = [
        asyncio.create_task(compile_schema(compiler, {"const": n}, write_lark=slow))
        for n in range(3)
    ]
    await first_pid(tmp_path / "pid")  # so the first outlasted one tier, and went on to the next
    async with asyncio.timeout(20):
        await compile_schema(compiler, INTEGER)
    assert not any(task.done() for task in flood)
    for task in flood:
        task.cancel()
    await compiler.close()


async def test_a_tier_alternates_smallest_and_newest_and_survives_cancelled_turns():
    tier, order = Tier(1, 0), []

    async def take(size):
        async with tier.slot(size):
            order.append(size)

    async with tier.slot(0):
        tasks = {size: asyncio.create_task(take(size)) for size in (5, 1, 2, 4, 6, 3)}
        await asyncio.sleep(0)
        tasks[3].cancel()
    tasks[1].cancel()  # just as its turn has come
    await asyncio.wait(tasks.values(), timeout=5)
    assert order == [6, 2, 4, 5]


async def test_a_grammar_is_built_once_until_the_cache_lets_it_go(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler_module, "CACHED_GRAMMARS", 2)
    counted = partial(writers.note_pid, str(tmp_path / "pids"))

    async def builds_after(*values):
        schemas = [{"const": value} for value in values]
        await asyncio.gather(*(compile_schema(compiler, s, write_lark=counted) for s in schemas))
        return len((tmp_path / "pids").read_text().split())

    assert await builds_after(1, 1, 1) == 1
    assert await builds_after(1) == 1
    assert await builds_after(2, 3) == 3
    assert await builds_after(1) == 4


async def test_a_sandbox_that_was_killed_is_replaced_and_close_leaves_none():
    others = set(psutil.Process().children())
    compiler = GrammarCompiler()
    await compile_schema(compiler, {"const": 1})
    [sandbox] = set(psutil.Process().children()) - others
    assert not any("torch" in region.path for region in sandbox.memory_maps())
    sandbox.kill()
    grammar, _ = await compile_schema(compiler, {"const": 2})
    assert accepts(grammar, 2)
    await compiler.close()
    assert set(psutil.Process().children()) <= others


async def test_errors_name_the_field_at_fault(compiler):
    def constraint(schema, write_lark=plain_json_lark):
        params = [f"tools[{n}].function.parameters" for n in range(3)]
        schemas = map(RequestSchema, params, [INTEGER, schema, INTEGER], [False] * 3)
        return Constraint(list(schemas), write_lark, is_plain_json=False)

    for schema in ({"type": "colour"}, HOSTILE_SCHEMAS["chain of 1,000 definitions"]):
        with pytest.raises(BadRequestError) as refusal:
            await compiler.compile(constraint(schema), VOCABULARY)
        assert refusal.value.param == "tools[1].function.parameters"
    grammar, _ = await compiler.compile(constraint(INTEGER), VOCABULARY)
    assert (grammar.param, grammar.json_schema) == ("tools", None)
    with pytest.raises(BadRequestError, match="not this tool"):
        await compiler.compile(constraint(INTEGER, writers.refuse), VOCABULARY)
    with pytest.raises(RuntimeError, match="a bug of ours"):
        await compiler.compile(constraint(INTEGER, writers.break_down), VOCABULARY)


SCRIPT = """
import asyncio, sys
sys.path.insert(0, {root!r})
from tests.grammars.kit import compile_schema
from tokenline.grammars.compiler import GrammarCompiler
print("ran")
asyncio.run(compile_schema(GrammarCompiler(), dict(const=1)))
"""


def test_a_script_needs_no_main_guard_and_no_close(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(SCRIPT.format(root=str(pytestconfig.rootpath)))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/llguidance.py").write_text("raise SystemExit('shadowed')")
    # This waits for the sandbox too, which holds the same stderr.
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        cwd=tmp_path / "elsewhere",
        capture_output=True,
        timeout=60,
    )
    assert (done.stdout, done.stderr, done.returncode) == (b"ran\n", b"", 0)
