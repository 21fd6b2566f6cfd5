"""Lets one registry of adapters serve all of the service's models."""

from collections.abc import Mapping
from dataclasses import replace

from cachetools import LRUCache

from tokenline.catalog import KINDS, ModelTask, wrong_task
from tokenline.contract import Adapter, AdapterHost, LoadedAdapter
from tokenline.errors import AdapterError, shown

MAX_REMEMBERED_ADAPTERS = 10_000

Refusals = dict[ModelTask, str]  # why an adapter does not fit, for each model that refused it


class AdapterHosts:
    """An `AdapterHost` that gives an adapter to each model that it fits."""

    def __init__(self, hosts: Mapping[ModelTask, AdapterHost]) -> None:
        """The first host that takes an adapter gives its vocabulary size."""
        self._hosts = hosts
        self._loaded: dict[str, Refusals] = {}  # by digest
        # An adapter that has been evicted is still listed under the model that it fits.
        self._unloaded: LRUCache[str, Refusals] = LRUCache(MAX_REMEMBERED_ADAPTERS)

    async def load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        loaded: dict[ModelTask, LoadedAdapter] = {}
        refusals: Refusals = {}
        for task, host in self._hosts.items():
            try:
                loaded[task] = await host.load_adapter(adapter)
            except AdapterError as error:
                if len(self._hosts) == 1:
                    raise
                refusals[task] = error.message
            except BaseException:
                for holder in loaded:
                    await self._hosts[holder].unload_adapter(adapter.digest)
                raise
        if not loaded:
            reasons = (f"for the {KINDS[task]}, {reason}" for task, reason in refusals.items())
            raise AdapterError(f"it fits no served model: {'; '.join(reasons)}")
        self._loaded[adapter.digest] = refusals
        first = next(iter(loaded.values()))
        return replace(first, size_bytes=sum(each.size_bytes for each in loaded.values()))

    async def unload_adapter(self, digest: str) -> None:
        self._unloaded[digest] = self._loaded.pop(digest, {})
        for task in self.tasks_of(digest):
            await self._hosts[task].unload_adapter(digest)

    def tasks_of(self, digest: str | None) -> list[ModelTask]:
        """The tasks of the models that an adapter fits; all of them until it is first loaded."""
        refusals = self._loaded.get(digest or "", self._unloaded.get(digest or "", {}))
        return [task for task in self._hosts if task not in refusals]

    def check_fits(self, digest: str, task: ModelTask, name: object) -> None:
        """Refuse a request for a loaded adapter that belongs to another model."""
        if reason := self._loaded[digest].get(task):
            owner = KINDS[self.tasks_of(digest)[0]]
            raise wrong_task(
                f"adapter {shown(name)} is for the {owner}, and not the {KINDS[task]}: {reason}"
            )
