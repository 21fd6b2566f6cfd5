"""The listing of models in Anthropic's shape, which comes in pages."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from tokenline.errors import BadRequestError, shown


class Paging(BaseModel):
    """The query of a listing. Only requests with an `anthropic-version` header get pages."""

    limit: int = Field(20, ge=1)
    after_id: str | None = None
    before_id: str | None = None


def model_info(name: str, created: int, context: int) -> dict[str, Any]:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


def page(models: Sequence[dict[str, Any]], paging: Paging) -> dict[str, Any]:
    names = [model["id"] for model in models]
    start = 0 if paging.after_id is None else _index_of(names, paging.after_id, "after_id") + 1
    if paging.before_id is None:
        rest = models[start:]
        data = rest[: paging.limit]
    else:
        rest = models[start : _index_of(names, paging.before_id, "before_id")]
        data = rest[-paging.limit :]
    return {
        "data": data,
        "has_more": len(data) < len(rest),
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
    }


def _index_of(names: list[str], name: str, param: str) -> int:
    if name not in names:
        raise BadRequestError(f"{param}: {shown(name)} is not in the list", param=param)
    return names.index(name)
