"""The settings of a model and its engine: a server's flags, and `LLM`'s keywords."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.config.base import Config
from minispec.config.curves import parse_points

DTYPES = ("auto", "float32", "float16", "bfloat16")
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
QUANTIZATIONS = ("fp8", "int8", "awq", "gptq", "compressed-tensors")
QUANTIZATION_ALIASES = {
    **dict.fromkeys(("awq_marlin", "auto_awq"), "awq"),
    **dict.fromkeys(("gptq_marlin", "auto_gptq", "moe_wna16"), "gptq"),
}
KV_CACHE_DTYPES, KV_CACHE_ALIASES = ("auto", "fp8"), {"fp8_e4m3": "fp8"}
GPUS = ("a100", "h100", "h200")
ATTENTION_BACKENDS = ("auto", "sdpa", "triton", "flash")
ATTENTION_ALIASES = {"TORCH_SDPA": "sdpa", "TRITON_ATTN": "triton", "FLASH_ATTN": "flash"}
JSON_SETTINGS = ("hf_overrides", "override_generation_config", "default_chat_template_kwargs")

JsonObject = str | Mapping[str, Any] | None  # a config keeps it as text, so that it never changes


def parse_object(name: str, value: JsonObject) -> dict[str, Any]:
    wanted = f"{name} must be a JSON object, not {value!r:.80}"
    try:
        text = value if isinstance(value, str) else json.dumps({} if value is None else value)
        parsed = json.loads(text)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{wanted}: {error}", name) from None
    if not isinstance(parsed, dict):
        raise ConfigError(wanted, name)
    return parsed


@dataclass(frozen=True)
class EngineConfig(Config):
    """The model and its engine."""

    # What is loaded.
    model: str = option(help="a Hugging Face hub name, or a folder")
    revision: str | None = option(None, "a branch, tag or commit of the model on the hub")
    download_dir: str | None = option(None, "where downloads are kept (default: the hub's cache)")
    tokenizer: str | None = option(None, "a hub name or folder (default: the model's)")
    chat_template: str | None = option(None, "a Jinja template, or its file (default: the model's)")
    hf_overrides: JsonObject = option(
        None, "fields that replace those of the model's config.json", metavar="JSON"
    )
    override_generation_config: JsonObject = option(
        None, "likewise for generation_config.json, the defaults of sampling", metavar="JSON"
    )
    default_chat_template_kwargs: JsonObject = option(
        None, "variables of the chat template, unless a request sets them", metavar="JSON"
    )
    load_format: str = option(
        "auto",
        "dummy makes up the weights, for timing",
        choices=("auto", "safetensors", "dummy"),
        aliases={"hf": "auto"},
    )
    dtype: str = option(
        "auto",
        "auto is the fast path; float32 is the exact one",
        choices=DTYPES,
        aliases=DTYPE_ALIASES,
    )
    quantization: str | None = option(
        None,
        "fp8 and int8 quantize a float checkpoint while loading, which changes this model's own "
        "answers; a quantized checkpoint needs no flag",
        choices=QUANTIZATIONS,
        aliases=QUANTIZATION_ALIASES,
    )
    kv_cache_dtype: str = option(
        "auto",
        "fp8 holds twice the tokens on a GPU, but changes this model's own answers",
        choices=KV_CACHE_DTYPES,
        aliases=KV_CACHE_ALIASES,
    )

    # Where it runs.
    device: str = option("auto", "cpu, cuda or cuda:N; auto takes a GPU if there is one")
    threads: int | None = option(
        None, "CPU threads (default: all cores, or a share beside a local draft link)", ge=1
    )
    tensor_parallel_size: int = option(
        1,
        "or -tp: split the model over this many processes, one a GPU; --threads is for each",
        ge=1,
    )
    attention_backend: str = option(
        "auto",
        "auto is triton on a GPU and sdpa on a CPU",
        choices=ATTENTION_BACKENDS,
        aliases=ATTENTION_ALIASES,
    )
    enforce_eager: bool = option(False, "run without CUDA graphs")
    simulated_gpu: str | None = option(
        None, "for benchmarks: no weights, but passes as long as this card's", choices=GPUS
    )
    simulated_pass_ms: str | None = option(
        None, "for benchmarks: no model, but a device busy this long by tokens, like 1:20,256:25"
    )

    # The size of a step and of the KV pool.
    max_model_len: int | None = option(
        None,
        "longest prompt plus output: 8192, 8K, or auto for what fits (default: the model's)",
        ge=2,
        suffixes=True,
    )
    clip_model_len: bool = option(False, "lower max_model_len to what the model and the pool hold")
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
    enable_prefix_caching: bool = option(True, "reuse the KV of prompts that start alike")
    drafts_only: bool = option(False, flag=None)  # it has no users, and needs less in reserve

    logprobs_mode: str = option(
        "raw_logprobs",
        "processed_logprobs are those that were sampled from, after penalties and filters",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    seed: int | None = option(
        None, "makes requests without a seed repeatable, where their timing is", ge=0, le=2**63 - 1
    )
    cluster_secret_file: str | None = option(
        None,
        "a file with a secret, the same on both sides, that secures the draft link "
        "(default on loopback: ~/.config/minispec/secret)",
    )

    def __post_init__(self) -> None:
        if self.max_model_len == -1:  # vLLM's auto
            object.__setattr__(self, "max_model_len", None)
            object.__setattr__(self, "clip_model_len", True)
        for name in JSON_SETTINGS:
            parsed = parse_object(name, getattr(self, name))
            object.__setattr__(self, name, json.dumps(parsed) if parsed else None)
        super().__post_init__()
        parse_points("simulated_pass_ms", self.simulated_pass_ms)
        if self.simulated_pass_ms and self.tensor_parallel_size > 1:
            raise ConfigError("simulated_pass_ms stands for all ranks; drop tensor_parallel_size")
        if self.simulated_pass_ms and self.simulated_gpu:
            raise ConfigError("simulated_gpu and simulated_pass_ms both price a pass; drop one")

    @property
    def simulated(self) -> bool:
        return bool(self.simulated_gpu or self.simulated_pass_ms)

    @property
    def made_up(self) -> bool:
        """Whether it reads no weights, so that its text means nothing."""
        return self.load_format == "dummy" or self.simulated
