"""Reads the modules of a quantized checkpoint, each format's by a small function."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from minispec.api.errors import CheckpointError
from minispec.engine.model.quantized import FP8, ZEROS, Matrix, Quantized, unpack
from minispec.engine.model.schemes import Scheme
from minispec.engine.model.weights import FLOATS, Index, SafetensorsWeights, Weights

WORDS = ("I32",)
# By format, the last parts of the names of a quantized module's tensors.
TENSORS = {
    "fp8": ("weight_scale", "weight_scale_inv"),
    "compressed-tensors": (
        *("weight_scale", "weight_zero_point"),
        *("weight_packed", "weight_shape", "weight_g_idx"),
    ),
    "awq": ("qweight", "qzeros", "scales"),
    "gptq": ("qweight", "qzeros", "scales", "g_idx"),
}
FLOAT_TENSORS = ("weight", "bias", "inv_freq", "gate_up_proj", "down_proj")
# Activations are never quantized, and an FP8 cache has scales of our own.
UNUSED_TENSORS = tuple(
    f"{what}_{kind}"
    for what in ("input", "output", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "zero_point")
)


class QuantizedWeights(Weights):
    def __init__(self, stored: SafetensorsWeights, scheme: Scheme) -> None:
        self._stored, self._scheme = stored, scheme
        self._own = TENSORS[scheme.method or ""]
        for name in stored:
            if name.rpartition(".")[2] not in (*self._own, *FLOAT_TENSORS, *UNUSED_TENSORS):
                raise CheckpointError(
                    f"{stored.where(name)} is not supported in a checkpoint of {scheme.method}"
                )

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._is_quantized(name)

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        return unpack(self.matrix(name, shape, part))

    def matrix(self, name: str, shape: tuple[int, ...], part: Index = ()) -> Matrix:
        if len(shape) != 2 or not self._is_quantized(name):
            return self._stored.read(name, shape, part)
        rows, columns, *_ = (each for each in (*part, *[slice(None)] * 2) if type(each) is slice)
        prefix = name.removesuffix("weight")
        module = _Module(self._stored, self._scheme, prefix, shape[0], shape[1], rows, columns)
        if self._scheme.method in ("awq", "gptq"):
            return _read_awq(module) if self._scheme.method == "awq" else _read_gptq(module)
        return _read_packed(module) if module.has("weight_packed") else _read_bytes(module)

    def _is_quantized(self, name: str) -> bool:
        prefix = name.removesuffix("weight")
        return prefix != name and any(prefix + own in self._stored for own in self._own)


@dataclass(frozen=True)
class _Module:
    """A linear layer in the checkpoint, and the part of it that is wanted."""

    stored: SafetensorsWeights
    scheme: Scheme
    prefix: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice

    def has(self, name: str) -> bool:
        return self.prefix + name in self.stored

    @property
    def has_zeros(self) -> bool:
        """For compressed-tensors. Also true where the config promises them and they are missing."""
        return self.has("weight_zero_point") or not self.scheme.symmetric

    def read(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[str], *part: slice
    ) -> torch.Tensor:
        name = self.prefix + name
        return self.stored.read(name, shape or self.stored.shape(name), part, dtypes)

    def error(self, name: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.stored.where(self.prefix + name)} {fault}")

    def bits(self, name: str, dim: int) -> int:
        """Of the codes in this tensor, which is packed along the inputs, in dimension `dim`."""
        shape = self.stored.shape(self.prefix + name)
        for bits in (4, 8):
            if shape[dim : dim + 1] == (_words(self.inputs, bits),):
                return bits
        raise self.error(name, f"has shape {list(shape)}, which fits neither 4 nor 8 bits")

    def codes(self, name: str, bits: int, transposed: bool = False) -> torch.Tensor:
        """From words that are packed along the inputs. Only the wanted ones are read."""
        words, fields = _cover(self.columns, self.inputs, bits)
        step = -1 if transposed else 1
        shape, part = (self.outputs, _words(self.inputs, bits))[::step], (self.rows, words)[::step]
        packed = self.read(name, shape, WORDS, *part)
        return _fields(packed.T if transposed else packed, bits)[:, fields]

    def scales(self, name: str, transposed: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """Spread to [the wanted outputs, groups]. Also returns the group of each wanted input."""
        stored = self.read(name, None, FLOATS).float()
        scales = stored.reshape(-1, 1) if stored.dim() != 2 else stored.T if transposed else stored
        for outputs, inputs in (*self.scheme.blocks, (1, 0), (0, 0)):
            outputs, inputs = outputs or self.outputs, inputs or self.inputs
            if scales.shape == (-(-self.outputs // outputs), -(-self.inputs // inputs)):
                spread = scales[torch.arange(self.outputs)[self.rows] // outputs]
                return spread, self._groups(inputs, scales.shape[1])[self.columns]
        raise self.error(name, f"has shape {list(stored.shape)}, which config.json does not imply")

    def _groups(self, size: int, count: int) -> torch.Tensor:
        name = "g_idx" if self.scheme.method == "gptq" else "weight_g_idx"
        if not self.has(name) and not (self.scheme.shuffled and count > 1):
            return torch.arange(self.inputs) // size
        groups = self.read(name, (self.inputs,), ("I32", "I64")).long()
        if groups.min() < 0 or groups.max() >= count:
            raise self.error(name, f"names other groups than the {count} that have scales")
        return groups


def _read_bytes(module: _Module) -> Quantized:
    """Qwen's FP8, and the FP8 and W8A8 of compressed-tensors."""
    dtypes = ("F8_E4M3",) if module.scheme.method == "fp8" else ("F8_E4M3", "I8")
    shape = module.outputs, module.inputs
    weight = module.read("weight", shape, dtypes, module.rows, module.columns)
    # Despite its name, `weight_scale_inv` is a factor too.
    name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    scales, groups = module.scales(name)
    if module.has_zeros and module.read("weight_zero_point", None, dtypes).float().any():
        raise module.error("weight_zero_point", "is not supported, as the codes are not packed")
    kind = "fp8" if weight.dtype == FP8 else "int8"
    zeros = torch.full_like(scales, ZEROS[kind], dtype=torch.uint8)
    return Quantized(kind, weight.view(torch.uint8).add_(ZEROS[kind]), scales, zeros, groups)


def _read_packed(module: _Module) -> Quantized:
    """The W4A16 and W8A16 of compressed-tensors."""
    bits = module.bits("weight_packed", 1)
    scales, groups = module.scales("weight_scale")
    zeros = torch.full_like(scales, ZEROS[f"int{bits}"], dtype=torch.uint8)
    if module.has_zeros:
        shape = _words(module.outputs, bits), scales.shape[1]
        zeros = _fields(module.read("weight_zero_point", shape, WORDS).T, bits).T
        zeros = zeros[: module.outputs][module.rows]
    return Quantized(f"int{bits}", module.codes("weight_packed", bits), scales, zeros, groups)


def _read_gptq(module: _Module) -> Quantized:
    bits = module.bits("qweight", 0)
    scales, groups = module.scales("scales", transposed=True)
    words = module.read("qzeros", (scales.shape[1], _words(module.outputs, bits)), WORDS)
    # Some symmetric checkpoints claim the first version, and hold the second's zeros.
    centred = (_fields(words, bits)[:, : module.outputs] == ZEROS[f"int{bits}"]).all()
    if module.scheme.zeros_less_one and not (module.scheme.symmetric and centred):
        words += 0x11111111 if bits == 4 else 0x01010101  # a zero of 0 borrowed from its neighbour
    zeros = _fields(words, bits).T[: module.outputs][module.rows]
    codes = module.codes("qweight", bits, transposed=True)
    return Quantized(f"int{bits}", codes, scales, zeros, groups)


def _read_awq(module: _Module) -> Quantized:
    scales, groups = module.scales("scales", transposed=True)
    words, fields = _cover(module.rows, module.outputs, 4)

    def read(name: str, count: int, part: slice) -> torch.Tensor:
        """A word holds the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
        packed = module.read(name, (count, _words(module.outputs, 4)), WORDS, part, words)
        return torch.unflatten(_fields(packed, 4), 1, (-1, 2, 4)).mT.flatten(1)[:, fields].T

    codes = read("qweight", module.inputs, module.columns)
    return Quantized("int4", codes, scales, read("qzeros", scales.shape[1], slice(None)), groups)


def _words(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def _cover(part: slice, count: int, bits: int) -> tuple[slice, slice]:
    """The words that hold this part of `count` fields, and its place among their fields."""
    start, stop, _ = part.indices(count)
    first, skipped = divmod(start, 32 // bits)
    return slice(first, _words(stop, bits)), slice(skipped, skipped + stop - start)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of each row's words, from their low bits up, as uint8."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], 2).flatten(1)
