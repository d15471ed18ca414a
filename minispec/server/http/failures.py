"""Writes an error in OpenAI's format, or in Anthropic's."""

import contextlib
from collections.abc import Iterator
from typing import Any

from minispec.api.errors import ContextLengthError, OverloadedError, RequestError, UnavailableError

STATUS = {RequestError: 400, OverloadedError: 429, UnavailableError: 503}
TYPES = {401: "authentication_error", 429: "rate_limit_error"}
CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
TOO_LONG = "this model's maximum context length is exceeded"  # LiteLLM looks for these words

ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_TYPES = {403: "permission_error", 404: "not_found_error", 503: "overloaded_error"}
ANTHROPIC_TYPES |= {**TYPES, 500: "api_error"}


class FieldError(RequestError):
    """A request is refused for one of its fields. The message starts with the field's name."""

    def __init__(self, param: str, problem: str, code: str | None = None, status: int = 400):
        named = problem.startswith((f"{param} ", f"{param}:"))
        super().__init__(problem if named else f"{param}: {problem}", param)
        self.code = code
        self.status = status


@contextlib.contextmanager
def naming_fields(prompt_field: str, form_field: str = "structured_outputs") -> Iterator[None]:
    """Around the engine's checks, whose names for two fields may differ from the request's."""
    try:
        yield
    except FieldError:
        raise
    except ContextLengthError as error:
        raise FieldError(prompt_field, f"{TOO_LONG}: {error}", "context_length_exceeded") from None
    except RequestError as error:
        if error.param is None:
            raise
        renamed = {"prompt": prompt_field, "structured_outputs": form_field}
        problem = str(error).removeprefix(f"{error.param}: ")
        raise FieldError(renamed.get(error.param, error.param), problem) from None


def status_of(error: Exception) -> int:
    if isinstance(error, FieldError):
        return error.status
    return next((status for kind, status in STATUS.items() if isinstance(error, kind)), 500)


def error_body(
    status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, Any]:
    """`status` is in the body too, since a stream has sent its 200 before it fails."""
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = code or CODES.get(status, str(status))
    error = {"message": message, "type": kind, "param": param, "code": code, "status": status}
    return {"error": error}


def for_path(path: str, body: dict[str, Any]) -> dict[str, Any]:
    """An error's body, in the format of the route that was asked."""
    if not path.startswith(ANTHROPIC_PATH):
        return body
    error = body["error"]
    kind = ANTHROPIC_TYPES.get(error["status"], "invalid_request_error")
    too_long = error["code"] == "context_length_exceeded"
    message = "prompt is too long: " * too_long + error["message"]  # agents look for these words
    return {"type": "error", "error": {"type": kind, "message": message}}


def body_of(error: Exception) -> dict[str, Any]:
    """For an error whose message is written for the user."""
    if isinstance(error, FieldError):
        return error_body(error.status, str(error), error.param, error.code)
    return error_body(status_of(error), str(error))
