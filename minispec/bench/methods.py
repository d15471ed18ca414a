"""What a name in `--methods` stands for."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.config.plugins import is_plugin, load_class
from minispec.spec.policy.builtin import POLICIES, make_policy

METHODS = ("plain", "standalone", "standalone-auto", "ngram", *POLICIES)
IN_PROCESS_POLICIES = {"standalone": "ordinary", "standalone-auto": "auto"}
NO_DRAFT_MODEL = dict.fromkeys(("model", "quantization", "simulated_gpu", "simulated_pass_ms"))
# These belong to the draft model that a head is compared with.
NOT_FOR_A_HEAD = dict.fromkeys(
    ("quantization", "dtype", "device", "threads", "gpu_memory_utilization", "num_kv_blocks")
)


@dataclass(frozen=True)
class Method:
    """Written `NAME`, or `NAME@MODEL` for a draft model or head other than `--draft-model`."""

    kind: Literal["plain", "proposer", "in-process", "remote"]
    proposer: str | None = None  # ngram, or module:Class
    policy: str | None = None  # of the two kinds that draft with a model
    model: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Method":
        """Imports a user's class, to see what it is."""
        name, at, model = text.partition("@")
        if name in IN_PROCESS_POLICIES:
            method = cls("in-process", policy=IN_PROCESS_POLICIES[name], model=model or None)
        elif name in POLICIES or (is_plugin(name) and not _is_proposer(name)):
            make_policy(name)
            method = cls("remote", policy=name, model=model or None)
        elif name == "ngram" or is_plugin(name):
            method = cls("proposer", proposer=name, model=model or None)
        elif name == "plain":
            method = cls("plain")
        else:
            known = ", ".join(METHODS)
            raise ConfigError(f"--methods: {name!r} is not one of {known}, or module:Class")
        if at and name in ("plain", "ngram"):
            raise ConfigError(f"--methods: {name} takes no draft model")
        if at and not model:
            raise ConfigError(f"--methods: {text!r} lacks a model after the @")
        return method

    def has_head(self, target: EngineConfig, flags: SpeculativeConfig) -> bool:
        from minispec.spec.heads.load import names_head  # imports torch

        model = self.model or flags.model
        return bool(self.policy) and names_head(target, SpeculativeConfig(model=model))

    def settings(self, target: EngineConfig, flags: SpeculativeConfig) -> dict[str, Any]:
        """The fields of the target's `SpeculativeConfig`, but for a trace and a link's address."""
        if self.kind == "plain":
            return {}
        settings = asdict(flags) | {"method": self.proposer, "model": self.model or flags.model}
        if self.kind == "proposer":
            return settings if self.model else settings | NO_DRAFT_MODEL
        settings["policy"] = self.policy
        if self.kind == "remote":
            return settings | NO_DRAFT_MODEL | {"method": "remote"}
        if self.model and self.has_head(target, flags):
            return settings | NOT_FOR_A_HEAD
        return settings


def split_methods(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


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
