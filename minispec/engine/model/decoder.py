"""The forward pass of Llama, Qwen2 and Qwen3: one decoder with options."""

import torch
import torch.nn.functional as F

from minispec.engine.model.architecture import Architecture
from minispec.engine.model.attention import Attend, CacheShape
from minispec.engine.model.linear import Kernels
from minispec.engine.model.weights import Weights


class Decoder:
    def __init__(self, arch: Architecture, weights: Weights, kernels: Kernels) -> None:
        self.arch = arch
        self.kernels = kernels
        self.cache_shape = CacheShape(
            arch.num_layers, arch.num_heads, arch.num_kv_heads, arch.head_dim
        )
        table = (arch.vocab_size, arch.hidden_size)
        embedding = weights.read("model.embed_tokens.weight", table)
        stored_head = "lm_head.weight" in weights or not arch.tied_head
        self.head = kernels.linear(
            weights.read("lm_head.weight", table) if stored_head else embedding
        )
        self.embedding = embedding.to(kernels.device)  # as stored: only a few rows are ever read
        self.layers = [Layer(arch, weights, kernels, index) for index in range(arch.num_layers)]
        self.norm = kernels.norm(
            weights.read("model.norm.weight", (arch.hidden_size,)), arch.norm_eps
        )
        self.frequencies = torch.tensor(arch.rope_frequencies, device=kernels.device)

    def __call__(
        self, tokens: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        """Run a flat batch, and return the float32 logits [rows, vocabulary]."""
        hidden = self.embedding[tokens].to(self.kernels.dtype)  # [tokens, hidden]
        angles = positions[:, None, None] * self.frequencies
        rotation = torch.polar(torch.full_like(angles, self.arch.rope_scale), angles)
        for layer in self.layers:
            layer(hidden, rotation, attend)
        return self.head(self.norm(hidden[rows])).float()


class Layer:
    def __init__(self, arch: Architecture, weights: Weights, kernels: Kernels, index: int) -> None:
        self.arch = arch
        self.index = index
        hidden, dim = arch.hidden_size, arch.head_dim

        def read(name: str, *shape: int) -> torch.Tensor:
            return weights.read(f"model.layers.{index}.{name}", shape)

        def qkv(kind: str, *shape: int) -> torch.Tensor:
            q = read(f"self_attn.q_proj.{kind}", arch.num_heads * dim, *shape)
            k = read(f"self_attn.k_proj.{kind}", arch.num_kv_heads * dim, *shape)
            v = read(f"self_attn.v_proj.{kind}", arch.num_kv_heads * dim, *shape)
            return torch.cat([pair_up(q, dim), pair_up(k, dim), v])

        def gate_up(kind: str, *shape: int) -> torch.Tensor:
            names = (f"mlp.gate_proj.{kind}", f"mlp.up_proj.{kind}")
            return torch.cat([read(name, arch.mlp_size, *shape) for name in names])

        self.attention_norm = kernels.norm(read("input_layernorm.weight", hidden), arch.norm_eps)
        self.qkv = kernels.linear(qkv("weight", hidden), qkv("bias") if arch.qkv_bias else None)
        self.qk_norm = None
        if arch.qk_norm:
            q_norm = pair_up(read("self_attn.q_norm.weight", dim), dim).expand(arch.num_heads, -1)
            k_norm = pair_up(read("self_attn.k_norm.weight", dim), dim).expand(
                arch.num_kv_heads, -1
            )
            self.qk_norm = kernels.norm(torch.cat([q_norm, k_norm]), arch.norm_eps)
        self.output = kernels.linear(
            read("self_attn.o_proj.weight", hidden, arch.num_heads * dim),
            read("self_attn.o_proj.bias", hidden) if arch.output_bias else None,
        )
        self.mlp_norm = kernels.norm(read("post_attention_layernorm.weight", hidden), arch.norm_eps)
        self.gate_up = kernels.linear(
            gate_up("weight", hidden), gate_up("bias") if arch.mlp_bias else None
        )
        self.down = kernels.linear(
            read("mlp.down_proj.weight", hidden, arch.mlp_size),
            read("mlp.down_proj.bias", hidden) if arch.mlp_bias else None,
            outliers=True,
        )

    def __call__(self, hidden: torch.Tensor, rotation: torch.Tensor, attend: Attend) -> None:
        """Add this layer's two residuals to `hidden`."""
        heads, kv_heads = self.arch.num_heads, self.arch.num_kv_heads
        qkv = self.qkv(self.attention_norm(hidden)).view(
            -1, heads + 2 * kv_heads, self.arch.head_dim
        )
        qk = qkv.narrow(1, 0, heads + kv_heads)
        if self.qk_norm:
            qk.copy_(self.qk_norm(qk))
        if qk.dtype == torch.float32:
            qk.view(torch.complex64).mul_(rotation)
        else:
            qk.copy_(qk.float().view(torch.complex64).mul_(rotation).view(torch.float32))
        hidden += self.output(attend(self.index, *qkv.split_with_sizes([heads, 2 * kv_heads], 1)))
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, -1)
        hidden += self.down(F.silu(gate).mul_(up))


def pair_up(rows: torch.Tensor, head_dim: int) -> torch.Tensor:
    """Reorder each head's rows from (0, 1, 2, …) to (0, half, 1, half + 1, …).

    RoPE rotates dimension i with i + half. As neighbours they are one complex number, and RoPE is
    one multiplication. Queries and keys are reordered alike, so their products do not change.
    """
    return torch.unflatten(rows, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
