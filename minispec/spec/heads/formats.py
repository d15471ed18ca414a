"""Reads the config of a head, in any of its published formats, and checks it against the target.

A head that is read wrongly raises no error and changes no output: it is only slow. So every field
must be one that we use or know to be harmless, and a missing one that engines differ on is refused.
"""

import logging
from dataclasses import dataclass
from typing import Any

from minispec.api.errors import CheckpointError
from minispec.api.options import is_kind
from minispec.engine.model.architecture import Architecture, architecture_of
from minispec.engine.model.files import ModelFiles
from minispec.spec.heads.window import ANY, Window

log = logging.getLogger(__name__)

# By `architectures`. The format of speculators has `speculators_model_type` instead.
KINDS = {
    "LlamaForCausalLM": "eagle3",
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "Qwen3Eagle3Model": "eagle3",
    "DFlashDraftModel": "dflash",
    "DSparkDraftModel": "dspark",
    "Qwen3DSparkModel": "dspark",
}
SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config")  # these override the top
MARKS = ("speculators_model_type", "draft_vocab_size", "target_layer_ids", "num_target_layers")
MARKOV_TYPES = ("vanilla", "gated", "rnn")
# Of bookkeeping, of training, or without effect unless a field that we refuse is set.
HARMLESS = """
    _name_or_path architectures attention_dropout attention_mode auto_map bos_token_id
    confidence_head_alpha dtype embed_requires_grad eos_token_id id2label initializer_range label2id
    loss_decay_gamma max_anchors max_window_layers model_type num_anchors pad_token_id
    pretraining_tp return_dict sliding_window sliding_window_non_causal speculators_version
    step_loss_decay tie_word_embeddings torch_dtype transformers_version ttt_length use_cache
""".split()  # noqa: SIM905
# Other values of these make another kind of head. The first five are Model Optimizer's.
USUAL_EAGLE = {
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
    "num_hidden_layers": 1,
    "draft_num_hidden_layers": 1,
    "use_aux_hidden_state": True,
}
REQUIRED: Any = object()  # as a field's default


@dataclass(frozen=True)
class HeadConfig:
    kinds: tuple[str, ...]  # the methods that may name it, its own first
    arch: Architecture  # of its own layers
    hidden_layers: tuple[int, ...]  # the target's, as `Proposer.hidden_layers` counts them
    target_hidden_size: int
    draft_vocab_size: int
    window: Window | None


@dataclass(frozen=True)
class EagleConfig(HeadConfig):
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


@dataclass(frozen=True)
class BlockConfig(HeadConfig):
    block_size: int
    mask_token_id: int
    causal: bool  # a slot sees no later one
    first_slot: int  # the one that gives the first draft: the anchor's, or the next
    embedding_scale: float
    logit_scale: float
    logit_cap: float  # 0: none
    markov_rank: int  # 0: each slot's logits stand alone
    markov_type: str
    confidence_head: bool
    confidence_with_markov: bool


def is_head(model: str | ModelFiles) -> bool:
    """Whether a model is meant as a head, be it of a kind that we lack."""
    raw = (ModelFiles(model) if isinstance(model, str) else model).read_json("config.json")
    named = any(each != "LlamaForCausalLM" and each in KINDS for each in _architectures(raw))
    return named or any(field in raw for field in (*MARKS, *SECTIONS))


def read_head_config(
    files: ModelFiles, target: Architecture, target_files: ModelFiles
) -> EagleConfig | BlockConfig:
    fields = Fields(files, target_files.name)
    kind = _kind(fields)
    config = _eagle(fields, target) if kind == "eagle3" else _block(fields, target, kind)
    fields.refuse_unread()
    meant_for = fields.verifier.rpartition("/")[2].casefold()
    if (
        meant_for
        and not target_files.local
        and not target_files.name.casefold().endswith(meant_for)
    ):
        log.warning("%s was trained for %s, not %s", files.name, fields.verifier, target_files.name)
    return config


class Fields:
    """A config's fields, whichever of its sections they are in. It knows which have been read."""

    def __init__(self, files: ModelFiles, target: str) -> None:
        self.where = f"config.json of {files.name}"
        self.target = target
        raw = files.read_json("config.json")
        self.architectures = _architectures(raw)
        self.speculators = "speculators_model_type" in raw
        self._values = {name: value for name, value in raw.items() if value is not None}
        self._paths: dict[str, str] = {}
        self._read = set(HARMLESS)
        for section in SECTIONS:
            for name, value in self.get(section, dict, {}).items():
                if value is not None:
                    self._values[name], self._paths[name] = value, f"{section}.{name}"
        verifier = self.get("speculators_config", dict, {}).get("verifier")
        named = verifier.get("name_or_path") if isinstance(verifier, dict) else None
        self.verifier = str(self.get("target_model_name_or_path", str, "") or named or "")

    def path(self, name: str) -> str:
        return self._paths.get(name, name)

    def get(self, name: str, kind: type, default: Any = REQUIRED) -> Any:
        self._read.add(name)
        if name not in self._values:
            if default is REQUIRED:
                raise self.error(name, "is missing")
            return default
        if not is_kind(self._values[name], kind):
            raise self.error(name, f"must be of type {kind.__name__}")
        return self._values[name]

    def number(self, name: str, least: int, default: Any = REQUIRED) -> int:
        value: int = self.get(name, int, default)
        if value < least:
            raise self.error(name, f"must be at least {least}")
        return value

    def choice(self, name: str, *supported: Any) -> Any:
        """The first is the default."""
        if (value := self.get(name, object, supported[0])) not in supported:
            raise self.error(name, f"is not supported, only {', '.join(map(repr, supported))}")
        return value

    def match(self, name: str, ours: int, targets: int) -> None:
        if ours != targets:
            raise self.error(name, f"is for another target: {self.target} has {targets}")

    def refuse_unread(self) -> None:
        for name, value in self._values.items():
            if value and name not in self._read:
                raise self.error(name, "is unknown, and may change the logits; if not, remove it")

    def error(self, name: str, problem: str) -> CheckpointError:
        value = f" {self._values[name]!r}" if name in self._values else ""
        return CheckpointError(f"{self.where}: {self.path(name)}{value} {problem}")


def _architectures(raw: dict[str, Any]) -> list[str]:
    names = raw.get("architectures")
    return [str(name) for name in names] if isinstance(names, list) else []


def _kind(fields: Fields) -> str:
    if fields.speculators:
        return str(fields.choice("speculators_model_type", "eagle3", "dflash", "dspark"))
    for name in fields.architectures:
        if name in KINDS:
            return KINDS[name]
    raise fields.error("architectures", f"is no head that we know: {', '.join(KINDS)}")


def _eagle(fields: Fields, target: Architecture) -> EagleConfig:
    for name, value in USUAL_EAGLE.items():
        fields.choice(name, value)
    qk_norm = "Qwen3Eagle3Model" in fields.architectures
    if fields.speculators:
        qk_norm = fields.choice("model_type", "qwen3", "llama") == "qwen3"
    arch = _layers(fields, target, 1, qk_norm)
    width = fields.number("target_hidden_size", 1, arch.hidden_size)
    stated = "hidden_size" if width == arch.hidden_size else "target_hidden_size"
    fields.match(stated, width, target.hidden_size)
    usual = [2, target.num_layers // 2, target.num_layers - 3]
    return EagleConfig(
        ("eagle3",),
        arch,
        _hidden_layers(fields, target, usual),
        width,
        fields.number("draft_vocab_size", 1, arch.vocab_size),
        _window(fields, 1),
        norm_before_residual=_disputed(fields, "norm_before_residual", False),
        norm_before_fc=fields.get("norm_before_fc", bool, False),
        fc_norm=fields.get("fc_norm", bool, False),
        norm_output=fields.get("norm_output", bool, False),
    )


def _block(fields: Fields, target: Architecture, kind: str) -> BlockConfig:
    arch = _layers(fields, target, fields.number("num_hidden_layers", 1), qk_norm=True)
    fields.match("hidden_size", arch.hidden_size, target.hidden_size)
    fields.choice("target_hidden_size", target.hidden_size)
    fields.choice("projector_type", "dspark" if kind == "dspark" else None)
    if kind == "dspark":
        from_anchor = _disputed(fields, "sample_from_anchor", True)
    else:
        from_anchor = fields.get("sample_from_anchor", bool, False)
    causal = fields.get("causal_head", bool, False) or fields.get("causal", bool, False)
    causal = fields.get("is_causal", bool, causal)
    if window := _window(fields, arch.num_layers):
        window = window._replace(ahead=_slots_ahead(fields, window))
    if (mask := fields.number("mask_token_id", 0)) >= arch.vocab_size:
        raise fields.error("mask_token_id", "is outside the vocabulary")
    rank = fields.number("markov_rank", 0, 0)
    markov_type = fields.choice("markov_head_type", *MARKOV_TYPES)
    if markov_type == "rnn" and not from_anchor:  # its trainer runs it over the unused slot too
        raise fields.error("markov_head_type", "is supported only with sample_from_anchor")
    trained = fields.get("confidence_head_alpha", float, 0) > 0  # SpecForge's default
    confidence_head = fields.get("enable_confidence_head", bool, trained)
    kinds: tuple[str, ...] = ("jetspec" if causal and kind == "dflash" else kind,)
    if kind == "dspark" and not rank and not confidence_head:  # as DeepSeek publishes DFlash
        kinds = ("dflash", "dspark")
    last, steps = target.num_layers - 3, arch.num_layers - 1
    spread = [round(1 + k * (last - 1) / steps) for k in range(steps + 1)] if steps else []
    return BlockConfig(
        kinds,
        arch,
        _hidden_layers(fields, target, [each + 1 for each in spread or [target.num_layers // 2]]),
        target.hidden_size,
        fields.number("draft_vocab_size", 1, arch.vocab_size),
        window,
        block_size=fields.number("block_size", 1 if from_anchor else 2),
        mask_token_id=mask,
        causal=causal,
        first_slot=0 if from_anchor else 1,
        embedding_scale=fields.get("input_embedding_scale", float, 1.0),
        logit_scale=fields.get("output_multiplier", float, 1.0),
        logit_cap=max(0.0, fields.get("final_logit_softcapping", float, 0.0)),
        markov_rank=rank,
        markov_type=markov_type,
        confidence_head=confidence_head,
        confidence_with_markov=fields.get("confidence_head_with_markov", bool, False) and rank > 0,
    )


def _layers(fields: Fields, target: Architecture, count: int, qk_norm: bool) -> Architecture:
    """The defaults are the heads' own, which are not those of Qwen3's config."""
    fields.match("vocab_size", fields.number("vocab_size", 1), target.vocab_size)
    layers = fields.get("num_target_layers", int, target.num_layers)
    fields.match("num_target_layers", layers, target.num_layers)
    hidden, heads = fields.number("hidden_size", 1), fields.number("num_attention_heads", 1)
    rope = fields.get("rope_scaling", dict, {}) | fields.get("rope_parameters", dict, {})
    raw = {
        "model_type": "qwen3" if qk_norm else "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": hidden,
        "intermediate_size": fields.number("intermediate_size", 1),
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": fields.number("num_key_value_heads", 1, heads),
        "head_dim": fields.number("head_dim", 2, hidden // heads),
        "hidden_act": fields.get("hidden_act", str, "silu"),
        "rms_norm_eps": fields.get("rms_norm_eps", float, 1e-6),
        "max_position_embeddings": fields.get("max_position_embeddings", int, target.max_positions),
        "rope_parameters": {"rope_theta": fields.get("rope_theta", float, 10_000.0), **rope},
    }
    fields.choice("partial_rotary_factor", 1)
    for name in ("attention_bias", "mlp_bias", "bias"):
        fields.choice(name, False)
    return architecture_of(raw, fields.where)


def _window(fields: Fields, count: int) -> Window | None:
    types = fields.get("layer_types", list, [])
    if any(each not in ("full_attention", "sliding_attention") for each in types):
        raise fields.error("layer_types", "is not supported, only full and sliding_attention")
    layers = tuple(index for index, each in enumerate(types) if each == "sliding_attention")
    if not layers:
        if fields.get("use_sliding_window", bool, False) and not types:
            raise fields.error("use_sliding_window", "needs layer_types")
        return None
    if len(types) != count:
        raise fields.error("layer_types", f"must have an entry for each of the {count} layers")
    fields.choice("use_sliding_window", True)
    return Window(layers, fields.number("sliding_window", 1), anchored=fields.speculators)


def _slots_ahead(fields: Fields, window: Window) -> int:
    """Unlike a block's other layers, the sliding ones are causal by default."""
    if fields.speculators:
        return ANY if fields.get("sliding_window_non_causal", bool, False) else 0
    fields.choice("sliding_window_non_causal", False)
    causal = fields.get("is_causal", bool, fields.get("causal", bool, True))
    return 0 if causal else window.size - 1


def _hidden_layers(fields: Fields, target: Architecture, usual: list[int]) -> tuple[int, ...]:
    """Some formats name the layer that a state enters, and others the one that it leaves."""
    eagle = "eagle_aux_hidden_state_layer_ids"
    shifts = {
        "target_layer_ids": 1,
        "aux_hidden_state_layer_ids": 0,
        eagle: int(fields.path(eagle).startswith("eagle_config")),
    }
    found = {}
    for name, shift in shifts.items():
        if listed := fields.get(name, list, None):
            if not all(is_kind(each, int) for each in listed):
                raise fields.error(name, "must be a list of numbers")
            found[name] = tuple(each + shift for each in listed)
    name, layers = next(iter(found.items()), ("target_layer_ids", tuple(usual)))
    if any(other != layers for other in found.values()):
        raise fields.error(name, f"contradicts {fields.path(list(found)[-1])}")
    # The last layer's output is refused too, as trainers differ on whether it is normalised.
    if not all(0 <= layer < target.num_layers for layer in layers):
        problem = f"the head reads the inputs of layers {list(layers)}"
        raise fields.error(name, f"is for another target: {problem}, of {target.num_layers}")
    return layers


def _disputed(fields: Fields, name: str, elsewhere: bool) -> bool:
    """A flag for which speculators and vLLM assume opposite values."""
    value = fields.get(name, bool, None if fields.speculators else elsewhere)
    if value is None:
        raise fields.error(name, "is missing, and engines differ on its default; add it")
    return bool(value)
