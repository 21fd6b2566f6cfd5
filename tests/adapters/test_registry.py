"""Names, the cache and the watched directory, over a runner that only keeps the books."""

import asyncio
import json
import os
import random
import shutil
import time

import huggingface_hub
import pytest

from adapters import watched
from adapters.registry import AdapterRegistry, Entry
from tests.support.adapters import (
    ADAPTER_BYTES,
    make_still,
    read_adapter,
    tar_of,
    truncate,
    write_adapter,
)
from tokenline.contract import LoadedAdapter
from tokenline.errors import AdapterError, BadRequestError, NotFoundError, StartupError

FILES = 2 * ADAPTER_BYTES  # a weights file is smaller than this


class Books:
    """Takes `FILES` bytes for each adapter, and fails on what no real runner would put up with."""

    def __init__(self):
        self.adapters = {}
        self.gate = asyncio.Event()
        self.gate.set()
        self.entered = self.most = 0
        self.size_bytes = FILES
        self.refusal = None

    async def load_adapter(self, adapter):
        self.entered += 1
        await self.gate.wait()
        if self.refusal:
            raise AdapterError(self.refusal)
        assert adapter.digest not in self.adapters
        self.adapters[adapter.digest] = adapter
        self.most = max(self.most, len(self.adapters))
        return LoadedAdapter(size_bytes=self.size_bytes, vocab_size=512)

    async def unload_adapter(self, digest):
        await asyncio.sleep(0)
        del self.adapters[digest]


@pytest.fixture
def runner():
    return Books()


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate("abcde"):
        write_adapter(tmp_path / "served" / name, seed)
    return tmp_path / "served"


@pytest.fixture
def registry(runner, directory):
    """With room for two."""
    return AdapterRegistry(runner, {}, directory, 2 * FILES)


@pytest.fixture
def reads(monkeypatch):
    """The names of the folders that have been read."""
    names, read_folder = [], watched.read_folder

    def counting(folder, max_bytes):
        names.append(folder.name)
        return read_folder(folder, max_bytes)

    monkeypatch.setattr(watched, "read_folder", counting)
    return names


async def digest_of(registry, choice):
    async with registry.use(choice) as held:
        return held.digest


async def loaded_names(registry):
    return "".join(entry.name for entry in await registry.entries() if entry.loaded)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def waiting_for_room(registry, name):
    task = asyncio.create_task(digest_of(registry, name))
    await until(lambda: registry._cache._draining)
    return task


async def test_the_directory_is_not_touched_at_the_start(registry, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("listdir", "scandir", "stat"):
            patch.delattr(os, name)
        await registry.start()
    assert await registry.entries() == [Entry(name, None, None, False) for name in "abcde"]


async def test_a_bad_adapter_in_the_settings_stops_the_start(runner, tmp_path):
    registry = AdapterRegistry(runner, {"x": str(tmp_path)}, None, FILES)
    with pytest.raises(StartupError, match=r"TOKENLINE_ADAPTERS: x=.*no adapter_config\.json"):
        await registry.start()


async def test_the_least_recently_used_is_evicted(registry, runner, reads):
    for name in "abacad":
        await digest_of(registry, name)
    assert await loaded_names(registry) == "ad"
    assert reads == list("abcd")
    assert vars(registry.stats) == {"loads": 4, "hits": 2, "evictions": 2, "size_bytes": 2 * FILES}
    assert runner.most == 2


async def test_concurrent_requests_share_one_load(registry, reads):
    assert len(set(await asyncio.gather(*(digest_of(registry, "a") for _ in range(20))))) == 1
    assert (reads, registry.stats.loads, registry.stats.hits) == (["a"], 1, 19)


async def test_a_slow_load_does_not_hold_up_a_loaded_adapter(registry, runner):
    digest = await digest_of(registry, "a")
    runner.gate.clear()
    slow = asyncio.create_task(digest_of(registry, "b"))
    await until(lambda: runner.entered == 2)
    assert await digest_of(registry, "a") == digest
    runner.gate.set()
    await slow


async def test_a_request_waits_while_every_adapter_is_pinned_and_is_not_overtaken(registry, runner):
    async with registry.use("a"):
        pin = registry.use("b")
        await pin.__aenter__()
        await digest_of(registry, "a")
        waiting = await waiting_for_room(registry, "c")
        later = asyncio.create_task(digest_of(registry, "b"))
        await digest_of(registry, "a")  # only as many as must make room are held back
        assert not waiting.done() and not later.done()
        await pin.__aexit__(None, None, None)
        await asyncio.gather(waiting, later)
    assert (runner.most, registry.stats.loads) == (2, 4)


async def test_a_wait_for_room_can_be_cancelled(registry):
    async with registry.use("a"), registry.use("b"):
        (await waiting_for_room(registry, "c")).cancel()
        await digest_of(registry, "a")
    assert await loaded_names(registry) == "ab"


async def test_a_load_that_is_cancelled_leaves_nothing_behind(registry, runner):
    runner.gate.clear()
    request = asyncio.create_task(digest_of(registry, "a"))
    await until(lambda: runner.entered)
    request.cancel()
    await asyncio.wait([request])
    runner.gate.set()
    async with registry.use("b"), registry.use("c"):
        assert (len(runner.adapters), registry.stats.size_bytes) == (2, 2 * FILES)


async def test_an_adapter_that_the_runner_makes_bigger_than_the_budget_is_refused(registry, runner):
    runner.size_bytes = 3 * FILES
    with pytest.raises(AdapterError, match=f"needs {3 * FILES} bytes, .* is {2 * FILES}"):
        await digest_of(registry, "a")
    assert (runner.adapters, registry.stats.size_bytes) == ({}, 0)


async def test_the_books_balance_under_random_use_change_and_cancellation(
    registry, runner, directory
):
    chance = random.Random(0)

    async def request(choice):
        async with registry.use(choice) as held:
            await asyncio.sleep(chance.random() / 500)
            assert held.digest in runner.adapters

    async def client():
        for _ in range(40):
            name = chance.choice("abcde")
            task = asyncio.create_task(request(chance.choice([name, name, {name: 0.5}])))
            if chance.random() < 0.3:
                await asyncio.sleep(chance.random() / 200)
                task.cancel()
            elif chance.random() < 0.1:
                await registry.put(name, str(directory / chance.choice("abcde")))
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None

    await asyncio.gather(*(client() for _ in range(6)))
    async with registry.use({"a": 2}), registry.use({"b": 3}):  # so no pin has leaked
        assert (len(runner.adapters), registry.stats.size_bytes) == (2, 2 * FILES)
    assert runner.most <= 3  # one more while old weights wait for the new to load


async def test_a_dropped_in_folder_is_served_then_its_new_weights_then_nothing(
    registry, runner, directory
):
    with pytest.raises(NotFoundError, match="'new'"):
        await digest_of(registry, "new")
    for seed in (7, 8):
        expected = read_adapter(write_adapter(directory / "new", seed)).digest
        assert await digest_of(registry, "new") == expected
    await until(lambda: runner.adapters.keys() == {expected})
    shutil.rmtree(directory / "new")
    with pytest.raises(NotFoundError):
        await digest_of(registry, "new")
    await until(lambda: not runner.adapters)


async def test_a_half_written_folder_leaves_the_old_weights_and_is_read_once(
    registry, directory, reads
):
    old = await digest_of(registry, "a")
    truncate(write_adapter(directory / "a", seed=9) / "adapter_model.safetensors")
    assert [await digest_of(registry, "a") for _ in range(3)] == [old] * 3
    assert reads == ["a", "a"]
    new = read_adapter(write_adapter(directory / "a", seed=9)).digest
    assert await digest_of(registry, "a") == new


def write_half(folder, seed):
    """As a downloader that sizes the file first. Returns the whole file."""
    whole = (write_adapter(folder, seed) / "adapter_model.safetensors").read_bytes()
    missing = ADAPTER_BYTES // 2
    (folder / "adapter_model.safetensors").write_bytes(whole[:-missing] + bytes(missing))
    return whole


async def test_new_files_are_served_only_once_they_have_been_still(registry, directory, reads):
    old = await digest_of(registry, "a")
    blend = await digest_of(registry, {"a": 0.5})
    whole = write_half(directory / "a", seed=9)
    assert [await digest_of(registry, choice) for choice in ("a", {"a": 0.5})] == [old, blend]
    (directory / "a" / "adapter_model.safetensors").write_bytes(whole)
    assert await digest_of(registry, "a") == old
    assert reads == ["a", "a"]  # for the adapter and for the blend
    assert await digest_of(registry, make_still(directory / "a").name) != old


async def test_with_no_old_weights_a_request_waits_for_the_writer_and_holds_up_no_other(
    registry, directory
):
    whole = write_half(directory / "new", seed=9)
    waiting = asyncio.create_task(digest_of(registry, "new"))
    for name in "abc":
        await digest_of(registry, name)
    assert not waiting.done()
    (directory / "new" / "adapter_model.safetensors").write_bytes(whole)
    expected = read_adapter(make_still(directory / "new")).digest
    assert await waiting == expected


async def test_the_wait_for_a_writer_ends(registry, directory, monkeypatch):
    monkeypatch.setattr(watched, "MAX_WAIT_SECONDS", 0)
    write_half(directory / "new", seed=9)
    with pytest.raises(AdapterError, match="being written; try again"):
        await digest_of(registry, "new")


async def test_files_from_a_clock_that_is_ahead_are_served(registry, directory, monkeypatch):
    monkeypatch.setattr(watched, "SETTLE_SECONDS", 0.05)
    os.utime(directory / "a" / "adapter_config.json", (time.time() + 3600,) * 2)
    assert await digest_of(registry, "a") == read_adapter(directory / "a").digest


async def test_a_generation_config_reaches_the_text_layer_and_a_blend_has_every_end_id(
    registry, runner, directory
):
    runner.size_bytes = 1
    for name, end_ids in {"a": 7, "b": [2, 9], "c": None}.items():
        (directory / name / "chat_template.jinja").write_text("x")
        if end_ids:
            config = json.dumps({"eos_token_id": end_ids})
            (directory / name / "generation_config.json").write_text(config)
        make_still(directory / name)
    for choice, expected in [("a", 7), ({"a": 1, "c": 1}, 7), ({"a": 1, "b": 1}, [2, 7, 9])]:
        async with registry.use(choice) as held:
            files = held.tokenizer_files
        assert json.loads(files["generation_config.json"]) == {"eos_token_id": expected}
        assert files["chat_template.jinja"] == b"x"


async def test_a_broken_folder_is_refused_each_time_but_read_once(registry, directory, reads):
    truncate(directory / "a" / "adapter_model.safetensors")
    for _ in range(2):
        with pytest.raises(AdapterError, match=r"^adapter 'a': its .* is truncated"):
            await digest_of(registry, "a")
    assert reads == ["a"]


async def test_old_weights_outlive_new_ones_that_fail_even_with_room_for_one(runner, directory):
    registry = AdapterRegistry(runner, {}, directory, FILES)
    old = await digest_of(registry, "a")
    write_adapter(directory / "a", seed=8)
    runner.refusal = "it does not fit"
    assert await digest_of(registry, "a") == old
    runner.refusal = None
    new = read_adapter(write_adapter(directory / "a", seed=9)).digest
    assert await digest_of(registry, "a") == new
    assert runner.adapters.keys() == {new}


async def test_an_unusable_tokenizer_is_refused_before_the_name_moves(runner, directory):
    async def check_tokenizer(digest, files):
        raise AdapterError(f"cannot use {', '.join(files)}")

    registry = AdapterRegistry(runner, {}, None, 4 * FILES, check_tokenizer)
    entry = await registry.put("x", str(directory / "a"))
    (directory / "b" / "chat_template.jinja").write_text("{% if")
    with pytest.raises(AdapterError, match=r"cannot use chat_template\.jinja"):
        await registry.put("x", str(directory / "b"))
    assert await registry.entries() == [entry]


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "../out", "a/../../out", "a/", "..\\out", ".hidden", "a\0", "東" * 128, "link"],
)
async def test_a_name_cannot_leave_the_directory(registry, directory, name):
    for folder in (directory, directory.parent, directory / ".hidden"):
        write_adapter(folder)
    (directory / "link").symlink_to(write_adapter(directory.parent / "out"))
    for choice in (name, {name: 1}, str(directory.parent / "out")):
        with pytest.raises(NotFoundError):
            await digest_of(registry, choice)
    assert [entry.name for entry in await registry.entries()] == list("abcde")


async def test_a_link_inside_the_directory_is_another_name_for_one_adapter(registry, directory):
    (directory / "latest").symlink_to("b")
    assert await digest_of(registry, "latest") == await digest_of(registry, "b")
    assert registry.stats.loads == 1


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_request_keeps_its_weights_until_it_ends(registry, runner, directory, is_replaced):
    await registry.put("x", str(directory / "a"))
    async with registry.use("x") as held:
        if is_replaced:
            await registry.put("x", str(directory / "b"))
        else:
            await registry.remove("x")
        await digest_of(registry, "c")
        assert held.digest in runner.adapters
    await until(lambda: held.digest not in runner.adapters)


async def test_removing_one_name_leaves_another_with_the_same_content(registry, directory):
    for name in "xy":
        await registry.put(name, str(directory / "a"))
    await registry.remove("x")
    await digest_of(registry, "b")
    assert await loaded_names(registry) == "by"


async def test_a_put_name_hides_a_folder_which_cannot_itself_be_removed(registry, directory):
    own = await digest_of(registry, "a")
    entry = await registry.put("a", str(directory / "b"))
    assert await digest_of(registry, "a") == entry.digest != own
    await registry.remove("a")
    assert await digest_of(registry, "a") == own
    with pytest.raises(BadRequestError, match="delete that folder"):
        await registry.remove("a")


async def test_an_evicted_adapter_comes_back_only_as_what_was_put(registry, tmp_path):
    entry = await registry.put("x", str(write_adapter(tmp_path / "x", seed=7)))

    async def after_eviction():
        for name in "ab":
            await digest_of(registry, name)
        return await digest_of(registry, "x")

    assert await after_eviction() == entry.digest
    write_adapter(tmp_path / "x", seed=8)
    assert await digest_of(registry, "x") == entry.digest
    with pytest.raises(AdapterError, match=r"have changed .* PUT it again"):
        await after_eviction()
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(AdapterError, match="its folder cannot be read: No such file"):
        await after_eviction()


async def test_a_source_may_be_a_hub_id(registry, tmp_path, monkeypatch):
    cached = tmp_path / "hub" / "models--team--voice"
    (cached / "refs").mkdir(parents=True)
    digests = {}
    for seed, revision in enumerate(["main", "v2"]):
        (cached / "refs" / revision).write_text(str(seed) * 40)
        folder = write_adapter(cached / "snapshots" / (str(seed) * 40), seed)
        digests[revision] = read_adapter(folder).digest
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (await registry.put("x", "team/voice")).digest == digests["main"]
    assert (await registry.put("x", "team/voice@v2")).digest == digests["v2"]
    with pytest.raises(AdapterError, match="could not be fetched from the hub"):
        await registry.put("x", "team/absent")


async def test_a_blend_is_cached_by_content_and_follows_its_parts(registry, runner, directory):
    runner.size_bytes = 1
    first = await digest_of(registry, {"a": 0.5, "b": 1})
    assert runner.adapters[first].rank == 4
    loads = registry.stats.loads
    assert await digest_of(registry, {"b": 1.0, "a": 0.5}) == first
    assert registry.stats.loads == loads
    swapped = await digest_of(registry, {"a": 1, "b": 0.5})
    write_adapter(directory / "b", seed=9)
    assert len({first, swapped, await digest_of(registry, {"a": 0.5, "b": 1})}) == 3


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "1 to 4 adapters, not 0"),
        (dict.fromkeys("abcde", 0.2), "1 to 4 adapters, not 5"),
        ({"a": float("nan")}, "must be finite"),
        ({"a": 1e300}, "must be finite"),
        ({"a": 3e38}, "NaN or infinite"),
        ({"a": 1e36, "b": 1e36}, "would overflow"),
        ({"a": 1, "b": -1e12}, "would overflow"),
        ({"c": 1, "d": 1}, "different tokenizers or chat templates"),
    ],
)
async def test_a_blend_that_cannot_be_made_is_refused(registry, directory, weights, cause):
    for name in "cd":
        (directory / name / "chat_template.jinja").write_text(name)
        make_still(directory / name)
    with pytest.raises(BadRequestError, match=cause) as caught:
        await digest_of(registry, weights)
    assert caught.value.param == "adapter"


async def test_a_folder_whose_new_files_were_refused_says_so_until_it_is_mended(
    registry, directory
):
    async def refusals():
        await digest_of(registry, "a")
        return [entry.refusal for entry in await registry.entries() if entry.refusal]

    assert await refusals() == []
    truncate(write_adapter(directory / "a", seed=9) / "adapter_model.safetensors")
    [refusal] = await refusals()
    assert "truncated" in refusal and registry.num_refused_folders == 1
    write_adapter(directory / "a", seed=9)
    assert (await refusals(), registry.num_refused_folders) == ([], 0)


async def test_with_no_store_an_upload_outlasts_its_eviction(registry, tmp_path):
    async def chunks():
        yield tar_of(write_adapter(tmp_path / "x", seed=7))

    entry = await registry.upload("x", chunks())
    for name in "ab":
        await digest_of(registry, name)
    assert not registry.is_loaded(entry.digest)
    assert await digest_of(registry, "x") == entry.digest
    await registry.stop()
