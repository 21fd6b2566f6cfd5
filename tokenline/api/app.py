"""All routes as one FastAPI app. Whoever serves it sets `app.state.engine` and adds `Guards`."""

from fastapi import Depends, FastAPI, Response

from tokenline.api import adapters, openai, playground, retrieval, tokenize, usage
from tokenline.api.anthropic import routes as anthropic
from tokenline.api.errors import ErrorReply, add_error_handlers
from tokenline.api.legacy import openllm, vllm_demo
from tokenline.api.native import routes as native
from tokenline.api.native.resume import ResumableStreams
from tokenline.api.openai import models
from tokenline.api.replies import CurrentEngine
from tokenline.api.responses import routes as responses
from tokenline.api.responses.store import ResponseStore
from tokenline.errors import UnavailableError


def create_app() -> FastAPI:
    app = FastAPI(
        title="tokenline",
        summary="A language model and its LoRA adapters, as an exact stream.",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_oauth2_redirect_url=None,
        responses={"4XX": {"model": ErrorReply, "description": "The error names the cause."}},
    )
    app.state.streams = ResumableStreams()
    app.state.responses = ResponseStore()
    add_error_handlers(app)
    for dialect in (native, openai, responses, anthropic, openllm, vllm_demo):
        app.include_router(dialect.router, dependencies=[Depends(_check_can_generate)])
    for routes in (models, retrieval, adapters, tokenize, usage, playground):
        app.include_router(routes.router)
    app.add_api_route("/health", health, tags=["probes"])
    return app


async def _check_can_generate(engine: CurrentEngine) -> None:
    engine.catalog.model_for("generate")


async def health(engine: CurrentEngine) -> Response:
    """200 while the model takes requests, like `/readyz`."""
    if not engine.status().ready:
        raise UnavailableError("the model is not ready")
    return Response()
