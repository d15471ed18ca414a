"""What stands before the routes: the answers of a server that is not serving, and CORS."""

from collections.abc import Sequence
from typing import Literal

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from minispec.server.http.failures import error_body
from minispec.server.http.responses import error_response

State = Literal["loading", "ok", "draining", "dead"]
REFUSALS = {
    "loading": "the model is still loading",
    "draining": "the server is shutting down",
    "dead": "the engine has died",
}


class Gate:
    """Lets requests through while the state is `ok`, and counts those that are open."""

    def __init__(self) -> None:
        self.state: State = "loading"
        self.open_requests = 0
        self._app: ASGIApp | None = None

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self.state = "ok"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1  # first, or a drain that begins now could miss this request
        try:
            await self._choose(scope["path"])(scope, receive, send)
        finally:
            self.open_requests -= 1

    def _choose(self, path: str) -> ASGIApp:
        state = self.state
        if self._app and (state == "ok" or path == "/metrics"):
            return self._app
        return error_response(path, error_body(503, REFUSALS[state]), status=state)


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Outermost, so that a preflight needs no API key and a page can read every error."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # A browser sends a plain-text POST with no preflight, and only hides the answer. A page
        # of the same origin is no exception: any site can point its own name at this address.
        if "*" in origins or Headers(scope=scope).get("origin") in (None, *origins):
            await app(scope, receive, send)
        else:
            message = "this page's origin is not among the server's --allowed-origins"
            await error_response(scope["path"], error_body(403, message))(scope, receive, send)

    if not origins:
        return guarded
    return CORSMiddleware(
        guarded,
        allow_origins=origins,
        allow_methods=["GET", "HEAD", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )
