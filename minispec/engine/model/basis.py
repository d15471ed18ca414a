"""A change of basis that spreads a vector's few large channels over all of them, for int8.

One scale serves all the activations of an int8 layer, so their largest channels leave the others
only a few levels. An orthogonal map changes no norm, so the residual stream can stay in another
basis through all the layers, and the map goes into their weights at no cost to a step.
The idea is QuaRot's (Ashkboos et al. 2024).
"""

import math

import torch

from minispec.api.errors import CheckpointError
from minispec.engine.model.weights import EMBEDDING, Index, Weights

NORMS = {"self_attn": "input_layernorm.weight", "mlp": "post_attention_layernorm.weight"}
WRITERS = ("o_proj", "down_proj")  # of the residual stream; a block's other matrices read it


class Basis:
    """Fixed random signs, then a Hartley transform, along the last dimension."""

    def __init__(self, size: int) -> None:
        self.size = size
        bits = torch.randint(2, (size,), generator=torch.Generator().manual_seed(0))
        self._signs = 2.0 * bits - 1

    def enter(self, x: torch.Tensor) -> torch.Tensor:
        return _hartley(x * self._signs)

    def leave(self, x: torch.Tensor) -> torch.Tensor:
        return _hartley(x).mul_(self._signs)


class WeightsInBasis(Weights):
    """A model's weights, with those of its layers made for a residual stream in `basis`.

    A norm's weight belongs to the old channels, so it moves into the matrices that follow it.
    """

    def __init__(self, weights: Weights, basis: Basis) -> None:
        self._weights = weights
        self._basis = basis

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def read(self, name: str, shape: tuple[int, ...], part: Index = ()) -> torch.Tensor:
        tensor = self._weights.read(name, shape, part)
        if name != EMBEDDING and not is_finite(tensor):  # int8 would turn its NaNs into numbers
            raise CheckpointError(f"{name} holds a number that is not finite")
        if not name.startswith("model.layers."):
            return tensor
        tensor, basis = tensor.float(), self._basis
        _, _, layer, block, *rest = name.split(".")
        if block not in NORMS:
            return torch.ones_like(tensor)
        if any(writer in rest for writer in WRITERS):
            return basis.enter(tensor.t()).t().contiguous()
        if tensor.dim() == 1:  # a reader's bias, or a norm within the block
            return tensor
        norm = self._weights.read(f"model.layers.{layer}.{NORMS[block]}", (basis.size,))
        return basis.enter(tensor * norm)


def is_finite(tensor: torch.Tensor) -> bool:
    return all(map(math.isfinite, tensor.aminmax()))


def _hartley(x: torch.Tensor) -> torch.Tensor:
    """Orthogonal, its own inverse, and of any size."""
    if not x.numel():  # which MKL refuses
        return x.clone()
    spectrum: torch.Tensor = torch.fft.fft(x, norm="ortho")
    return spectrum.real - spectrum.imag
