"""The served model, as a route sees it."""

import time

from minispec.config import ServerConfig
from minispec.server.http.backend import Backend
from minispec.server.http.failures import FieldError


class ServedModel:
    """It never changes, so any thread may use it."""

    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self.backend = backend
        self.config = config
        self.names = config.model_names(backend.model)
        self.name = self.names[0]  # answers carry this one
        self.created = int(time.time())

    def check_name(self, name: str | None) -> None:
        if name and name not in (*self.names, self.backend.model):
            problem = f"{name!r:.200} does not exist; this is {self.name!r}"
            raise FieldError("model", problem, "model_not_found", 404)

    def check_logprobs(self, **counts: int | None) -> None:
        """By the names of their fields. A body's own bound holds whatever the setting is."""
        for field, count in counts.items():
            if count is not None and 0 <= (limit := self.config.max_logprobs) < count:
                raise FieldError(field, f"the limit is {limit} (--max-logprobs), not {count}")
