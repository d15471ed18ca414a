"""The routes, and the API key that guards them."""

import secrets
from collections.abc import Awaitable, Callable

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minispec.api.errors import MinispecError
from minispec.config import ServerConfig
from minispec.server.http import costs, limits
from minispec.server.http.admission import Client
from minispec.server.http.backend import Backend
from minispec.server.http.budget import MB, Budget, Claim
from minispec.server.http.exchange import Exchange, Handler
from minispec.server.http.failures import FieldError
from minispec.server.http.lanes import Lanes
from minispec.server.http.responses import error_response, failure_response, json_response
from minispec.server.routes.intake import Intake, Order
from minispec.server.routes.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody


def create_app(backend: Backend, config: ServerConfig) -> FastAPI:
    api = Api(backend, config)
    app = FastAPI(title="minispec", openapi_url=None)
    for kind in (MinispecError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    app.add_api_route("/health", api.health, methods=["GET", "HEAD"])
    app.add_api_route("/metrics", api.metrics)
    guarded = APIRouter(dependencies=[Depends(api.authenticate)])
    guarded.add_api_route("/v1/models", api.models)
    guarded.add_api_route("/v1/models/{name:path}", api.model)
    guarded.add_api_route("/tokenizer_info", api.tokenizer_info)
    for path, endpoint in {
        "/v1/completions": api.post(api.complete),
        "/v1/chat/completions": api.post(api.chat),
        "/tokenize": api.post(api.tokenize),
        "/detokenize": api.post(api.detokenize),
    }.items():
        guarded.add_api_route(path, endpoint, methods=["POST"])
    app.include_router(guarded)
    return app


class Api:
    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self.backend = backend
        self.config = config
        self.intake = Intake(backend, config)
        self.lanes = Lanes()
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
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            token = given.encode("latin-1")
            matches = [secrets.compare_digest(token, key.encode()) for key in keys]
            if scheme.lower() != "bearer" or not any(matches):
                raise HTTPException(401, "the API key is missing or wrong")
            request.state.tenant = self.tenants[matches.index(True)]

    async def health(self) -> Response:
        return json_response(self.backend.health())

    async def metrics(self) -> Response:
        name = self.config.model_names(self.backend.model)[0]
        text = self.backend.metrics() + self.budget.metrics(name)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def models(self) -> Response:
        return json_response(self.intake.models())

    async def model(self, name: str) -> Response:
        return json_response(self.intake.model(name))

    async def tokenizer_info(self) -> Response:
        return json_response(self.backend.tokenizer.info())

    def post(self, handle: Handler) -> Callable[[Request], Awaitable[Response]]:
        """`handle` runs in a thread."""

        async def endpoint(request: Request) -> Response:
            client = Client(request.state.tenant, request.client.host if request.client else "")
            return Exchange(handle, client, self.backend, self.budget, self.lanes)

        return endpoint

    def complete(self, body: bytes, claim: Claim) -> Order:
        claim.queue(1)  # so that a full queue refuses it unparsed
        return self._configured(self.intake.complete(CompletionBody.parse(body)))

    def chat(self, body: bytes, claim: Claim) -> Order:
        claim.queue(1)
        return self._configured(self.intake.chat(ChatBody.parse(body)))

    def _configured(self, order: Order) -> Order:
        order.renderer.shows_cached_tokens = self.config.enable_prompt_tokens_details
        return order

    def tokenize(self, body: bytes, claim: Claim) -> bytes:
        def before_encoding(text: str) -> None:
            size = limits.check_text(text, self.backend.max_model_len)
            claim.resize(claim.bytes + costs.TOKENIZING_BYTE * size)

        return msgspec.json.encode(self.intake.tokenize(TokenizeBody.parse(body), before_encoding))

    def detokenize(self, body: bytes, claim: Claim) -> bytes:
        parsed = DetokenizeBody.parse(body)
        count = len(parsed.tokens)
        limit = limits.for_context(limits.MAX_DETOKENIZED, self.backend.max_model_len)
        if count > limit:
            raise FieldError("tokens", f"there are {count}, and the limit is {limit}")
        claim.resize(claim.bytes + costs.DETOKENIZED_TOKEN * count)
        return msgspec.json.encode(self.intake.detokenize(parsed))


async def _report(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, MinispecError):
        return failure_response(error)
    if isinstance(error, ClientDisconnect):
        return error_response(400, "the client left before its body was complete")
    return error_response(500, "internal error; the server's log has the cause")
