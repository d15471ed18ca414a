"""The scales of an FP8 cache, from the weights alone.

A normed input has a fixed length, which bounds every key and value. That bound becomes FP8's
largest number, so nothing is ever clipped. Usual sizes are about a hundredth of it, and FP8 keeps
its precision for a hundred times less again.
"""

import torch

from minispec.engine.model.architecture import Architecture
from minispec.engine.model.quantized import FP8_MAX
from minispec.engine.model.weights import Weights


def kv_scales(arch: Architecture, weights: Weights) -> torch.Tensor:
    """[layers, 2]: what each layer's keys and values are divided by."""
    outputs, inputs = arch.num_kv_heads * arch.head_dim, arch.hidden_size

    def bounds(layer: int) -> torch.Tensor:
        def read(name: str, *shape: int) -> torch.Tensor:
            return weights.read(f"model.layers.{layer}.{name}", shape).float()

        def largest(name: str) -> torch.Tensor:
            weight = read(f"{name}.weight", outputs, inputs)
            weight = weight * read("input_layernorm.weight", inputs)
            reach = weight.square().sum(1).mul(inputs).sqrt()
            return (reach + read(f"{name}.bias", outputs).abs() if arch.qkv_bias else reach).max()

        if arch.qk_norm:
            key = read("self_attn.k_norm.weight", arch.head_dim).abs().max() * arch.head_dim**0.5
        else:
            key = largest("self_attn.k_proj") * 2**0.5  # RoPE mixes two of them
        return torch.stack([key * arch.rope_scale, largest("self_attn.v_proj")])

    return torch.stack(list(map(bounds, range(arch.num_layers)))).clamp_min(1e-20) / FP8_MAX
