"""What a batch needs of the service that answers it, wherever that runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from tokenline.batch.input_file import LineRequest


@dataclass(frozen=True, slots=True)
class HttpReply:
    """A whole reply. The names of its headers may be looked up in any letter case."""

    status: int
    headers: Mapping[str, str]
    content: bytes


class Service(Protocol):
    """Answers requests: `LocalService` in this process, or `RemoteService` over HTTP."""

    async def post(self, request: LineRequest) -> HttpReply:
        """Send a request. Raises `TransportError` if a retry may help, or else `BatchError`."""
