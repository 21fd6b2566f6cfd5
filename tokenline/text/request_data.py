"""Walks the JSON data of a request, which may hold any string at any depth."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenline.errors import BadRequestError

_MAX_DEPTH = 128


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return JSON data with `change` applied to each string, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return (
        [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
    )


def check_data(value: Any, param: str, depth: int = 0) -> None:
    """Refuse what a tokenizer or a template would crash on: deep nesting and lone surrogates."""
    if depth > _MAX_DEPTH:
        raise BadRequestError(f"{param} is nested more than {_MAX_DEPTH} deep", param=param)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            message = f"{param} holds U+{ord(value[error.start]):04X}, half of a surrogate pair"
            raise BadRequestError(message, param=param) from None
    elif isinstance(value, Mapping | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            check_data(item, param, depth + 1)
