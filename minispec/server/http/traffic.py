"""Gives each request an id, and counts and logs its answer. It sees those of the gate too."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, generate_latest
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minispec.net.logbook import Logbook

log = logging.getLogger(__name__)

PROBES = ("/health", "/metrics", "/version")  # vLLM does not count them either
GIVEN_ID = re.compile(r"[!-~]{1,128}")  # it goes into a header and into the log
CLIENT_LEFT = 499  # nginx's
ALWAYS_COUNTED = (400, 401, 429, 500, 503)  # so that a rate sees their first rise


@dataclass
class Visit:
    """One request, as the routes find it in their scope."""

    id: str = "request"
    metrics: Callable[[], bytes] = bytes  # of all requests
    status: int = CLIENT_LEFT  # until an answer starts
    failure: int | None = None  # the status of an error that came after a 200


def visit_of(scope: Scope) -> Visit:
    """An app that is mounted elsewhere has no `Traffic` in front of it."""
    visit: Visit = scope.setdefault("visit", Visit())
    return visit


class Traffic:
    """`handler_of` names a path's route, from a fixed set. No text of a body is ever logged."""

    def __init__(self, app: ASGIApp, handler_of: Callable[[str], str], access_log: bool) -> None:
        self._app = app
        self._handler_of = handler_of
        self._access_log = access_log
        # Two, so that a flood of clients' mistakes hides none of the server's own trouble.
        self._mistakes, self._trouble = (Logbook(log, time.monotonic) for _ in range(2))
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "http_requests",
            "Requests, by route, method and the class of their status.",
            ["handler", "method", "status"],
            registry=self._registry,
        )
        self._errors = Counter(
            "minispec:http_errors",
            "Requests that were refused or failed, even within a stream, by their exact status.",
            ["status"],
            registry=self._registry,
        )
        for status in ALWAYS_COUNTED:
            self._errors.labels(status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if GIVEN_ID.fullmatch(given) else secrets.token_hex(16)
        visit = scope["visit"] = Visit(request_id, self._metrics)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        started_s = time.monotonic()
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:  # uvicorn would log it without the id
            visit.failure = 500
            log.exception("request %s failed", request_id)
        if scope["path"] not in PROBES:
            self._record(scope, visit, time.monotonic() - started_s)

    def _metrics(self) -> bytes:
        return generate_latest(self._registry)

    def _record(self, scope: Scope, visit: Visit, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._requests.labels(
            self._handler_of(scope["path"]), method, f"{visit.status // 100}xx"
        ).inc()
        status = visit.failure or visit.status
        if status >= 400:
            self._errors.labels(status).inc()
        elif not self._access_log:
            return
        client = scope["client"][0] if scope.get("client") else "-"
        line = f"request {visit.id} from {client}: {status} after {seconds:.3f} s, {method} "
        line += f"{scope['path']!a:.100}"
        is_trouble = status == 429 or status >= 500
        level = logging.WARNING if is_trouble else logging.INFO
        if self._access_log:
            log.log(level, "%s", line)
        else:
            (self._trouble if is_trouble else self._mistakes).write(level, line)
