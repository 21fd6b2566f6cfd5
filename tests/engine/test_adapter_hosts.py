"""One registry of adapters over several models."""

from types import SimpleNamespace

import pytest

from tokenline.contract import LoadedAdapter
from tokenline.engine.adapter_hosts import AdapterHosts
from tokenline.errors import AdapterError, BadRequestError, UnavailableError


class Host:
    """Takes the adapters whose digest holds its letter."""

    def __init__(self, letter):
        self.letter, self.held, self.is_up = letter, set(), True

    async def load_adapter(self, adapter):
        if not self.is_up:
            raise UnavailableError("down")
        if self.letter not in adapter.digest:
            raise AdapterError(f"no {self.letter}")
        self.held.add(adapter.digest)
        return LoadedAdapter(size_bytes=10, vocab_size=ord(self.letter))

    async def unload_adapter(self, digest):
        self.held.remove(digest)


@pytest.fixture
def models():
    return {"generate": Host("g"), "embed": Host("e"), "rerank": Host("r")}


async def test_an_adapter_is_held_by_each_model_that_it_fits(models):
    hosts = AdapterHosts(models)
    loaded = await hosts.load_adapter(SimpleNamespace(digest="er"))
    assert (loaded.size_bytes, loaded.vocab_size) == (20, ord("e"))
    hosts.check_fits("er", "rerank", "mine")
    with pytest.raises(BadRequestError, match=r"'mine' is for the embedding model.*no g"):
        hosts.check_fits("er", "generate", "mine")

    await hosts.unload_adapter("er")
    assert not any(model.held for model in models.values())
    assert hosts.tasks_of("er") == ["embed", "rerank"]


async def test_one_that_fits_none_is_refused_with_every_reason(models):
    with pytest.raises(AdapterError, match=r"language model, no g; .* rerank model, no r"):
        await AdapterHosts(models).load_adapter(SimpleNamespace(digest="x"))


async def test_a_load_that_fails_midway_leaves_nothing_behind(models):
    models["rerank"].is_up = False
    with pytest.raises(UnavailableError):
        await AdapterHosts(models).load_adapter(SimpleNamespace(digest="ge"))
    assert not any(model.held for model in models.values())
