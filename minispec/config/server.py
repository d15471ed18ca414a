"""The settings of the HTTP server."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.config.base import Config


@dataclass(frozen=True)
class ServerConfig(Config):
    """The HTTP server."""

    # Who may call.
    host: str = option("127.0.0.1", "address to serve at")
    port: int = option(8000, "port to serve at; 0 takes a free one", ge=0, le=65535)
    api_key: str | Sequence[str] | None = option(
        None,
        "require one of these bearer tokens, except for /health and /metrics "
        "(default: $MINISPEC_API_KEY or $VLLM_API_KEY)",
    )
    allowed_origins: Sequence[str] = option(
        (),
        "an origin whose pages may call this server, or *; several as a JSON list, or repeated",
        metavar="ORIGIN",
    )

    # What the answers hold.
    served_model_name: str | Sequence[str] | None = option(
        None, "the model's names in the API; answers carry the first (default: --model)"
    )
    reasoning_parser: str | None = option(
        None, "return <think> text apart from the answer", choices=("qwen3", "deepseek_r1")
    )
    tool_call_parser: str | None = option(
        None,
        "the model's format of tool calls; Qwen's is hermes, and Qwen3-Coder's qwen3_coder",
        choices=("hermes", "llama3_json", "qwen3_coder"),
        aliases={"qwen3_xml": "qwen3_coder"},
    )
    enable_auto_tool_choice: bool = option(False, "let the model decide whether to call a tool")
    enable_prompt_tokens_details: bool = option(True, "report cached tokens in a request's usage")
    max_logprobs: int = option(-1, "lower the limit on alternatives at a token; -1 does not", ge=-1)

    # Load and shutdown.
    max_queued_requests: int = option(4096, "open sequences beyond which requests get a 429", ge=1)
    request_memory_mb: int = option(
        2048, "memory that all open requests may hold together, beyond which they get a 429", ge=1
    )
    drain_timeout_s: float = option(30.0, "seconds that SIGTERM lets open requests run on", ge=0)
    step_timeout_s: float | None = option(
        None,
        "end the server, with status 1, if a step takes longer "
        "(default: 300, or what a slow CPU needs for the largest step)",
        gt=0,
    )

    # The log.
    enable_access_log: bool = option(False, "log every request, and not only those that fail")
    log_interval_s: float = option(10.0, "seconds between status lines while busy", gt=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        origins = [each for text in _strings(self.allowed_origins) for each in _origins(text)]
        object.__setattr__(self, "allowed_origins", tuple(origins))
        object.__setattr__(self, "served_model_name", _strings(self.served_model_name) or None)
        if self.api_key is not None:
            keys = [self.api_key] if isinstance(self.api_key, str) else self.api_key or [""]
            object.__setattr__(self, "api_key", tuple(dict.fromkeys(map(_api_key, keys))))

    def model_names(self, model: str) -> tuple[str, ...]:
        """The names that requests may give. Answers and metrics carry the first."""
        return _strings(self.served_model_name) or (model,)

    @property
    def api_keys(self) -> tuple[str, ...]:
        """A request needs one of them, if there are any."""
        return _strings(self.api_key)


def _strings(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [value] if isinstance(value, str) else value or ()))


def _api_key(text: str) -> str:
    """As a client can send it. No message shows a key."""
    key = text.strip()
    if not key:
        raise ConfigError(
            "api_key must not be empty; to serve without a key, leave it out", "api_key"
        )
    if not key.isprintable():
        raise ConfigError("api_key must be one line; give several keys as a list", "api_key")
    return key


def _origins(text: str) -> list[str]:
    """One origin or a JSON list, each as a browser would send it."""
    wanted = f"""origins like https://example.com, or a JSON list like '["*"]', not {text!r}"""
    try:
        listed = json.loads(text) if text.lstrip().startswith("[") else [text]
    except json.JSONDecodeError as error:
        raise ConfigError(f"allowed_origins must be {wanted}", "allowed_origins") from error
    origins = [str(each).lower().removesuffix("/") for each in listed]
    if not all(re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*,\s]+", each) for each in origins):
        raise ConfigError(f"allowed_origins must be {wanted}", "allowed_origins")
    return origins
