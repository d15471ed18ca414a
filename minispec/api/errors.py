"""The errors whose message is written for the user."""


class MinispecError(Exception):
    """A failure that its message explains in full, so that no traceback is needed."""


class InputError(MinispecError, ValueError):
    """What the user gave is wrong. `param` names the setting or the field, if one is at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(InputError):
    """A flag or keyword is wrong."""


class CheckpointError(MinispecError, ValueError):
    """A model cannot be loaded."""


class RequestError(InputError):
    """One request is refused. The engine and the other requests are unaffected."""


class ContextLengthError(RequestError):
    """The prompt is too long for the model."""

    def __init__(self, message: str, param: str = "prompt") -> None:
        super().__init__(message, param)


class OverloadedError(MinispecError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(MinispecError):
    """The engine is shutting down or has died."""


def first_line(error: BaseException) -> str:
    """Of a library's error, as the cause within one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
