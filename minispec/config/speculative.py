"""The settings of a target's speculation: `speculative_config`, and the flags for its keys."""

import re
from dataclasses import dataclass
from typing import Any

from minispec.api.drafts import MAX_BRANCHES, MAX_TREE_NODES
from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.config.base import Config
from minispec.config.curves import parse_points
from minispec.config.drafter import DrafterConfig
from minispec.config.engine import (
    ATTENTION_ALIASES,
    ATTENTION_BACKENDS,
    DTYPE_ALIASES,
    DTYPES,
    GPUS,
    KV_CACHE_ALIASES,
    KV_CACHE_DTYPES,
    QUANTIZATION_ALIASES,
    QUANTIZATIONS,
    EngineConfig,
)
from minispec.config.plugins import is_plugin

DRAFTS, AUTO_DRAFTS = 3, 7
SHARED_GPU_UTILIZATION = 0.08  # for a drafter on its target's GPU, unless they divide it
SHORTEST_NGRAM, LONGEST_NGRAM, MAX_NGRAM = 2, 4, 16
HEADS = ("eagle3", "dflash", "dspark", "jetspec")
METHODS = ("remote", "draft_model", "ngram", *HEADS)


def _gpu_index(device: str) -> int | None:
    match = re.fullmatch(r"auto|cuda(?::([0-9]+))?", device)
    return int(match[1] or 0) if match else None


@dataclass(frozen=True)
class SpeculativeConfig(Config):
    """Where the target gets its drafts."""

    method: str | None = option(
        None,
        f"{', '.join(METHODS)}, or a proposer as module:Class "
        "(default: remote with --draft-listen, else by the --draft-model, else none)",
        aliases={"ngram_gpu": "ngram"},
        flag="spec-method",
    )
    model: str | None = option(
        None,
        "draft with this model in this process or, with method remote, in a child process",
        flag="draft-model",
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
    tree_nodes: int | None = option(
        None,
        "verify a tree of up to this many drafts, no deeper than --num-speculative-tokens "
        "(default: chains, but auto chooses); 0 for chains",
        ge=0,
        le=MAX_TREE_NODES,
        flag="spec-tree-nodes",
    )
    trace: str | None = option(None, "write one JSON line a round to this file")

    # For remote drafters.
    listen: str | None = option(
        None, "accept drafters at tcp://HOST:PORT or ipc://PATH", flag="draft-listen"
    )
    allow_insecure: bool = option(
        False, "let anyone join the draft link, in the clear", flag="allow-insecure-draft-link"
    )
    draft_timeout_ms: float | None = option(
        None, "longest wait for drafts (default: 4 target steps, at least 60 ms)", gt=0, le=600_000
    )
    breaker_failures: int = option(3, "timeouts in a row after which a drafter is rested", ge=1)
    breaker_cooldown: float = option(5.0, "seconds until a rested drafter is probed", ge=0)

    # For method ngram.
    prompt_lookup_min: int | None = option(None, ge=1, le=MAX_NGRAM, flag=None)
    prompt_lookup_max: int | None = option(None, ge=1, le=MAX_NGRAM, flag=None)

    # For `model`. What is left at None follows the target.
    revision: str | None = option(None, "for --draft-model", flag="draft-revision")
    hf_overrides: Any = option(None, flag=None)
    load_format: str | None = option(
        None,
        "for --draft-model; pt lets a head be read from a pickle, pytorch_model.bin",
        choices=("auto", "safetensors", "dummy", "pt"),
        flag="draft-load-format",
    )
    dtype: str | None = option(
        None, "for --draft-model", choices=DTYPES, aliases=DTYPE_ALIASES, flag="draft-dtype"
    )
    quantization: str | None = option(
        None,
        "for --draft-model, which does not follow the target's",
        choices=QUANTIZATIONS,
        aliases=QUANTIZATION_ALIASES,
        flag="draft-quantization",
    )
    kv_cache_dtype: str | None = option(
        None,
        "for --draft-model",
        choices=KV_CACHE_DTYPES,
        aliases=KV_CACHE_ALIASES,
        flag="draft-kv-cache-dtype",
    )
    device: str | None = option(None, "for --draft-model", flag="draft-device")
    threads: int | None = option(None, "for a child drafter", ge=1, flag="draft-threads")
    attention_backend: str | None = option(
        None, choices=ATTENTION_BACKENDS, aliases=ATTENTION_ALIASES, flag=None
    )
    enforce_eager: bool | None = option(None, flag=None)
    simulated_gpu: str | None = option(None, choices=GPUS, flag=None)
    simulated_pass_ms: str | None = option(None, flag=None)
    max_model_len: int | None = option(None, ge=2, flag=None)
    max_num_seqs: int | None = option(None, ge=1, flag=None)
    block_size: int | None = option(None, ge=1, flag=None)
    num_kv_blocks: int | None = option(None, ge=1, flag=None)
    gpu_memory_utilization: float | None = option(
        None,
        "a share of its own for --draft-model (default: on the target's GPU, part of the target's)",
        gt=0,
        le=1,
        flag="draft-gpu-memory-utilization",
    )
    context_keep_ratio: Any = option(1.0, flag=None)
    max_branches: int | None = option(None, ge=0, le=MAX_BRANCHES, flag=None)
    synthetic_acceptance: float | None = option(None, ge=0, le=1, flag=None)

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
                f"method must be one of {', '.join(METHODS)}, or module:Class, not {self.method!r}",
                "method",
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
        if self.simulated_gpu and not self.model:
            raise ConfigError("a drafter's simulated_gpu needs a draft model")
        if self.quantization and not self.model:
            raise ConfigError(
                "draft quantization needs a draft model; a remote drafter sets its own"
            )

    @property
    def ngram_sizes(self) -> range:
        """The lengths of match that method ngram looks for, the longest first."""
        longest = self.prompt_lookup_max or max(LONGEST_NGRAM, self.prompt_lookup_min or 0)
        shortest = self.prompt_lookup_min or min(SHORTEST_NGRAM, longest)
        return range(longest, shortest - 1, -1)

    def drafter_config(self) -> DrafterConfig:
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
        gpu = target.simulated_gpu
        inherited = ("device", "threads", "dtype", "block_size", "max_model_len", "max_num_seqs")
        return EngineConfig(
            self.model,
            quantization=self.quantization,
            kv_cache_dtype=self.kv_cache_dtype or target.kv_cache_dtype,
            num_kv_blocks=self.num_kv_blocks,
            load_format=load_format,
            revision=self.revision,
            hf_overrides=self.hf_overrides,
            download_dir=target.download_dir,
            clip_model_len=True,
            enable_prefix_caching=target.enable_prefix_caching,
            enforce_eager=eager,
            gpu_memory_utilization=self.gpu_memory_utilization or share,
            cluster_secret_file=target.cluster_secret_file,
            seed=target.seed,
            simulated_gpu=self.simulated_gpu or (None if self.simulated_pass_ms else gpu),
            simulated_pass_ms=self.simulated_pass_ms,
            attention_backend=self.attention_backend or attention,
            drafts_only=True,
            **{name: getattr(self, name) or getattr(target, name) for name in inherited},
        )
