"""BentoML's app, with our guards in front and without the parts that hurt long streams."""

from typing import Any

from _bentoml_sdk import Service
from bentoml._internal.server.http.traffic import TimeoutMiddleware
from fastapi import FastAPI
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenline.api.guards.gate import Guards


class GuardedService(Service[Any]):
    """A BentoML service with our guards outermost.

    It is a subclass because middleware that is added in the usual way runs after BentoML's own.
    """

    def to_asgi(self, is_main: bool = True) -> Any:
        app = super().to_asgi(is_main)
        api = self.mount_apps[0][0]
        assert isinstance(app, Starlette) and isinstance(api, FastAPI)
        # The timeout would cut a long whole reply, and keeps a timer per request until it is due.
        app.user_middleware = [m for m in app.user_middleware if m.cls is not TimeoutMiddleware]  # type: ignore[comparison-overlap]
        for middleware in app.user_middleware:
            if middleware.cls is OpenTelemetryMiddleware:  # type: ignore[comparison-overlap]
                middleware.kwargs["exclude_spans"] = ["receive", "send"]  # or a span per token
        paths = {route.path for route in app.routes if isinstance(route, Route)}
        paths.update(api.openapi()["paths"])
        paths.discard("/")  # BentoML's own page there loads a tracker from another site
        app.add_middleware(_BoundedLabels, api=api, paths=paths)
        app.add_middleware(Guards, api=api)
        _document_bento_methods(api, self)
        return app


class _BoundedLabels:
    """Sends a fixed set of paths through BentoML, and all others straight to our API.

    BentoML labels its metrics by URL, so ids and names in paths would make endless labels.
    """

    def __init__(self, app: ASGIApp, api: ASGIApp, paths: set[str]) -> None:
        self._app = app
        self._api = api
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        is_fixed = path is None or path in self._paths
        await (self._app if is_fixed else self._api)(scope, receive, send)


def _document_bento_methods(api: FastAPI, service: Service[Any]) -> None:
    """Add the routes that BentoML serves to FastAPI's cached OpenAPI document, for `/docs`."""
    paths = api.openapi()["paths"]
    native = paths["/v1/stream"]["post"]
    for name, method in service.apis.items():
        media_type = "text/event-stream" if method.is_stream else "application/json"
        reply = {"description": "Successful Response", "content": {media_type: {}}}
        paths[method.route] = {
            "post": native
            | {"tags": ["bento"], "operationId": f"bento_{name}", "summary": name}
            | {"description": method.doc, "responses": native["responses"] | {"200": reply}}
        }
    for path in ("/readyz", "/livez", "/metrics"):
        responses = {"200": {"description": "Successful Response"}}
        paths[path] = {"get": {"tags": ["probes"], "summary": path[1:], "responses": responses}}
