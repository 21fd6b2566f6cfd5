"""Finds a model's GGUF files by their names, in a folder or in a repository on the hub."""

import re
from collections.abc import Collection

from tokenline.errors import shown

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-_./])imatrix\.gguf$", re.I)
_QUANTIZATION_TAG = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d|B?F16|F32|MXFP4)\w*(?=[-.]|$)", re.I)
_MAX_LISTED = 30


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str, names: Collection[str]) -> list[str]:
    """Return all parts of the GGUF that `name` belongs to, or raise `LookupError` for a gap."""
    if not (part := _PART.fullmatch(name)) or not int(part["count"]):
        return [name]
    count = int(part["count"])
    parts = [f"{part['stem']}-{i:05}-of-{count:05}{part['suffix']}" for i in range(1, count + 1)]
    if missing := sorted(set(parts) - set(names)):
        raise LookupError(f"it has {count} parts, and {missing[0]} is missing")
    return parts


def pick(names: Collection[str], tag: str | None) -> list[str]:
    """Return the parts of the model that `tag` names, or of the only one. Else `LookupError`."""
    files = sorted(filter(is_gguf, names))
    files = [name for name in files if not _NOT_A_MODEL.search(name)] or files
    models = {_stem(name): name for name in files}
    if not models:
        raise LookupError("it has no GGUF files")
    found = _matches(models, tag) if tag else list(models)
    if len(found) == 1:
        return parts_of(models[found[0]], names)
    if not found:
        raise LookupError(f"it has no GGUF named {shown(tag)}, but {_choices(models)}")
    raise LookupError(f"it has {len(found)} GGUF models; add one of {_choices(found)} to its name")


def _stem(name: str) -> str:
    """Return a file's name without its suffix and its part number."""
    part = _PART.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def _matches(stems: Collection[str], tag: str) -> list[str]:
    """Return the stems that match `tag` most closely.

    Q4_K does not match Q4_K_M, nor F16 BF16. Q4_K_M matches UD-Q4_K_M only if nothing else does.
    """
    wanted = re.escape(_stem(tag) if is_gguf(tag) else tag)
    for start in ("^", "/", "(?<!UD)[-_.]", "-"):
        if found := [stem for stem in stems if re.search(f"{start}{wanted}$", stem, re.I)]:
            return found
    return [stem for stem in stems if re.search(f"(^|[-_./]){wanted}[-./]", stem, re.I)]


def _choices(stems: Collection[str]) -> str:
    """List, for an error message, the shortest tag that picks each model."""
    tags = []
    for stem in list(stems)[:_MAX_LISTED]:
        kind = _QUANTIZATION_TAG.search(stem.rpartition("/")[2])
        tags.append(kind[0] if kind and _matches(stems, kind[0]) == [stem] else stem)
    listed = ", ".join(f":{tag}" for tag in tags)
    return f"{listed}, ..." if len(stems) > _MAX_LISTED else listed
