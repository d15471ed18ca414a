"""The errors whose message is written for the user."""


class MinispecError(Exception):
    """A failure that its message explains in full, so that no traceback is needed."""


class ConfigError(MinispecError, ValueError):
    """A flag or keyword is wrong."""


class CheckpointError(MinispecError, ValueError):
    """A model cannot be loaded."""


class RequestError(MinispecError, ValueError):
    """One request is refused. The engine and the other requests are unaffected."""


class OverloadedError(MinispecError):
    """The queue is full. The same request may succeed later."""


class UnavailableError(MinispecError):
    """The engine is shutting down or has died."""
