"""Who may call what: origins and keys. A route needs the key unless it is listed as open."""

import hashlib
import hmac
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers

from tokenline.api import playground
from tokenline.callers import ADMIN, ANYONE, API_KEY_HOLDER, STRANGER, Caller
from tokenline.errors import ForbiddenError, UnauthorizedError, shown
from tokenline.keys import KeysFile
from tokenline.settings import Settings

PROBES = {"/readyz", "/livez", "/health", "/healthz"}
_DOCS = {"/docs", "/docs.json", "/openapi.json", "/schema.json"}
_VLLM_ADAPTER_ROUTES = {"/v1/load_lora_adapter", "/v1/unload_lora_adapter"}


def is_listed_origin(headers: Headers, settings: Settings) -> bool:
    origin = headers.get("origin")
    return origin is not None and not {"*", origin.lower()}.isdisjoint(settings.allowed_origins)


def check_origin(headers: Headers, settings: Settings) -> None:
    """Refuse a request from another site's page, unless that site is listed.

    Any body is read as JSON, so a browser would post here from any page without asking.
    """
    origin = headers.get("origin")
    if origin is None or is_listed_origin(headers, settings):
        return
    hosts = [headers.get("host", ""), *headers.get("x-forwarded-host", "").split(",")]
    scheme = origin.partition("://")[0]
    address = _host_and_port(origin)
    if address is None or all(address != _host_and_port(f"{scheme}://{h.strip()}") for h in hosts):
        raise ForbiddenError(
            f"pages from {shown(origin)} may not call this service (TOKENLINE_ALLOWED_ORIGINS)",
            code="origin_not_allowed",
        )


def is_open(path: str) -> bool:
    return path in PROBES or path == "/metrics" or path in _DOCS or path in playground.PATHS


def check_key(
    method: str, path: str, headers: Headers, settings: Settings, keys: KeysFile | None
) -> Caller:
    """Return the caller, or refuse. The routes check which adapters a tenant may change."""
    caller = _identify(headers, settings, keys)
    if is_open(path):
        return caller or (STRANGER if keys else ANYONE)
    if caller is None and (settings.api_key or keys):
        raise UnauthorizedError("a valid key is needed, as `Authorization: Bearer` or `X-API-Key`")
    if _changes_adapters(method, path) and caller in (None, API_KEY_HOLDER):
        if settings.admin_key is None:
            raise ForbiddenError("adapters cannot be changed: TOKENLINE_ADMIN_KEY is not set")
        refusal = ForbiddenError if caller else UnauthorizedError
        raise refusal("changing adapters needs the admin key")
    return caller or ANYONE


def _identify(headers: Headers, settings: Settings, keys: KeysFile | None) -> Caller | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    texts = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    offered = [text.encode("latin-1") for text in texts]
    if _matches(settings.admin_key, offered):
        return ADMIN
    for key in offered:
        if keys and (tenant := keys.find(key)):
            return tenant
    return API_KEY_HOLDER if _matches(settings.api_key, offered) else None


def _changes_adapters(method: str, path: str) -> bool:
    is_adapter_route = path.startswith("/v1/adapters") or path in _VLLM_ADAPTER_ROUTES
    return is_adapter_route and method not in ("GET", "HEAD", "OPTIONS")


def _matches(key: SecretStr | None, offered: list[bytes]) -> bool:
    if key is None:
        return False
    # Digests have one length, so the time taken does not tell the key's.
    expected = hashlib.sha256(key.get_secret_value().encode()).digest()
    digests = [hashlib.sha256(each).digest() for each in offered]
    return sum(hmac.compare_digest(expected, digest) for digest in digests) > 0


def _host_and_port(url: str) -> tuple[str, int | None] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None
    return (parts.hostname, port) if parts.hostname else None
