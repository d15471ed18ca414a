"""Reads a checkpoint's `quantization_config`, and refuses what no reader handles."""

from collections.abc import Callable
from typing import Any, NamedTuple

from minispec.api.errors import CheckpointError, ConfigError
from minispec.api.options import is_kind

GROUP = 128  # the most inputs that share a scale on a GPU
CODE_BYTES = {"fp8": 1.0, "int8": 1.0, "int4": 0.5}
COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")

Block = tuple[int, int]  # the outputs and the inputs that share a scale; 0 stands for all


class Scheme(NamedTuple):
    """What a config promises. Modules may differ, so each is judged by its own tensors."""

    method: str | None  # None: a float checkpoint, quantized while it loads
    kind: str  # fp8, int8 or int4; the widest, if there are several
    blocks: tuple[Block, ...] = ()
    symmetric: bool = True  # some modules are, at least
    shuffled: bool = False  # every module says which group each input is in
    zeros_less_one: bool = False  # as the first version of GPTQ stores them

    @property
    def bytes_per_weight(self) -> float:
        """On a GPU, where a group has a float32 scale and, unless it is FP8, a zero."""
        group = min([GROUP, *(inputs for _, inputs in self.blocks if inputs)])
        return CODE_BYTES[self.kind] + (4 if self.kind == "fp8" else 5) / group


def choose_scheme(stored: Scheme | None, quantization: str | None) -> Scheme | None:
    """The setting quantizes a float checkpoint. Of a quantized one it may only say what it is."""
    if not stored and quantization in CODE_BYTES:
        return Scheme(None, quantization)
    if quantization and not (stored and quantization in (stored.method, stored.kind)):
        found = f"{stored.kind} in the format {stored.method}" if stored else "not quantized"
        raise ConfigError(
            f"quantization is {quantization}, but the checkpoint is {found}; leave the setting out"
        )
    return stored


class _Fields:
    """An object in the config. Errors name a field by its whole path."""

    def __init__(self, raw: Any, path: str) -> None:
        if not isinstance(raw, dict):
            raise CheckpointError(f"{path} must be an object, not {raw!r:.80}")
        self.raw, self.path = raw, path

    def within(self, name: str) -> "_Fields":
        return _Fields(self.raw.get(name), f"{self.path}.{name}")

    def choice(self, name: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
        value = default if self.raw.get(name) is None else self.raw[name]
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.unsupported(name, f", only {', '.join(map(str, allowed))}")
        return value

    def absent(self, *names: str) -> None:
        for name in filter(self.raw.get, names):
            raise self.unsupported(name)

    def group(self) -> Block:
        size = self.raw.get("group_size", -1)
        if not is_kind(size, int) or not (size > 0 or size == -1):
            raise self.unsupported("group_size")
        return 1, max(0, size)

    def block(self, name: str) -> Block:
        match self.raw.get(name):
            case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
                return outputs, inputs
        raise self.unsupported(name, ", only two sizes")

    def unsupported(self, name: str, hint: str = "") -> CheckpointError:
        value = self.raw.get(name)
        return CheckpointError(f"{self.path}.{name} {value!r:.80} is not supported{hint}")


def read_scheme(config: dict[str, Any], where: str) -> Scheme | None:
    if not config.get("quantization_config"):
        return None
    fields = _Fields(config["quantization_config"], f"{where}: quantization_config")
    return _METHODS[fields.choice("quant_method", tuple(_METHODS))](fields)


def _fp8(fields: _Fields) -> Scheme:
    fields.choice("fmt", ("e4m3",), "e4m3")
    blocked = fields.raw.get("weight_block_size")
    return Scheme("fp8", "fp8", (fields.block("weight_block_size"),) if blocked else ())


def _awq(fields: _Fields) -> Scheme:
    fields.choice("bits", (4,))
    fields.choice("zero_point", (True,), True)
    for name in ("version", "format", "checkpoint_format"):
        fields.choice(name, ("gemm",), "gemm")
    return Scheme("awq", "int4", (fields.group(),), symmetric=False)


def _gptq(fields: _Fields) -> Scheme:
    fields.absent("is_marlin_format", "rotation", "adapter")
    fields.choice("pack_dtype", ("int32",), "int32")
    version = fields.choice("format", ("gptq", "gptq_v2"), "gptq")
    version = fields.choice("checkpoint_format", ("gptq", "gptq_v2"), version)
    bits, variants = fields.choice("bits", (4, 8)), [fields]
    if fields.raw.get("dynamic"):  # other settings for the modules that match a pattern
        dynamic = fields.within("dynamic")
        variants += [dynamic.within(pattern) for pattern, own in dynamic.raw.items() if own]
    return Scheme(
        "gptq",
        f"int{max(each.choice('bits', (4, 8), bits) for each in variants)}",
        tuple(each.group() for each in variants),
        symmetric=fields.choice("sym", (True, False), True),
        shuffled=fields.choice("desc_act", (True, False), False),
        zeros_less_one=version == "gptq",
    )


def _compressed_tensors(fields: _Fields) -> Scheme | None:
    fields.absent("transform_config", "sparsity_config")
    if not fields.raw.get("config_groups"):  # it only has scales for a KV cache
        return None
    layout = fields.choice("format", (*COMPRESSED_FORMATS, "mixed-precision"))
    groups = fields.within("config_groups")
    each = [_compressed_group(groups.within(name), layout) for name in groups.raw]
    return max(each, key=lambda scheme: CODE_BYTES[scheme.kind])._replace(
        blocks=tuple(block for scheme in each for block in scheme.blocks),
        symmetric=any(scheme.symmetric for scheme in each),
        shuffled=all(scheme.shuffled for scheme in each),
    )


def _compressed_group(group: _Fields, layout: str) -> Scheme:
    packed = group.choice("format", COMPRESSED_FORMATS, layout) == "pack-quantized"
    weights = group.within("weights")
    number = weights.choice("type", ("int",) if packed else ("int", "float"), "int")
    bits = weights.choice("num_bits", (4, 8) if packed else (8,), 8)
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    blocks = [weights.group()] if strategy == "group" else []
    blocks += [weights.block("block_structure")] if strategy == "block" else []
    return Scheme(
        "compressed-tensors",
        "fp8" if number == "float" else f"int{bits}",
        tuple(blocks),
        symmetric=weights.choice("symmetric", (True, False) if number == "int" else (True,), True),
        shuffled=weights.raw.get("actorder") in (True, "group", "dynamic"),
    )


_METHODS: dict[str, Callable[[_Fields], Scheme | None]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
