"""`GET /v1/usage`: requests and tokens, by tenant and adapter."""

from dataclasses import asdict

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tokenline.api.exchange import CurrentExchange
from tokenline.callers import ADMIN

router = APIRouter(tags=["tenants"])


class UsageRow(BaseModel):
    """What one tenant has used of one adapter."""

    tenant: str | None = Field(description="Null for the keys that are no tenant's.")
    adapter: str | None = Field(description="Null for the base model; `a+b` for a blend.")
    requests: int
    prompt_tokens: int
    cached_tokens: int = Field(description="Those of the prompt tokens that were in the cache.")
    completion_tokens: int


class UsageList(BaseModel):
    """The counts of one replica."""

    since: int = Field(description="When this replica began to count, in Unix seconds.")
    data: list[UsageRow]


@router.get("/v1/usage")
async def usage(exchange: CurrentExchange) -> UsageList:
    """The caller's own use. The admin key sees every tenant's."""
    accounts, caller = exchange.engine.accounts, exchange.caller
    rows = [
        UsageRow(tenant=tenant, adapter=adapter, **asdict(totals))
        for tenant, by_adapter in accounts.totals.items()
        if tenant == caller.tenant or caller == ADMIN
        for adapter, totals in by_adapter.items()
    ]
    rows.sort(key=lambda row: (row.tenant or "", row.adapter or ""))
    return UsageList(since=accounts.since, data=rows)
