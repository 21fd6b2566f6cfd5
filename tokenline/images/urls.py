"""Gets an image's file out of a data URL, or from a host that the operator has listed."""

import asyncio
import base64
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import aiohttp
from yarl import URL

from tokenline.errors import BadRequestError, shown

FETCH_SECONDS = 30.0  # for all the images of one request
MAX_REDIRECTS = 5
MAX_URL_CHARS = 8192

_DATA_URL_HEAD = re.compile(r"\s*data:([^,]{0,256}),", re.IGNORECASE)
_HOST_NAME = re.compile(r"[a-z0-9_.-]+")
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


def is_data_url(url: str) -> bool:
    return bool(_DATA_URL_HEAD.match(url))


def read_data_url(url: str) -> bytes:
    """Return the file. Line breaks, missing padding and the URL-safe alphabet are accepted."""
    head = _DATA_URL_HEAD.match(url)
    if head and head[1].lower().endswith(";base64"):
        digits = url[head.end() :].encode().translate(None, b" \t\r\n").rstrip(b"=")
        try:
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
        except ValueError:
            pass
    raise BadRequestError("the image's data is not valid base64", code="invalid_image")


async def fetch(
    url: str, allowed_hosts: Sequence[str], *, deadline: float, on_chunk: Callable[[int], None]
) -> bytes:
    """Download a file by `deadline`, which is in the event loop's time.

    `on_chunk` is told each chunk's size, and raises to stop the download.
    """
    target = _allowed_url(url, allowed_hosts)
    # With no compression, the bytes that are counted are all that is ever held.
    session = aiohttp.ClientSession(
        auto_decompress=False, headers={"Accept-Encoding": "identity", "User-Agent": "tokenline"}
    )
    try:
        async with session, asyncio.timeout_at(deadline):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(target, allow_redirects=False) as response:
                    location = response.headers.get("Location")
                    if response.status not in _REDIRECT_STATUSES or not location:
                        return await _read_body(response, on_chunk)
                    target = _allowed_url(location, allowed_hosts, redirected_from=target)
    except TimeoutError:
        raise _not_fetched(target, f"fetching took over {FETCH_SECONDS:g} s") from None
    except (aiohttp.ClientError, ValueError) as error:  # its text may hold an internal address
        raise _not_fetched(target, f"the request failed ({type(error).__name__})") from None
    raise _not_fetched(target, f"it redirected more than {MAX_REDIRECTS} times")


async def _read_body(response: aiohttp.ClientResponse, on_chunk: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _not_fetched(response.url, f"it answered with the status {response.status}")
    chunks = []
    async for chunk in response.content.iter_any():
        on_chunk(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _allowed_url(
    text: str, allowed_hosts: Sequence[str], redirected_from: URL | None = None
) -> URL:
    """Parse a URL and check its host. The object that is checked is the one that is requested."""
    subject = "the image's URL redirects to" if redirected_from else "the image's URL is"
    url = _web_url(text, redirected_from)
    if url is None:
        message = (
            f"{subject} {shown(text, 40)}, which is neither a data URL, such as "
            "data:image/png;base64,..., nor an http or https URL"
        )
        raise BadRequestError(message, code="invalid_image")
    if not _is_listed(url, allowed_hosts):
        message = (
            f"{subject} an address on {shown(url.host_port_subcomponent)}, and this service "
            "fetches only from the hosts in TOKENLINE_IMAGE_HOSTS; send the image as base64 instead"
        )
        raise BadRequestError(message, code="image_host_not_allowed")
    return url


def _is_listed(url: URL, allowed_hosts: Sequence[str]) -> bool:
    """A host that is listed with no port is allowed only on its scheme's default port."""
    host = url.raw_host or ""
    if not _HOST_NAME.fullmatch(host):  # or `*` could match an IPv6 address with a named zone
        return False
    names = [f"{host}:{url.port}", *([host] if url.is_default_port() else [])]
    return any(fnmatchcase(name, pattern) for name in names for pattern in allowed_hosts)


def _web_url(text: str, base: URL | None) -> URL | None:
    if len(text) > MAX_URL_CHARS:
        return None
    try:
        url = base.join(URL(text)) if base else URL(text)
    except ValueError:
        return None
    return url if url.scheme in ("http", "https") and url.raw_host else None


def _not_fetched(url: URL, reason: str) -> BadRequestError:
    message = f"the image could not be fetched from {shown(url.raw_host)}: {reason}"
    return BadRequestError(message, code="image_fetch_failed")
