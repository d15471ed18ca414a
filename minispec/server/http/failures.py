"""Writes an error in OpenAI's format."""

import contextlib
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from minispec.api.errors import MinispecError, OverloadedError, RequestError, UnavailableError
from minispec.api.outputs import GenerationError
from minispec.api.params import SamplingParams

STATUS = {RequestError: 400, OverloadedError: 429, UnavailableError: 503}
TYPES = {401: "authentication_error", 429: "rate_limit_error"}
CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
CONTEXT_LENGTH = "maximum context length"
TOO_LONG = "this model's maximum context length is exceeded"  # LiteLLM looks for these words
FIELDS = {field.name for field in fields(SamplingParams)}
FIELDS |= {"cache_salt", "truncate_prompt_tokens", "messages", "chat_template_kwargs"}


class FieldError(RequestError):
    """A request is refused for one of its fields. The message starts with the field's name."""

    def __init__(self, param: str, problem: str, code: str | None = None, status: int = 400):
        named = problem.startswith((f"{param} ", f"{param}:"))
        super().__init__(problem if named else f"{param}: {problem}")
        self.param = param
        self.code = code
        self.status = status


@contextlib.contextmanager
def naming_fields(prompt_field: str, form_field: str = "structured_outputs") -> Iterator[None]:
    """Around the engine's checks, which know nothing of the request that they came from."""
    try:
        yield
    except FieldError:
        raise
    except RequestError as error:
        raise _blame(error, prompt_field, form_field) from None


def _blame(error: RequestError, prompt_field: str, form_field: str) -> RequestError:
    """The engine's messages start by naming what is wrong."""
    message = str(error)
    subject = message.partition(" ")[0].removesuffix(":")
    if subject == "structured_outputs":
        return FieldError(form_field, message.removeprefix("structured_outputs: "))
    if subject in FIELDS:
        return FieldError(subject, message)
    if CONTEXT_LENGTH in message:
        return FieldError(prompt_field, f"{TOO_LONG}: {message}", "context_length_exceeded")
    if message.startswith(("the prompt", "a prompt", "the chat template")):
        return FieldError(prompt_field, message)
    return error


def failure_of_choice(index: int, cause: str) -> MinispecError:
    """A grammar is the client's own, so the same request would only fail again."""
    kind = RequestError if cause.startswith("the grammar") else GenerationError
    return kind(f"choice {index} failed: {cause}")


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


def body_of(error: Exception) -> dict[str, Any]:
    """For an error whose message is written for the user."""
    if isinstance(error, FieldError):
        return error_body(error.status, str(error), error.param, error.code)
    return error_body(status_of(error), str(error))
