"""Unions of a body's objects that are told apart by a field, with errors that name a plain path."""

from collections.abc import Mapping
from typing import Any

from pydantic import Discriminator, Tag

_MARK = "\0"


def tag(name: str) -> Tag:
    """Pydantic puts a member's tag in the path of an error. The mark lets us take it out."""
    return Tag(_MARK + name)


def marked(name: object) -> str:
    """What a discriminator returns to choose the member with `tag(name)`."""
    return _MARK + name if isinstance(name, str) else ""


def by_type(expected: str, default: str | None = None) -> Discriminator:
    """Chooses an object by its `type`, a string as "string", and a list as "list"."""

    def kind(value: Any) -> str:
        if isinstance(value, dict):
            return marked(value.get("type") or default)
        if isinstance(value, list):
            return marked("list")
        return marked("string") if isinstance(value, str) else ""

    return Discriminator(
        kind, custom_error_type="wrong_kind", custom_error_message=f"should be {expected}"
    )


def without_tags(problem: Mapping[str, Any]) -> Mapping[str, Any]:
    """One of pydantic's errors, with a path that exists in the body."""
    return {**problem, "loc": [part for part in problem["loc"] if not str(part).startswith(_MARK)]}
