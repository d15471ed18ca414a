"""The routes, and the API key that guards them."""

import contextlib
import functools
import logging
import secrets
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minispec.api.errors import MinispecError, RequestError
from minispec.api.version import version
from minispec.config import ServerConfig
from minispec.server.http import limits
from minispec.server.http.admission import Client, GenerationRequest
from minispec.server.http.backend import Backend
from minispec.server.http.body import Json
from minispec.server.http.budget import MB, Budget, Claim
from minispec.server.http.exchange import Exchange
from minispec.server.http.failures import body_of, error_body
from minispec.server.http.pools import ThreadPools
from minispec.server.http.responses import error_response, json_response
from minispec.server.http.traffic import visit_of
from minispec.server.routes import chat, completions, messages, models, responses, tokenize
from minispec.server.routes.common.served import ServedModel
from minispec.server.routes.parsers.tool_grammar import parser_for

log = logging.getLogger(__name__)

Get = Callable[..., Json]  # of the served model and the path's parameters
Post = Callable[[ServedModel, bytes, Claim], GenerationRequest | bytes]  # it runs in a thread
Endpoint = Callable[[Request], Awaitable[Response]]

GET: dict[str, Get] = {
    "/v1/models": models.list_all,
    "/v1/models/{name:path}": models.describe,
    "/tokenizer_info": tokenize.info,
    "/version": lambda _: {"version": version()},
}
POST: dict[str, Post] = {
    "/v1/completions": completions.complete,
    "/v1/chat/completions": chat.complete,
    "/v1/responses": responses.create,
    "/v1/messages": messages.create,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokenize.tokenize,
    "/detokenize": tokenize.detokenize,
}


def create_app(backend: Backend, config: ServerConfig) -> FastAPI:
    _check_parser(backend, config.tool_call_parser)
    api = Api(backend, config)
    app = FastAPI(title="minispec", openapi_url=None)
    for kind in (MinispecError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    app.add_api_route("/health", api.health, methods=["GET", "HEAD"])
    app.add_api_route("/metrics", api.metrics)
    guarded = APIRouter(dependencies=[Depends(api.authenticate)])
    for path, get in GET.items():
        guarded.add_api_route(path, api.get(get))
    for path, post in POST.items():
        guarded.add_api_route(path, api.post(post), methods=["POST"])
    app.include_router(guarded)
    return app


def handler_of(path: str) -> str:
    """The route of a path, as a label."""
    if path.startswith("/v1/models/"):
        return "/v1/models/{name}"
    return path if path in GET or path in POST else "none"


class Api:
    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self.backend = backend
        self.config = config
        self.served = ServedModel(backend, config)
        self.pools = ThreadPools()
        # Random, since a hash of it goes to drafters, which may outlive this list of keys.
        several = len(set(config.api_keys)) > 1
        self.tenants = [secrets.token_hex(16) if several else "" for _ in config.api_keys]
        self.budget = Budget(
            config.request_memory_mb * MB,
            limits.for_context(limits.MAX_REQUEST_BYTES, backend.max_model_len),
            config.max_queued_requests,
        )

    async def authenticate(self, request: Request) -> None:
        request.state.tenant = ""
        if keys := self.config.api_keys:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            tokens = bearer * (scheme.lower() == "bearer"), request.headers.get("x-api-key", "")
            matches = [
                sum(
                    secrets.compare_digest(token.encode("latin-1"), key.encode())
                    for token in tokens
                )
                for key in keys
            ]
            if not any(matches):
                raise HTTPException(401, "the API key is missing or wrong")
            request.state.tenant = self.tenants[matches.index(max(matches))]

    async def health(self) -> Response:
        return json_response(self.backend.health())

    async def metrics(self, request: Request) -> Response:
        text = self.backend.metrics() + self.budget.metrics(self.served.name)
        text += visit_of(request.scope).metrics()
        return Response(text, media_type="text/plain; version=0.0.4")

    def get(self, route: Get) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return json_response(route(self.served, **request.path_params))

        return endpoint

    def post(self, route: Post) -> Endpoint:
        handle = functools.partial(route, self.served)

        async def endpoint(request: Request) -> Response:
            client = Client(request.state.tenant, request.client.host if request.client else "")
            return Exchange(handle, client, self.backend, self.budget, self.pools)

        return endpoint


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        body = error_body(error.status_code, error.detail)
    elif isinstance(error, MinispecError):
        body = body_of(error)
    elif isinstance(error, ClientDisconnect):
        body = error_body(400, "the client left before its body was complete")
    else:
        body = error_body(500, "internal error; the server's log has the cause")
    response = error_response(request.scope["path"], body)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


def _check_parser(backend: Backend, parser: str | None) -> None:
    with contextlib.suppress(RequestError):  # the model has no tokenizer
        fitting = parser and parser_for(backend.tokenizer.info()["chat_template"])
        if fitting and fitting != parser:
            log.warning(
                "the chat template asks for tool calls in another format than %s's, so they may "
                "come back as text; use --tool-call-parser %s",
                parser,
                fitting,
            )
