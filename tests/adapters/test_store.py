"""Replicas that share a store in a folder. tests/shipping/test_store.py has a real S3 server."""

import asyncio
import json
import logging
import os
import shutil

import pytest
from obstore.store import LocalStore

from adapters import object_stores, release_log
from adapters.registry import AdapterRegistry
from adapters.releases import ChangeContext
from adapters.store import AdapterStore, StoreError
from tests.adapters.test_registry import FILES, Books, digest_of, until
from tests.support.adapters import read_adapter, tar_of, write_adapter
from tokenline.errors import AdapterError, NotFoundError, PreconditionError, StartupError

pytestmark = pytest.mark.quick


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def folders(tmp_path):
    return [str(write_adapter(tmp_path / str(seed), seed)) for seed in range(8)]


@pytest.fixture
async def replica(store, monkeypatch):
    """Starts one more."""
    monkeypatch.setattr(release_log, "POLL_SECONDS", 0.02)
    running = []

    async def start(place=store, **sources):
        running.append(AdapterRegistry(Books(), sources, None, 20 * FILES, store=str(place)))
        await running[-1].start()
        return running[-1]

    yield start
    for registry in running:
        await registry.stop()


async def version_of(registry, choice):
    async with registry.use(choice) as used:
        return used.version


def knows(registry, name, traffic):
    return lambda: registry._release_log.get(name).traffic == traffic


async def test_a_restart_finds_every_version_with_no_source_left(replica, folders, monkeypatch):
    monkeypatch.setattr(release_log, "SNAPSHOT_EVERY", 3)
    first, name = await replica(), "客服 @%?#"
    digests = [(await first.put(name, folder)).digest for folder in folders[:4]]
    release = await first.set_traffic(name, {1: 12.5, 4: 87.5})
    blend = await digest_of(first, {f"{name}@1": 1, f"{name}@2": 1})
    for folder in folders:
        shutil.rmtree(folder)
    second = await replica()
    assert await second.release(name) == release
    assert [await digest_of(second, f"{name}@{n}") for n in (1, 2, 3, 4)] == digests
    assert await digest_of(second, {f"{name}@2": 1, f"{name}@1": 1}) == blend


async def test_a_snapshot_gives_the_same_state_as_the_log(replica, folders, store, monkeypatch):
    monkeypatch.setattr(release_log, "SNAPSHOT_EVERY", 3)
    first = await replica()
    for folder in folders[:3]:
        await first.put("x", folder)
    await until((store / "snapshot.json").exists)
    release = await first.set_traffic("x", {2: 100})
    assert await (await replica()).release("x") == release
    (store / "snapshot.json").unlink()
    assert await (await replica()).release("x") == release


async def test_layout_1_is_as_documented(replica, folders, store):
    """A store outlives releases, so neither its files nor a digest may change."""
    await (await replica()).put("x", folders[0], ChangeContext(by="me"))
    digest = "853bb49b6f979fc55d7d8f8a156751ef5ed3f555d386835517f2124ab8b49de9"
    files = {path.relative_to(store).as_posix() for path in store.rglob("*.*")}
    assert files == {"layout.json", "changes/000000000001.json", f"content/{digest}.tar"}
    change = json.loads((store / "changes/000000000001.json").read_text())
    assert change.pop("id") and change.pop("time") and change["version"].pop("created")
    assert change == {
        "name": "x",
        "kind": "push",
        "version": {"number": 1, "digest": digest, "rank": 2},
        "traffic": {"1": 100},
        "by": "me",
    }
    (store / "layout.json").write_text('{"layout": 2}')
    with pytest.raises(StartupError, match="has layout 2, and this release reads 1"):
        await replica()


async def test_a_push_to_a_folder_is_on_the_disk_before_it_is_acknowledged(
    replica, folders, store, monkeypatch
):
    registry, synced = await replica(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    digest = (await registry.put("x", folders[0])).digest
    content, entry = store / f"content/{digest}.tar", store / "changes/000000000001.json"
    inodes = [path.stat().st_ino for path in (content, content.parent, entry, entry.parent)]
    assert synced[:2] + synced[-2:] == inodes


async def test_a_store_that_cannot_be_used_stops_the_start(replica, folders):
    for place, cause in [("ftp://x/y", "'ftp' is not"), (f"{folders[0]}/adapter_config.json", "")]:
        with pytest.raises(StartupError, match=f"TOKENLINE_ADAPTER_STORE: {cause}"):
            await replica(place)


async def test_racing_pushes_each_get_a_number_of_their_own(replica, folders):
    replicas = [await replica() for _ in range(4)]
    entries = await asyncio.gather(*map(lambda r, f: r.put("x", f), replicas * 2, folders))
    assert sorted(entry.version for entry in entries) == [*range(1, 9)]
    for registry in replicas:
        await until(knows(registry, "x", {8: 100}))
        for entry in entries:
            assert await digest_of(registry, f"x@{entry.version}") == entry.digest


async def test_of_racing_pushes_with_one_etag_only_one_wins(replica, folders):
    replicas = [await replica() for _ in range(4)]
    terms = ChangeContext(if_match=(await replicas[0].put("x", folders[7])).etag)
    for registry in replicas:
        await until(knows(registry, "x", {1: 100}))
    pushes = map(lambda r, f: r.put("x", f, terms, activate=False), replicas, folders)
    results = await asyncio.gather(*pushes, return_exceptions=True)
    assert sum(isinstance(result, PreconditionError) for result in results) == 3
    assert [*(await (await replica()).release("x")).versions] == [1, 2]


async def test_a_write_whose_answer_was_lost_counts_once(replica, folders, monkeypatch):
    registry, create = await replica(), AdapterStore._create

    async def twice(self, key, data):
        await create(self, key, data)
        return await create(self, key, data)

    monkeypatch.setattr(AdapterStore, "_create", twice)
    entry = await registry.put("x", folders[0], ChangeContext(if_none_match="*"))
    assert (entry.version, entry.etag) == (1, '"r1"')


async def test_a_store_that_ignores_conditions_or_lost_its_log_takes_no_change(
    replica, folders, store, monkeypatch
):
    registry, put = await replica(), AdapterStore._put
    with monkeypatch.context() as patch, pytest.raises(StoreError) as caught:
        patch.setattr(AdapterStore, "_put", lambda *arguments, **_: put(*arguments, overwrite=True))
        await registry.put("x", folders[0])
    assert "ignores conditional writes" in caught.value.detail
    await registry.put("x", folders[0])
    shutil.rmtree(store / "changes")
    with pytest.raises(StoreError):
        await registry.put("x", folders[1])
    assert await version_of(registry, "x") == 1


async def test_each_replica_logs_a_change_and_loads_ahead_what_it_serves(replica, folders, caplog):
    first, second = await replica(), await replica()
    old = (await first.put("x", folders[0])).digest
    await until(knows(second, "x", {1: 100}))
    await digest_of(second, "x")
    with caplog.at_level(logging.INFO, "tokenline"):
        new = (await first.put("x", folders[1], ChangeContext(by="acme"))).digest
        await until(lambda: second.is_loaded(new) and not second.is_loaded(old))
    line = f"change=2 push adapter='x' version=2 digest={new} traffic=2:100 by='acme'"
    assert caplog.messages.count(line) == 2
    await first.remove("x")
    await until(lambda: not second.is_loaded(new))
    with pytest.raises(NotFoundError):
        await digest_of(second, "x")


async def test_a_name_goes_on_serving_until_its_new_weights_can_be_fetched(
    replica, folders, monkeypatch
):
    async def fail(*_):
        raise StoreError("refused")

    first, second = await replica(x=folders[0]), await replica(x=folders[0])
    with monkeypatch.context() as patch:
        patch.setattr(AdapterStore, "read_content", fail)
        await first.put("x", folders[1])
        await until(knows(second, "x", {2: 100}))
        patch.setattr(AdapterStore, "read_change", fail)
        await until(lambda: second.is_store_up is False)
        assert await version_of(second, "x") == 1
        for refused in (version_of(second, "x@2"), second.put("x", folders[2])):
            with pytest.raises(StoreError):
                await refused
    await until(lambda: second.is_store_up)
    assert await version_of(second, "x") == 2


async def test_stored_files_that_are_not_the_version_are_never_served(replica, folders, store):
    digest = (await (await replica()).put("x", folders[0])).digest
    (store / "content" / f"{digest}.tar").write_bytes(tar_of(folders[1]))
    second = await replica()
    with pytest.raises(AdapterError, match="do not match its digest"):
        await digest_of(second, "x")
    assert (await second.put("x", folders[0])).version == 1
    assert await digest_of(await replica(), "x") == digest


async def test_the_settings_adapter_is_a_version_once_and_undoes_no_push(replica, folders):
    first, _ = await asyncio.gather(replica(x=folders[0]), replica(x=folders[0]))
    assert (await first.put("x", folders[1])).version == 2
    assert await version_of(await replica(x=folders[0]), "x") == 2
    assert await version_of(await replica(x=folders[2]), "x") == 3


async def test_a_source_may_be_a_prefix_or_a_tar_in_a_bucket(replica, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "bucket" / "run")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("x")
    (folder.parent / "run.tar").write_bytes(tar_of(folder))
    monkeypatch.setattr(object_stores, "open_url", lambda url: LocalStore(tmp_path / url[5:]))
    registry = await replica()
    for source in ("s3://bucket/run", "s3://bucket/run.tar"):
        assert (await registry.put("x", source)).digest == read_adapter(folder).digest
    for source, cause in [("s3://bucket/no.tar", "does not exist"), ("ftp://x/y", "scheme")]:
        with pytest.raises(AdapterError, match=cause):
            await registry.put("x", source)
