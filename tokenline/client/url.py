"""Turns an endpoint, as people write it, into the server's base URL."""

from urllib.parse import urlsplit

from tokenline.errors import shown

DEFAULT_ENDPOINT = "http://127.0.0.1:3000"


def base_url(endpoint: str) -> str:
    """Add a missing scheme, and drop the `/v1` that OpenAI's clients want at the end."""
    url = endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise ValueError(f"{shown(endpoint)} is not like {DEFAULT_ENDPOINT}")
    return url.rstrip("/").removesuffix("/v1")
