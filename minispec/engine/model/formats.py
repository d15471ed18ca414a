"""Builds the decoder for the format of its weights. The decoder itself knows of none."""

import dataclasses

import torch

from minispec.engine.model.architecture import Architecture
from minispec.engine.model.attention import Attend
from minispec.engine.model.basis import Basis, WeightsInBasis, is_finite
from minispec.engine.model.decoder import Decoder, Taps
from minispec.engine.model.linear import Kernels, Linear
from minispec.engine.model.quantized import Matrix
from minispec.engine.model.readers import QuantizedWeights
from minispec.engine.model.weights import EMBEDDING, SafetensorsWeights, Weights
from minispec.engine.parallel.shard import Shard


def in_format(arch: Architecture, weights: Weights) -> Weights:
    if arch.scheme and isinstance(weights, SafetensorsWeights):
        return QuantizedWeights(weights, arch.scheme)
    return weights


def load_decoder(arch: Architecture, weights: Weights, kernels: Kernels, shard: Shard) -> Decoder:
    weights = in_format(arch, weights)
    if kernels.packing != "int8":
        return Decoder(arch, weights, kernels, shard)
    if not is_finite(weights.read(EMBEDDING, (arch.vocab_size, arch.hidden_size))):
        kernels = GuardedKernels(**dataclasses.asdict(kernels))
    return DecoderInBasis(arch, weights, kernels, shard)


class DecoderInBasis(Decoder):
    """Its residual stream is in int8's basis. What it hands out is in the checkpoint's."""

    def __init__(
        self, arch: Architecture, weights: Weights, kernels: Kernels, shard: Shard
    ) -> None:
        self._basis = Basis(arch.hidden_size)
        super().__init__(arch, WeightsInBasis(weights, self._basis), kernels, shard)

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        taps: Taps | None = None,
    ) -> torch.Tensor:
        hidden = super().__call__(tokens, positions, attend, taps)
        if taps:
            taps.states.copy_(self._basis.leave(taps.states))
        return self._basis.leave(hidden)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._basis.enter(super().embed(tokens))


class GuardedKernels(Kernels):
    """For int8 with an embedding that is not finite. The guard slows a step, so others do without.

    A call's rows share one scale. A NaN row would spoil it for all, and come out finite itself.
    """

    def linear(
        self,
        weight: Matrix | list[Matrix],
        bias: torch.Tensor | None = None,
        outliers: bool = False,
    ) -> Linear:
        layer = super().linear(weight, bias, outliers)

        def guarded(x: torch.Tensor) -> torch.Tensor:
            damaged = ~x.isfinite().all(-1, keepdim=True)
            return layer(x.masked_fill(damaged, 0)).masked_fill_(damaged, torch.nan)

        return guarded
