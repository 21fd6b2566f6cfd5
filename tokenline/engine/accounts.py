"""What each tenant has used, by adapter, and its limit on tokens per minute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic, time

from tokenline.callers import Caller
from tokenline.errors import OverloadedError

MAX_ROWS = 10_000  # for one tenant, which can make up any number of blends
OTHER_ADAPTERS = "(other)"


@dataclass
class Totals:
    """What one tenant has used of one adapter."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass
class _Claim:
    """The tokens that the latest request has asked for.

    The prompts of one list count as one prompt, or a long list could never be served.
    """

    request_id: str = ""
    spent_before: float = 0.0
    num_tokens: int = 0


class TokenBucket:
    """Enforces `tokens_per_minute`. It holds a minute's tokens, and a reply may overdraw it."""

    def __init__(self) -> None:
        self.tokens_per_minute: int | None = None
        self._spent = 0.0  # what the bucket lacks
        self._latest = _Claim()
        self._updated = monotonic()

    def check(self, request_id: str, num_tokens: int) -> None:
        """Refuse unless that many are left. A prompt over the limit needs a full bucket."""
        if (limit := self.tokens_per_minute) is None:
            return
        self.spend(0)  # refills the bucket
        if request_id != self._latest.request_id:
            self._latest = _Claim(request_id, spent_before=self._spent)
        claim = self._latest
        claim.num_tokens += num_tokens
        num_wanted = min(max(claim.num_tokens, 1), limit)
        if (num_lacking := claim.spent_before + num_wanted - limit) > 0:
            seconds = math.ceil(num_lacking * 60 / limit)
            error = OverloadedError(
                f"this key may use {limit} tokens a minute (tokens_per_minute); "
                f"try again in {seconds} s",
                code="token_limit",
            )
            error.retry_after_seconds = seconds
            raise error

    def spend(self, num_tokens: int) -> None:
        if (limit := self.tokens_per_minute) is not None:
            now = monotonic()
            refilled = (now - self._updated) * limit / 60
            self._spent = max(max(self._spent - refilled, 0) + num_tokens, 0)
            self._updated = now


class Accounts:
    """Each tenant's usage and token bucket, since this process started.

    An edit of the keys file leaves them as they are.
    """

    def __init__(self) -> None:
        self.since = int(time())
        self.totals: dict[str | None, dict[str | None, Totals]] = {}  # by tenant, then by adapter
        self._buckets: dict[str, TokenBucket] = {}

    def token_bucket(self, caller: Caller) -> TokenBucket:
        bucket = self._buckets.setdefault(caller.id, TokenBucket())
        bucket.tokens_per_minute = caller.tokens_per_minute
        return bucket

    def totals_for(self, caller: Caller, adapter: str | Mapping[str, float] | None) -> Totals:
        name = "+".join(sorted(adapter)) if isinstance(adapter, Mapping) else adapter
        rows = self.totals.setdefault(caller.tenant, {})
        if name not in rows and len(rows) >= MAX_ROWS:
            name = OTHER_ADAPTERS
        return rows.setdefault(name, Totals())
