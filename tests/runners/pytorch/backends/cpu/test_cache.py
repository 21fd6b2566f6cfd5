import shutil
from pathlib import Path

import numpy as np
import pytest

from runners.pytorch.backends.cpu import cache
from runners.pytorch.backends.cpu.native import address_of, words


def answer(address):
    words(address)[0] = 42


def was_cached():
    """Compile as a new process would, and check the result."""
    native, out = cache.compiled.__wrapped__(answer), np.zeros(1, np.int64)
    native.ctypes(address_of(out))
    assert out[0] == 42
    return native.cache_hits == 1


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_read_only_cache_is_used(monkeypatch):
    assert not was_cached()

    def refuse(*_, **__):  # permissions would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(Path, "mkdir", refuse)
    assert was_cached()


def test_a_cache_that_cannot_be_written_costs_a_compile_and_one_warning(folder, caplog):
    folder.write_text("a file where the folder should be")
    assert [was_cached(), was_cached()] == [False, False]
    assert caplog.text.count("cannot be cached") == 1


def test_a_damaged_file_is_replaced(folder):
    was_cached()
    (file,) = folder.rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-9])
    assert [was_cached(), was_cached()] == [False, True]


def test_a_change_to_any_source_file_makes_a_new_entry(tmp_path, monkeypatch):
    was_cached()
    sources = shutil.copytree(cache.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(cache, "FINGERPRINT", cache.fingerprint(sources))
    assert was_cached()
    with (sources / "tables.py").open("a") as file:
        file.write("BLOCK_ROWS = 48\n")
    monkeypatch.setattr(cache, "FINGERPRINT", cache.fingerprint(sources))
    assert not was_cached()
