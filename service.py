"""The BentoML service, which starts the engine and mounts the API.

One service with one worker holds all the models. Across `bentoml.depends`, chunks of a stream get
glued together or lost, and a disconnect is not seen.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import bentoml

from tokenline.api.app import create_app
from tokenline.callers import CURRENT_CALLER
from tokenline.engine import Engine
from tokenline.hosting import bento, methods, supervisor, worker
from tokenline.hosting.asgi import GuardedService
from tokenline.settings import read_settings

app = create_app()


@bentoml.service(  # type: ignore[operator]
    name="tokenline",
    image=bento.image(),
    workers=1,
    traffic={"timeout": 3600},  # for BentoCloud's gateway; the service itself cuts nothing
    logging={"access": {"enabled": False}},  # the engine logs each request itself
    service_class=GuardedService,
)
@bentoml.asgi_app(app)
class Tokenline:
    """A language model and its LoRA adapters, as an exact stream. `/docs` shows every route."""

    engine: Engine

    @bentoml.on_deployment
    def prepare() -> None:
        supervisor.prepare()

    @bentoml.on_startup
    async def start(self) -> None:
        try:
            settings = read_settings()
            worker.prepare(settings)
            self.engine = app.state.engine = Engine(settings)
            await self.engine.start()
        except Exception as error:
            supervisor.fail_start(error)
        worker.freeze_garbage_collection()
        worker.announce_playground()

    @bentoml.on_shutdown
    async def stop(self) -> None:
        await self.engine.stop()

    @bentoml.api(route="/bento/generate", input_spec=methods.NativeFields)  # type: ignore[arg-type]
    async def generate(self, ctx: bentoml.Context, **fields: Any) -> dict[str, Any]:
        """Generate a whole reply from the native fields."""
        reply: dict[str, Any] = await methods.whole_reply(ctx)
        return reply

    @bentoml.api(route="/bento/generate_stream", input_spec=methods.NativeFields)  # type: ignore[arg-type]
    async def generate_stream(
        self, ctx: bentoml.Context, **fields: Any
    ) -> AsyncGenerator[str, None]:
        """Generate the native stream's lines. An error is an error event."""
        async with aclosing(methods.reply_lines(ctx)) as lines:
            async for line in lines:
                yield line

    async def __is_ready__(self) -> bool:
        return self.engine.status().ready

    async def __is_alive__(self) -> bool:
        return self.engine.status().alive

    async def __metrics__(self, from_bentoml: str) -> str:
        return from_bentoml + self.engine.render_metrics(CURRENT_CALLER.get())
