"""LoRA adapters: reading peft's folders, keeping versions, and loading the ones in use.

`registry.py` is the way in. The other modules fall into four groups:

- peft's format: `config`, `tensors`, `assemble`, `folder`, `archive` and `blend`;
- names: `resolver` for requests, `watched` for the adapter directory, and `versions` for pushes,
  with `releases`, `release_log` and `version_files`;
- memory: `cache` and `loader`;
- storage: `sources`, `store`, `object_stores` and `disk`.

The message of an `AdapterError` starts with "its" or "it". `loader.naming_adapter` puts the
adapter's name in front.
"""
