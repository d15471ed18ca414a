"""A head's keys and values for committed positions, which need no attention to compute."""

import torch

from minispec.engine.model.architecture import Architecture
from minispec.engine.model.linear import Kernels
from minispec.engine.model.rotary import HeadNorm, pair_up, rotate
from minispec.engine.model.weights import Weights


class ContextWriter:
    """All of a head's layers read the same input there, so one product serves them all."""

    def __init__(self, arch: Architecture, weights: Weights, kernels: Kernels, inputs: int) -> None:
        self._shape = (2, arch.num_layers, arch.num_kv_heads, arch.head_dim)
        dim = arch.head_dim

        def read(name: str, *shape: int) -> torch.Tensor:
            names = [f"layers.{layer}.self_attn.{name}.weight" for layer in range(arch.num_layers)]
            return torch.cat([weights.read(each, shape) for each in names])

        keys, values = (
            read(name, arch.num_kv_heads * dim, inputs) for name in ("k_proj", "v_proj")
        )
        self._project = kernels.linear(torch.cat([pair_up(keys, dim), values]))
        self._norm = None
        if arch.qk_norm:
            by_layer = pair_up(read("k_norm", dim), dim).view(-1, dim)
            weight = kernels.place(by_layer.repeat_interleave(arch.num_kv_heads, 0))
            self._norm = HeadNorm(weight, arch.norm_eps, kernels.norm(weight, arch.norm_eps))

    def __call__(self, inputs: torch.Tensor, rotation: torch.Tensor) -> torch.Tensor:
        """[tokens, 2, layers, kv_heads, dim], as `Attention.store` takes them."""
        kv = self._project(inputs).view(-1, *self._shape)
        rotate(kv[:, 0].flatten(1, 2), self._norm, rotation)
        return kv
