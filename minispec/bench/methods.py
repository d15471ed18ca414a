"""What a name in `--methods` stands for."""

import dataclasses
import inspect
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.config.plugins import is_plugin, load_class, split_arguments
from minispec.spec.policy.builtin import POLICIES, make_policy

METHODS = ("plain", "standalone", "standalone-auto", "ngram", *POLICIES)
IN_PROCESS_POLICIES = {"standalone": "ordinary", "standalone-auto": "auto"}
NO_DRAFT_MODEL = dict.fromkeys(("model", "quantization", "simulated_gpu", "simulated_pass_ms"))
# These belong to the draft model that a head is compared with.
NOT_FOR_A_HEAD = dict.fromkeys(
    ("quantization", "dtype", "device", "threads", "gpu_memory_utilization", "num_kv_blocks")
)
SET_BY_THE_BENCH = ("method", "listen", "allow_insecure", "policy", "trace")
SETTINGS = {field.name for field in dataclasses.fields(SpeculativeConfig)}
MARK = re.compile(r"""(?<=[=\[({,:\s])("(\\.|[^"\\])*"|'(\\.|[^'\\])*')|[(),@]""")  # or a string


@dataclass(frozen=True)
class Method:
    """Written `NAME(ARGUMENTS)@MODEL`, where the model replaces `--draft-model`."""

    kind: Literal["plain", "proposer", "in-process", "remote"]
    proposer: str | None = None  # ngram, or module:Class
    policy: str | None = None  # of the two kinds that draft with a model
    model: str | None = None
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)  # to `SpeculativeConfig`

    @classmethod
    def parse(cls, text: str) -> "Method":
        """Imports a user's class, to see what it is."""
        call, *after = _split(text, "@")
        name, changes = split_arguments(call)
        if is_plugin(name):
            name, changes = _with_own_arguments(name, changes)
        model = "@".join(after) or None
        if name in IN_PROCESS_POLICIES:
            method = cls("in-process", None, IN_PROCESS_POLICIES[name], model, changes)
        elif name in POLICIES or (is_plugin(name) and not _is_proposer(name)):
            make_policy(name)
            method = cls("remote", None, name, model, changes)
        elif name == "ngram" or is_plugin(name):
            method = cls("proposer", name, None, model, changes)
        elif name == "plain":
            method = cls("plain")
        else:
            known = ", ".join(METHODS)
            raise ConfigError(f"--methods: {name!r} is not one of {known}, or module:Class")
        if after and name in ("plain", "ngram"):
            raise ConfigError(f"--methods: {name} takes no draft model")
        if after and not model:
            raise ConfigError(f"--methods: {text!r} lacks a model after the @")
        for key in changes:
            if name == "plain" or key in (*SET_BY_THE_BENCH, "model"):
                raise ConfigError(f"--methods: {call} cannot set {key}")
        return method

    def placed(self, target: EngineConfig, flags: SpeculativeConfig) -> "Method":
        """A user's policy gets a remote drafter, but a head runs in the target's process."""
        if is_plugin(self.policy) and self.has_head(target, flags):
            return dataclasses.replace(self, kind="in-process")
        return self

    def has_head(self, target: EngineConfig, flags: SpeculativeConfig) -> bool:
        from minispec.spec.heads.load import names_head  # imports torch

        model = self.model or flags.model
        return bool(self.policy) and names_head(target, SpeculativeConfig(model=model))

    def drafting(self, flags: SpeculativeConfig) -> SpeculativeConfig:
        """The flags, with its own model and arguments."""
        own = {"method": self.proposer, "model": self.model or flags.model}
        if self.kind == "proposer" and not self.model:
            own |= NO_DRAFT_MODEL
        return SpeculativeConfig.from_dict(asdict(flags) | own | self.changes)

    def settings(self, target: EngineConfig, flags: SpeculativeConfig) -> dict[str, Any]:
        """The fields of the target's `SpeculativeConfig`, but for a trace and a link's address."""
        if self.kind == "plain":
            return {}
        settings = asdict(self.drafting(flags))
        if self.kind == "proposer":
            return settings
        settings["policy"] = self.policy
        if self.kind == "remote":
            return settings | NO_DRAFT_MODEL | {"method": "remote"}
        if self.model and self.has_head(target, flags):
            return settings | NOT_FOR_A_HEAD | self.changes
        return settings


def split_methods(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in _split(text, ",")))


def _split(text: str, separator: str) -> list[str]:
    """Where it stands outside any arguments."""
    pieces, start, depth = [], 0, 0
    for mark in MARK.finditer(text):
        depth += (mark[0] == "(") - (mark[0] == ")" and depth > 0)
        if mark[0] == separator and not depth:
            pieces.append(text[start : mark.start()])
            start = mark.end()
    return [*pieces, text[start:]]


def _with_own_arguments(name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A class gets the arguments that it names, and those that are no settings. The rest remain."""
    signature = inspect.signature(load_class(name))
    own = {k: v for k, v in arguments.items() if k in signature.parameters or k not in SETTINGS}
    try:
        signature.bind(**dict.fromkeys({"config"} & signature.parameters.keys()) | own)
    except TypeError as error:
        raise ConfigError(f"cannot make a {name}: TypeError: {error}") from None
    written = ", ".join(f"{key}={value!r}" for key, value in own.items())
    rest = {key: value for key, value in arguments.items() if key not in own}
    return f"{name}({written})" if own else name, rest


def _is_proposer(name: str) -> bool:
    found = load_class(name)
    if callable(getattr(found, "plan", None)) and not hasattr(found, "propose"):
        return False
    from minispec.engine.proposer import Proposer

    if not issubclass(found, Proposer):
        raise ConfigError(
            f"{name} is neither a policy, with a plan method, nor a subclass of minispec.Proposer"
        )
    return True
