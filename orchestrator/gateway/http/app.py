"""The routes, and what every request passes through on its way to them."""

import time

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.frontend.generation import Backend
from orchestrator.frontend.stats import choose_request_id, note_failure
from orchestrator.gateway.access import ApiKeys
from orchestrator.gateway.http.chat import CHAT
from orchestrator.gateway.http.completions import COMPLETIONS
from orchestrator.gateway.http.endpoint import Json
from orchestrator.gateway.http.errors import BadRequest, error_body, error_headers, error_status
from orchestrator.gateway.http.exchange import find_model
from orchestrator.gateway.http.replies import Generating, JsonReply
from orchestrator.limits import unauthenticated
from sliceway.requests import REQUEST_ID

_OPEN_PATHS = ("/health", "/metrics")  # Probes and scrapers have no key.


def make_app(backend: Backend, keys: ApiKeys) -> ASGIApp:
    created = int(time.time())

    def model_card(name: str) -> Json:
        context = backend.generator().rules.max_model_len
        parent = None if find_model(backend, name) is None else backend.model_name
        card = {"id": name, "object": "model", "created": created, "parent": parent}
        return card | {"owned_by": "sliceway", "max_model_len": context}

    async def models(request: Request) -> Response:
        names = [backend.model_name, *backend.generator().adapters.by_name]
        return JsonReply({"object": "list", "data": [model_card(name) for name in names]})

    async def model(request: Request) -> Response:
        return JsonReply(model_card(request.path_params["name"]))

    async def health(request: Request) -> Response:
        # The detail names hosts.
        trusted = keys.admit(request.headers.get("authorization", ""))
        content = {"healthy": backend.healthy, "detail": backend.detail if trusted else ""}
        return JsonReply(content, 200 if backend.healthy else 503)

    async def metrics(request: Request) -> Response:
        text = generate_latest(backend.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"there is no {request.method} {request.scope['path'][:200]}"
        return JsonReply(error_body(BadRequest(message)), error.status_code, error.headers)

    routes = [
        Route("/v1/completions", Generating(backend, COMPLETIONS), methods=["POST"]),
        Route("/v1/chat/completions", Generating(backend, CHAT), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(_Guard, backend, keys)],
        exception_handlers={HTTPException: no_route},
    )
    app.router.redirect_slashes = False
    return app


class _Guard:
    """Names the request, checks its key, and turns a refusal into a reply."""

    def __init__(self, app: ASGIApp, backend: Backend, keys: ApiKeys) -> None:
        self._app, self._backend, self._keys = app, backend, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = scope["request_id"] = choose_request_id(headers.get(REQUEST_ID))

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            authorization = headers.get("authorization", "")
            if not (scope["path"] in _OPEN_PATHS or self._keys.admit(authorization)):
                raise unauthenticated()
            await self._app(scope, receive, send_named)
        except Exception as failure:
            error = note_failure(self._backend.metrics, request_id, failure)
            reply = JsonReply(error_body(error), error_status(error), error_headers(error))
            await reply(scope, receive, send_named)
