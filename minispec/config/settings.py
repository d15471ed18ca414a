"""The settings behind both the command-line flags and `LLM`'s keywords."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from minispec.api.drafts import MAX_BRANCHES, MAX_TREE_NODES
from minispec.api.errors import ConfigError
from minispec.api.options import check_names, check_options, option
from minispec.cli import vllm
from minispec.config.curves import parse_points
from minispec.config.plugins import is_plugin
from minispec.spec.policy.auto import Auto
from minispec.spec.policy.builtin import make_policy

DTYPES = ("auto", "float32", "float16", "bfloat16")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
DRAFTS, AUTO_DRAFTS = 3, Auto.default_num_drafts
BRANCHES, GPU_BRANCHES = 8, 24
SHARED_GPU_UTILIZATION = 0.08  # for a drafter on its target's GPU, unless they divide it
ATTENTION_BACKENDS = ("auto", "sdpa", "triton", "flash")
ATTENTION_ALIASES = {"TORCH_SDPA": "sdpa", "TRITON_ATTN": "triton", "FLASH_ATTN": "flash"}
SHORTEST_NGRAM, LONGEST_NGRAM, MAX_NGRAM = 2, 4, 16
MAX_NAME_CHARS = 64
HEADS = ("eagle3", "dflash", "dspark", "jetspec")
METHODS = ("remote", "draft_model", "ngram", *HEADS)


def _gpu_index(device: str) -> int | None:
    match = re.fullmatch(r"auto|cuda(?::([0-9]+))?", device)
    return int(match[1] or 0) if match else None


def _strings(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(filter(None, [value] if isinstance(value, str) else value or ()))


def _api_key(text: str) -> str:
    """As a client can send it. No message shows a key."""
    key = text.strip()
    if not key:
        raise ConfigError("api_key must not be empty; to serve without a key, leave it out")
    if not key.isprintable():
        raise ConfigError("api_key must be one line; give several keys as a list")
    return key


def _origins(text: str) -> list[str]:
    """One origin or a JSON list, each as a browser would send it."""
    wanted = f"""origins like https://example.com, or a JSON list like '["*"]', not {text!r}"""
    try:
        listed = json.loads(text) if text.lstrip().startswith("[") else [text]
    except json.JSONDecodeError as error:
        raise ConfigError(f"allowed_origins must be {wanted}") from error
    origins = [str(each).lower().removesuffix("/") for each in listed]
    if not all(re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*,\s]+", each) for each in origins):
        raise ConfigError(f"allowed_origins must be {wanted}")
    return origins


@dataclass(frozen=True)
class Config:
    _needless: ClassVar[Mapping[str, vllm.Needless]] = {}

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), os.PathLike):
                object.__setattr__(self, field.name, os.fspath(value))
        check_options(self, ConfigError)

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        options = vllm.own_options(options, {field.name for field in fields(cls)}, cls._needless)
        check_names(options, cls, ConfigError)
        return cls(**options)


@dataclass(frozen=True)
class EngineConfig(Config):
    """The model and its engine."""

    _needless = vllm.NEEDLESS

    model: str = option(help="a Hugging Face hub name, or a folder")
    device: str = option("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one")
    threads: int | None = option(
        None, "CPU threads (default: all cores, or a share beside a local draft link)", ge=1
    )
    dtype: str = option(
        "auto",
        "auto is the fast path; float32 is the exact one",
        choices=DTYPES,
        aliases=DTYPE_ALIASES,
    )
    quantization: str | None = option(
        None, "faster on a CPU, but changes this model's own answers", choices=("int8",)
    )
    load_format: str = option(
        "auto",
        "dummy makes up the weights, for timing",
        choices=("auto", "safetensors", "dummy"),
        aliases={"hf": "auto"},
    )
    max_model_len: int | None = option(
        None,
        "longest prompt plus output: 8192, 8K, or auto for what fits (default: the model's)",
        ge=2,
        suffixes=True,
    )
    max_num_seqs: int = option(256, "most sequences in one step", ge=1)
    max_num_batched_tokens: int | None = option(
        None, "most tokens in one step (default: 512 on a CPU, 8192 on a GPU)", ge=1, suffixes=True
    )
    block_size: int | None = option(
        None, "tokens in a KV block (default: 16, or 256 with flash-attn)", ge=1
    )
    num_kv_blocks: int | None = option(None, "size of the KV pool (default: by free memory)", ge=1)
    gpu_memory_utilization: float = option(
        0.9, "share of the GPU's memory to use, with a --draft-model on the same GPU", gt=0, le=1
    )
    clip_model_len: bool = option(False, "lower max_model_len to what the model and the pool hold")
    enable_prefix_caching: bool = option(True, "reuse the KV of prompts that start alike")
    enforce_eager: bool = option(False, "run without CUDA graphs")
    tensor_parallel_size: int = option(
        1,
        "or -tp: split the model over this many processes, one a GPU; --threads is for each",
        ge=1,
    )
    cluster_secret_file: str | None = option(
        None, "a file with a secret, the same on both sides, that secures the draft link"
    )
    seed: int | None = option(
        None, "makes requests without a seed repeatable, where their timing is", ge=0, le=2**63 - 1
    )
    simulated_pass_ms: str | None = option(
        None, "for benchmarks: no model, but a device busy this long by tokens, like 1:20,256:25"
    )
    attention_backend: str = option(
        "auto",
        "auto is triton on a GPU and sdpa on a CPU",
        choices=ATTENTION_BACKENDS,
        aliases=ATTENTION_ALIASES,
    )
    drafts_only: bool = option(False, flag=None)  # it has no users, and needs less in reserve
    revision: str | None = option(None, "a branch, tag or commit of the model on the hub")
    download_dir: str | None = option(None, "where downloads are kept (default: the hub's cache)")
    tokenizer: str | None = option(None, "a hub name or folder (default: the model's)")
    chat_template: str | None = option(None, "a Jinja template, or its file (default: the model's)")

    def __post_init__(self) -> None:
        if self.max_model_len == -1:  # vLLM's auto
            object.__setattr__(self, "max_model_len", None)
            object.__setattr__(self, "clip_model_len", True)
        super().__post_init__()
        parse_points("simulated_pass_ms", self.simulated_pass_ms)
        if self.simulated_pass_ms and self.tensor_parallel_size > 1:
            raise ConfigError("simulated_pass_ms stands for all ranks; drop tensor_parallel_size")

    @property
    def made_up(self) -> bool:
        """Whether it reads no weights, so that its text means nothing."""
        return self.load_format == "dummy" or bool(self.simulated_pass_ms)


@dataclass(frozen=True)
class SpeculativeConfig(Config):
    """Where the target gets its drafts."""

    _needless = vllm.NEEDLESS_SPECULATIVE

    method: str | None = option(
        None,
        f"{', '.join(METHODS)}, or a proposer as module:Class "
        "(default: remote with --draft-listen, else by the --draft-model, else none)",
        aliases={"ngram_gpu": "ngram"},
        flag="spec-method",
    )
    listen: str | None = option(
        None, "accept drafters at tcp://HOST:PORT or ipc://PATH", flag="draft-listen"
    )
    allow_insecure: bool = option(
        False, "listen beyond loopback without a secret", flag="allow-insecure-draft-link"
    )
    model: str | None = option(
        None,
        "draft with this model in this process or, with method remote, in a child process",
        flag="draft-model",
    )
    quantization: str | None = option(
        None, "for --draft-model", choices=("int8",), flag="draft-quantization"
    )
    policy: Any = option(
        "auto",
        "auto, ordinary, parallel, hybrid, pearl, minedraft, or your own as module:Class",
        flag="spec-policy",
    )
    num_speculative_tokens: int | None = option(
        None,
        f"drafts a round (default: {DRAFTS}); for auto, an upper bound (default: {AUTO_DRAFTS})",
        ge=1,
        le=31,
    )
    draft_timeout_ms: float | None = option(
        None, "longest wait for drafts (default: 4 target steps, at least 60 ms)", gt=0, le=600_000
    )
    breaker_failures: int = option(3, "timeouts in a row after which a drafter is rested", ge=1)
    breaker_cooldown: float = option(5.0, "seconds until a rested drafter is probed", ge=0)
    trace: str | None = option(None, "write one JSON line a round to this file")

    # For `model`. What is left at None follows the target.
    device: str | None = option(None, "for --draft-model", flag="draft-device")
    threads: int | None = option(None, "for a child drafter", ge=1, flag="draft-threads")
    dtype: str | None = option(
        None, "for --draft-model", choices=DTYPES, aliases=DTYPE_ALIASES, flag="draft-dtype"
    )
    gpu_memory_utilization: float | None = option(
        None,
        "a share of its own for --draft-model (default: on the target's GPU, part of the target's)",
        gt=0,
        le=1,
        flag="draft-gpu-memory-utilization",
    )
    synthetic_acceptance: float | None = option(None, ge=0, le=1, flag=None)
    simulated_pass_ms: str | None = option(None, flag=None)
    block_size: int | None = option(None, ge=1, flag=None)
    max_model_len: int | None = option(None, ge=2, flag=None)
    max_num_seqs: int | None = option(None, ge=1, flag=None)
    num_kv_blocks: int | None = option(None, ge=1, flag=None)
    context_keep_ratio: Any = option(1.0, flag=None)
    max_branches: int | None = option(None, ge=0, le=MAX_BRANCHES, flag=None)

    tree_nodes: int | None = option(
        None,
        "verify a tree of up to this many drafts, no deeper than --num-speculative-tokens "
        "(default: chains, but auto chooses); 0 for chains",
        ge=0,
        le=MAX_TREE_NODES,
        flag="spec-tree-nodes",
    )
    load_format: str | None = option(
        None,
        "for --draft-model; pt lets a head be read from a pickle, pytorch_model.bin",
        choices=("auto", "safetensors", "dummy", "pt"),
        flag="draft-load-format",
    )
    revision: str | None = option(None, "for --draft-model", flag="draft-revision")
    enforce_eager: bool | None = option(None, flag=None)
    attention_backend: str | None = option(
        None, choices=ATTENTION_BACKENDS, aliases=ATTENTION_ALIASES, flag=None
    )
    prompt_lookup_min: int | None = option(None, ge=1, le=MAX_NGRAM, flag=None)
    prompt_lookup_max: int | None = option(None, ge=1, le=MAX_NGRAM, flag=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model in ("ngram", "[ngram]") and self.method in (None, "ngram"):  # as in vLLM
            object.__setattr__(self, "method", "ngram")
            object.__setattr__(self, "model", None)
        if self.method is None:
            inferred = "remote" if self.listen else "draft_model" if self.model else None
            object.__setattr__(self, "method", inferred)
        elif self.method not in METHODS and not is_plugin(self.method):
            raise ConfigError(
                f"method must be one of {', '.join(METHODS)}, or module:Class, not {self.method!r}"
            )
        if self.method == "remote" and not (self.listen or self.model):
            raise ConfigError("method remote needs an address to listen at, or a draft model")
        if self.method in ("draft_model", *HEADS) and not self.model:
            raise ConfigError(f"method {self.method} needs a draft model")
        if self.method == "ngram" and self.model:
            raise ConfigError("method ngram takes no draft model")
        if (self.prompt_lookup_min or self.prompt_lookup_max) and self.method != "ngram":
            raise ConfigError("prompt_lookup_min and prompt_lookup_max are for method ngram")
        if not self.ngram_sizes:
            raise ConfigError("prompt_lookup_min must be at most prompt_lookup_max")
        if self.listen and self.method != "remote":
            raise ConfigError(f"method {self.method} takes no drafters, so it cannot listen")
        if self.trace and not self.method:
            raise ConfigError("a trace records speculative rounds, so it needs a drafter")
        if parse_points("simulated_pass_ms", self.simulated_pass_ms) and not self.model:
            raise ConfigError("a drafter's simulated_pass_ms needs a draft model")
        if self.quantization and not self.model:
            raise ConfigError(
                "draft quantization needs a draft model; a remote drafter sets its own"
            )

    @property
    def num_drafts(self) -> int:
        """`num_speculative_tokens`, or else the policy's own default."""
        policy = None if self.method == "ngram" else make_policy(self.policy)
        return self.num_speculative_tokens or getattr(policy, "default_num_drafts", DRAFTS)

    @property
    def ngram_sizes(self) -> range:
        """The lengths of match that method ngram looks for, the longest first."""
        longest = self.prompt_lookup_max or max(LONGEST_NGRAM, self.prompt_lookup_min or 0)
        shortest = self.prompt_lookup_min or min(SHORTEST_NGRAM, longest)
        return range(longest, shortest - 1, -1)

    def drafter_config(self) -> "DrafterConfig":
        """How `model` drafts."""
        return DrafterConfig(
            context_keep_ratio=self.context_keep_ratio,
            max_branches=self.max_branches,
            synthetic_acceptance=self.synthetic_acceptance,
        )

    def shares_gpu(self, target: EngineConfig) -> bool:
        """Whether `model` would be on one of the target's GPUs, on a machine that has any."""
        ours, first = _gpu_index(self.device or target.device), _gpu_index(target.device)
        if ours is None or first is None:
            return False
        return first <= ours < first + target.tensor_parallel_size

    def engine_config(self, target: EngineConfig) -> EngineConfig:
        """The settings of the engine that runs `model`."""
        assert self.model
        share = SHARED_GPU_UTILIZATION if self.shares_gpu(target) else target.gpu_memory_utilization
        load_format = "auto" if self.load_format == "pt" else self.load_format or target.load_format
        eager = target.enforce_eager if self.enforce_eager is None else self.enforce_eager
        attention = "auto" if self.device == "cpu" else target.attention_backend
        inherited = ("device", "threads", "dtype", "block_size", "max_model_len", "max_num_seqs")
        return EngineConfig(
            self.model,
            quantization=self.quantization,
            num_kv_blocks=self.num_kv_blocks,
            load_format=load_format,
            revision=self.revision,
            download_dir=target.download_dir,
            clip_model_len=True,
            enable_prefix_caching=target.enable_prefix_caching,
            enforce_eager=eager,
            gpu_memory_utilization=self.gpu_memory_utilization or share,
            cluster_secret_file=target.cluster_secret_file,
            seed=target.seed,
            simulated_pass_ms=self.simulated_pass_ms,
            attention_backend=self.attention_backend or attention,
            drafts_only=True,
            **{name: getattr(self, name) or getattr(target, name) for name in inherited},
        )


@dataclass(frozen=True)
class DrafterConfig(Config):
    """Whom the drafter drafts for."""

    target: Sequence[str] = option(
        (), "a target's --draft-listen address; may be repeated", metavar="ADDR"
    )
    fairness_interval: int = option(
        10, "a step for its own users after this many speculative steps", ge=1
    )
    max_branches: int | None = option(
        None,
        "outcomes of a verification to draft for in one spare step; 0 for none "
        f"(default: {BRANCHES} on a CPU, {GPU_BRANCHES} on a GPU)",
        ge=0,
        le=MAX_BRANCHES,
    )
    context_keep_ratio: Any = option(
        1.0, "share of a long prompt to keep, half from each end; auto compresses under load"
    )
    synthetic_acceptance: float | None = option(
        None, "for benchmarks only: spoil all but this share of the guesses", ge=0, le=1
    )
    session_idle_s: float = option(600.0, "seconds after which a silent session ends", gt=0)
    name: str | None = option(
        None, "in its targets' logs and metrics (default: host and port)", flag="drafter-name"
    )
    allow_insecure: bool = option(
        False, "dial with no secret, whoever listens there", flag="allow-insecure-draft-link"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name and not (len(self.name) <= MAX_NAME_CHARS and self.name.isprintable()):
            raise ConfigError(f"name must be at most {MAX_NAME_CHARS} printable characters")
        ratio = self.context_keep_ratio
        try:
            if ratio != "auto" and not 0 < (ratio := float(ratio)) <= 1:
                raise ValueError
        except (TypeError, ValueError):
            raise ConfigError(
                f"context_keep_ratio must be auto, or above 0 and at most 1, not {ratio!r}"
            ) from None
        object.__setattr__(self, "context_keep_ratio", ratio)


@dataclass(frozen=True)
class ServerConfig(Config):
    """The HTTP server."""

    host: str = option("127.0.0.1", "address to serve at")
    port: int = option(8000, "port to serve at; 0 takes a free one", ge=0, le=65535)
    served_model_name: str | Sequence[str] | None = option(
        None, "the model's names in the API; answers carry the first (default: --model)"
    )
    api_key: str | Sequence[str] | None = option(
        None,
        "require one of these bearer tokens, except for /health and /metrics "
        "(default: $MINISPEC_API_KEY or $VLLM_API_KEY)",
    )
    reasoning_parser: str | None = option(
        None, "return <think> text apart from the answer", choices=("qwen3", "deepseek_r1")
    )
    max_queued_requests: int = option(4096, "open sequences beyond which requests get a 429", ge=1)
    drain_timeout_s: float = option(30.0, "seconds that SIGTERM lets open requests run on", ge=0)
    log_interval_s: float = option(10.0, "seconds between status lines while busy", gt=0)
    tool_call_parser: str | None = option(
        None,
        "the model's format of tool calls; Qwen's is hermes",
        choices=("hermes", "llama3_json"),
    )
    enable_auto_tool_choice: bool = option(False, "let the model decide whether to call a tool")
    allowed_origins: Sequence[str] = option(
        (),
        "an origin whose pages may call this server, or *; several as a JSON list, or repeated",
        metavar="ORIGIN",
    )
    request_memory_mb: int = option(
        2048, "memory that all open requests may hold together, beyond which they get a 429", ge=1
    )
    enable_prompt_tokens_details: bool = option(True, "report cached tokens in a request's usage")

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
