"""A route's way to its request's body and to the engine, with the slow parts off the event loop."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, TypeVar, get_type_hints

from fastapi import Depends, Response
from fastapi import Request as HttpRequest
from fastapi.routing import APIRoute

from tokenline.api.body import Body, Validation
from tokenline.api.ignored import listed
from tokenline.callers import ANYONE, Caller
from tokenline.engine import Engine
from tokenline.engine.logprob_budget import LogprobBudget
from tokenline.engine.offload import offload_unless_tiny
from tokenline.events import Event, Start
from tokenline.pooling_request import PoolingRequest, PoolingResult
from tokenline.request import Request

EXCHANGE = "tokenline.exchange"  # the key in a request's scope

T = TypeVar("T")
B = TypeVar("B", bound=Body)


class Exchange:
    """One HTTP request: who sent it, its parsed body, and what its reply's headers will say."""

    def __init__(
        self, engine: Engine, fields: dict[str, Any], size_bytes: int, caller: Caller = ANYONE
    ) -> None:
        self.engine = engine
        self.caller = caller
        # Some chat templates compare each message with all the others.
        messages = fields.get("messages")
        self.size_bytes = size_bytes + (len(messages) ** 2 if isinstance(messages, list) else 0)
        self._fields = fields
        self._unknown_fields: list[str] = []
        self._ignored_by_dialect: list[str] = []
        self._ignored_by_engine: list[str] = []
        self._budget: LogprobBudget | None = None
        self.adapter_digests: list[str] = []  # several, if a push came amid a list of prompts

    @property
    def ignored(self) -> list[str]:
        return [
            *self._unknown_fields,
            *listed([*self._ignored_by_dialect, *self._ignored_by_engine]),
        ]

    def ignore(self, *names: str) -> None:
        """Name parts of the request that the dialect accepts and does not act on."""
        self._ignored_by_dialect = list(dict.fromkeys([*self._ignored_by_dialect, *names]))

    def note_adapter_digest(self, digest: str | None) -> None:
        """Name, in the reply's header, the weights that wrote it. The base model has no digest."""
        if digest and digest not in self.adapter_digests:
            self.adapter_digests.append(digest)

    async def run(self, work: Callable[[], T]) -> T:
        """Run work that grows with the body."""
        return await offload_unless_tiny(self.size_bytes, work)

    async def validate(self, model: type[B]) -> B:
        """The body, which can be taken once."""

        def validate() -> B:
            fields, self._fields = self._fields, {}
            validation = Validation(self.engine.settings, is_strict=model.is_strict)
            body = model.parse(fields, validation)
            if validation.has_unknown_fields:
                self._unknown_fields = listed(body.unknown_fields(fields))
            return body

        return await self.run(validate)

    @asynccontextmanager
    async def with_images(self, request: Request) -> AsyncIterator[Request]:
        """Load a request's images, for a route that makes its prompt and generates nothing."""
        request = replace(request, caller=self.caller, size_bytes=self.size_bytes)
        async with self.engine.images.load(request, must_fit=False) as loaded:
            self.ignore(*loaded.left_out)
            yield loaded.request

    async def events(self, request: Request, *, is_whole: bool) -> AsyncGenerator[Event, None]:
        """The engine's stream. `is_whole` says that all of it will be held, and not sent on."""
        self._budget = self._budget or LogprobBudget(self.engine.settings, is_whole=is_whole)
        request = replace(request, caller=self.caller, size_bytes=self.size_bytes)
        async with aclosing(self.engine.stream(request, self._budget)) as events:
            async for event in events:
                if isinstance(event, Start):
                    self._ignored_by_engine = list(event.ignored)
                    self.note_adapter_digest(event.adapter_digest)
                yield event

    async def pool(self, request: PoolingRequest) -> PoolingResult:
        """The engine's embeddings or scores."""
        request = replace(request, caller=self.caller, size_bytes=self.size_bytes)
        result = await self.engine.pooling.run(request)
        self.note_adapter_digest(result.adapter_digest)
        return result

    def close(self) -> None:
        """Let go of the body.

        The server keeps a request's scope for as long as its connection.
        """
        self._fields = {}


async def _exchange(http: HttpRequest) -> Exchange:
    exchange: Exchange = http.scope[EXCHANGE]
    return exchange


CurrentExchange = Annotated[Exchange, Depends(_exchange)]


class _ValidatedRequest(HttpRequest):
    """Hands FastAPI a body that is validated already."""

    validated: Body

    async def json(self) -> Any:
        return self.validated


class ParsedRoute(APIRoute):
    """Validates the parameter named `body` itself, as FastAPI would do that on the event loop."""

    def get_route_handler(self) -> Callable[[HttpRequest], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if (model := get_type_hints(self.endpoint).get("body")) is None:
            return handle

        async def handle_validated(http: HttpRequest) -> Response:
            request = _ValidatedRequest(http.scope, http.receive)
            request.validated = await http.scope[EXCHANGE].validate(model)
            return await handle(request)

        return handle_validated
