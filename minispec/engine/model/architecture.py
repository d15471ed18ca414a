"""Reads a model's configuration into the options of our one decoder."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from minispec.api.errors import CheckpointError, ConfigError, RequestError
from minispec.api.params import SamplingParams
from minispec.engine.model.files import GENERATION, ModelFiles
from minispec.engine.model.schemes import Scheme, read_scheme

log = logging.getLogger(__name__)

MODEL_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")
ROPE_TYPES = ("default", "linear", "yarn", "llama3")
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SAMPLING_DEFAULTS = {  # from the keys of generation_config.json to those of SamplingParams
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # [head_dim / 2]
    rope_scale: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool
    expert_layers: frozenset[int] = frozenset()  # the others have a dense MLP
    num_experts: int = 0
    active_experts: int = 0
    expert_size: int = 0
    normalise_experts: bool = False
    window: int | None = None  # some layers see only this many tokens, which we do not implement
    scheme: Scheme | None = None  # of a quantized checkpoint


@dataclass(frozen=True)
class GenerationDefaults:
    """What the model's authors recommend."""

    eos_token_ids: frozenset[int]
    sampling: dict[str, Any]  # keywords of SamplingParams


def read_architecture(files: ModelFiles) -> Architecture:
    raw = files.read_json("config.json")
    where = f"config.json of {files.name}"
    model_type = raw.get("model_type")
    if model_type not in MODEL_TYPES:
        raise CheckpointError(
            f"{where}: model_type {model_type!r} is not supported, only {', '.join(MODEL_TYPES)}"
        )
    if not all(name.endswith("ForCausalLM") for name in raw.get("architectures") or ()):
        raise CheckpointError(f"{where}: architectures {raw['architectures']} do not generate text")
    scheme = read_scheme(raw, where)
    return replace(architecture_of(raw, where), scheme=scheme)


def architecture_of(raw: dict[str, Any], where: str) -> Architecture:
    try:
        return _translate(AutoConfig.for_model(**raw))
    except Exception as error:  # transformers validates fields with error classes of its own
        raise CheckpointError(f"{where}: {' '.join(str(error).split())}") from error


def _translate(config: Any) -> Architecture:
    for name in SIZES:  # early versions of transformers 5 check none of them
        size = getattr(config, name)
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"hidden_act {config.hidden_act!r} is not supported, only silu")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads does not divide num_attention_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise ValueError(f"rope_type {rope['rope_type']!r} is not one of {', '.join(ROPE_TYPES)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("partial_rotary_factor is not supported")
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, torch.device("cpu"))
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    attention_bias = getattr(config, "attention_bias", False)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        qk_norm=config.model_type.startswith("qwen3"),
        qkv_bias=config.model_type == "qwen2" or attention_bias,
        output_bias=config.model_type != "qwen2" and attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        tied_head=config.tie_word_embeddings,
        window=_window(config),
        **(_experts(config) if config.model_type == "qwen3_moe" else {}),
    )


def _window(config: Any) -> int | None:
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = config.model_type != "llama" and "sliding_attention" in layer_types
    return config.sliding_window if slides and config.use_sliding_window else None


def _experts(config: Any) -> dict[str, Any]:
    step = config.decoder_sparse_step
    layers = range(step - 1, config.num_hidden_layers if config.num_experts else 0, step)
    return {
        "expert_layers": frozenset(layers) - set(config.mlp_only_layers or ()),
        "num_experts": config.num_experts,
        "active_experts": config.num_experts_per_tok,
        "expert_size": config.moe_intermediate_size,
        "normalise_experts": config.norm_topk_prob,
    }


def read_generation_defaults(
    files: ModelFiles, tokenizer_eos: int | None = None
) -> GenerationDefaults:
    """As in vLLM, every end token that is named anywhere counts, and `do_sample` does not."""
    name, given = GENERATION, files.overrides.get(GENERATION, {})
    if unused := sorted(given.keys() - {*SAMPLING_DEFAULTS, "eos_token_id"}):
        log.warning("ignoring %s in override_generation_config", unused)
    generation = (files.read_json(name) if files.find(name) else {}) | given
    named = [tokenizer_eos]
    for source in (files.read_json("config.json"), generation):
        eos = source.get("eos_token_id")
        named += eos if isinstance(eos, list) else [eos]
    eos_token_ids = frozenset(token for token in named if isinstance(token, int) and token >= 0)
    sampling = {}
    for key, parameter in SAMPLING_DEFAULTS.items():
        if generation.get(key) is None:
            continue
        try:
            SamplingParams(**{parameter: generation[key]})
        except RequestError as error:  # or every request that leaves it out would be refused
            if key in given:
                raise ConfigError(f"{key} in override_generation_config: {error}") from error
            raise CheckpointError(
                f"{key} in {name} of {files.name} is invalid: {error}; correct it with "
                "--override-generation-config"
            ) from error
        sampling[parameter] = generation[key]
    return GenerationDefaults(eos_token_ids, sampling)


def check_divisible(arch: Architecture, size: int) -> None:
    def fits(size: int) -> bool:
        kv_heads = arch.num_kv_heads
        return arch.num_heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)

    if not fits(size):
        sizes = ", ".join(str(other) for other in range(1, arch.num_heads + 1) if fits(other))
        raise ConfigError(
            f"tensor_parallel_size {size} does not divide {arch.num_heads} attention heads with "
            f"{arch.num_kv_heads} KV heads; this model can use {sizes}"
        )
