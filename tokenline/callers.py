"""Who sent a request, and what they may do."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tokenline.errors import ForbiddenError, NotFoundError, shown


@dataclass(frozen=True, kw_only=True)
class Caller:
    """The holder of a key: a tenant, the operator, or anyone if the service needs no key."""

    id: str  # owns streams and stored responses; a tenant keeps its id when its key is replaced
    tenant: str | None = None
    usable_adapters: Sequence[str] = ("*",)  # glob patterns
    own_adapters: Sequence[str] = ()  # glob patterns for those that it may also change
    may_push_templates: bool = False  # applies only to tenants
    weight: float = 1.0
    max_sequences: int | None = None  # running and waiting together
    tokens_per_minute: int | None = None

    def may_use(self, adapter_name: str) -> bool:
        """Return whether the caller may use an adapter. The name has no `@version`."""
        return _matches(adapter_name, self.usable_adapters)

    def may_change(self, adapter_name: str) -> bool:
        return self.may_use(adapter_name) and _matches(adapter_name, self.own_adapters)

    def check_change(self, adapter_name: str) -> None:
        """Raise unless the caller may change the adapter. Other tenants' ones give a 404."""
        if not self.may_use(adapter_name):
            raise NotFoundError(f"there is no adapter named {shown(adapter_name)}", param="adapter")
        if not self.may_change(adapter_name):
            raise ForbiddenError(f"this key may not change the adapter {shown(adapter_name)}")


ANYONE = Caller(id="anyone")
API_KEY_HOLDER = Caller(id="api-key")
ADMIN = Caller(id="admin-key", own_adapters=("*",))
# Someone with no key, at a route that needs none, on a service that has tenants.
STRANGER = Caller(id="stranger", usable_adapters=())

# For code that has no request at hand: the log, and BentoML's hook for metrics.
CURRENT_CALLER = ContextVar("caller", default=ANYONE)


def _matches(adapter_name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(adapter_name, pattern) for pattern in patterns)
