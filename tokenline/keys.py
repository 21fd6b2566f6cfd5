"""The keys file: tenants, the digests of their keys, and what each may do."""

import asyncio
import hashlib
import json
import logging
import time
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from tokenline.callers import Caller
from tokenline.errors import StartupError, first_line, shown

VERSION = 1
TENANT_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
NAME_RULE = "1 to 64 letters, digits, dots, dashes and underscores, starting with a letter or digit"
CHECK_SECONDS = 0.25
MAX_FILE_BYTES = 8 << 20

logger = logging.getLogger("tokenline")
_reader = ThreadPoolExecutor(1, "keys-file")  # the shared threads may all be reading adapters


class KeysFileError(Exception):
    """Why a keys file cannot be used. The message never repeats a value, which may be a key."""


def _one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Digest = Annotated[
    str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^\s*[0-9a-fA-F]{64}\s*$")
]
Patterns = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_one_or_more)]


class Tenant(BaseModel):
    """One `[tenants.NAME]` table."""

    model_config = ConfigDict(extra="forbid", strict=True)

    key_sha256: Annotated[list[Digest], BeforeValidator(_one_or_more)]
    adapters: Patterns = []
    may_push: bool | Patterns = False
    may_push_templates: bool = False
    weight: float = Field(1.0, ge=0.001, le=1000)
    max_sequences: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1)


class _Contents(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: int = Field(VERSION, ge=VERSION, le=VERSION)
    tenants: dict[Annotated[str, Field(pattern=TENANT_NAME)], Tenant] = {}


def key_digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def decode(content: bytes) -> str:
    """Decode the file. Editors on Windows may add a byte order mark, or save as UTF-16."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise KeysFileError(f"it is not UTF-8: see byte {error.start}") from None


def parse_tenants(text: str) -> dict[str, Tenant]:
    try:
        tenants = _Contents.model_validate(tomllib.loads(text)).tenants
    except ValidationError as error:
        raise KeysFileError(_explain(error)) from None
    except (ValueError, RecursionError) as error:
        raise KeysFileError(f"it is not valid TOML: {first_line(error)}") from None
    owners: dict[str, str] = {}
    for name, tenant in tenants.items():
        for digest in tenant.key_sha256:
            if owners.setdefault(digest, name) != name:
                raise KeysFileError(f"the tenants {owners[digest]} and {name} have the same key")
    return tenants


def _explain(error: ValidationError) -> str:
    # A misspelt name is also reported as a missing one, which says less.
    problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = shown(".".join(map(str, problem["loc"][:3])).removesuffix(".[key]"))
    if problem["type"] == "extra_forbidden":
        fields = (Tenant if len(problem["loc"]) > 1 else _Contents).model_fields
        return f"{place} is not a field; the fields there are {', '.join(fields)}"
    if problem["type"] != "string_pattern_mismatch":
        return f"{place}: {problem['msg']}"
    if problem["loc"][-1] == "[key]":
        return f"{place}: a tenant's name must be {NAME_RULE}"
    return f"{place} must be a key's SHA-256, as 64 hexadecimal digits"


def _callers_by_digest(tenants: dict[str, Tenant]) -> dict[str, Caller]:
    num_tenants_by_pattern = Counter(
        pattern for each in tenants.values() for pattern in set(each.adapters)
    )
    callers = {}
    for name, tenant in tenants.items():
        own_adapters = tenant.may_push or []
        if own_adapters is True:  # what another tenant lists too is shared, and so is nobody's own
            own_adapters = [
                pattern for pattern in tenant.adapters if num_tenants_by_pattern[pattern] == 1
            ]
        caller = Caller(
            id=f"tenant:{name}",
            tenant=name,
            usable_adapters=tuple(tenant.adapters),
            own_adapters=tuple(own_adapters),
            may_push_templates=tenant.may_push_templates,
            weight=tenant.weight,
            max_sequences=tenant.max_sequences,
            tokens_per_minute=tenant.tokens_per_minute,
        )
        callers.update(dict.fromkeys(tenant.key_sha256, caller))
    return callers


class KeysFile:
    """Finds tenants by their keys, and reloads the file when it changes.

    A bad edit is logged, and leaves the tenants as they were.
    """

    def __init__(self, path: Path) -> None:
        self.is_refused = False  # the file has a bad edit, so older keys are in force
        self._path = path
        self._text: str | None = None
        self._callers: dict[str, Caller] = {}
        self._last_problem: str | None = None
        self._checked_at = time.monotonic()
        self._checking = asyncio.Lock()
        try:
            self._load()
        except KeysFileError as error:
            raise StartupError(f"TOKENLINE_KEYS_FILE={shown(str(path), 200)}: {error}") from None

    def find(self, key: bytes) -> Caller | None:
        """Return the key's tenant. The look-up is by digest, so its timing reveals no key."""
        return self._callers.get(key_digest(key)) if key else None

    async def refresh(self) -> None:
        """Reload the file if the last check is more than `CHECK_SECONDS` ago."""
        async with self._checking:
            if time.monotonic() - self._checked_at >= CHECK_SECONDS:
                await asyncio.get_running_loop().run_in_executor(_reader, self._check)

    def _check(self) -> None:
        """Reload, and log each new problem once."""
        try:
            self._load()
        except KeysFileError as error:
            self.is_refused = True
            if str(error) != self._last_problem:
                logger.error("TOKENLINE_KEYS_FILE is refused, and the old keys stay: %s", error)
            self._last_problem = str(error)
        self._checked_at = time.monotonic()

    def _load(self) -> None:
        try:
            with self._path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise KeysFileError(f"it cannot be read: {error.strerror}") from None
        if len(content) > MAX_FILE_BYTES:
            raise KeysFileError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        text = decode(content)
        if self._callers and not text.strip():  # as it is for a moment while an editor saves
            raise KeysFileError(f"it is empty; to remove every tenant, leave `version = {VERSION}`")
        if text != self._text:  # not the size and mtime, which a quick edit may keep
            tenants = parse_tenants(text)
            self._callers, self._text = _callers_by_digest(tenants), text
            logger.info("Read %d tenants from TOKENLINE_KEYS_FILE.", len(tenants))
        self.is_refused, self._last_problem = False, None
