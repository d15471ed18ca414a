"""The forward pass of Llama, Qwen2, Qwen3 and Qwen3-MoE: one decoder with options.

Under tensor parallelism a rank holds some of the heads, a slice of each MLP and a slice of the
vocabulary. Each block ends with a sum over the ranks, after which all have the same hidden state.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from tqdm import tqdm

from minispec.engine.model.architecture import Architecture
from minispec.engine.model.attention import Attend, CacheShape
from minispec.engine.model.kv_scales import kv_scales
from minispec.engine.model.linear import Float16Linear, Kernels, Linear
from minispec.engine.model.mlp import Mixture, dense_mlp
from minispec.engine.model.quantized import Matrix
from minispec.engine.model.rotary import HeadNorm, pair_up, rotation_at
from minispec.engine.model.weights import EMBEDDING, HEAD, Index, Weights
from minispec.engine.parallel.shard import Shard

M = TypeVar("M", torch.Tensor, Matrix)
T = TypeVar("T")
ENDS = "ends"  # the part of a model that is in no layer


class Part(NamedTuple):
    """How a layer or the ends were built, and the weights that came of it, for `update.py`."""

    build: Callable[[Weights, Kernels], object]
    kept: list[torch.Tensor | Float16Linear]


class Taps(NamedTuple):
    """Where a pass leaves copies of the residual stream, as it enters each of some layers."""

    layers: Sequence[int]  # the number of layers stands for what leaves the last one
    states: torch.Tensor  # [tokens, layers, hidden]

    def take(self, layer: int, hidden: torch.Tensor) -> None:
        for column, tapped in enumerate(self.layers):
            if tapped == layer:
                self.states[:, column] = hidden


class Decoder:
    def __init__(
        self, arch: Architecture, weights: Weights, kernels: Kernels, shard: Shard
    ) -> None:
        self.arch = arch
        self.kernels = kernels
        self.shard = shard
        self.vocabulary = rows = shard.part(arch.vocab_size)
        self.ties_head = arch.tied_head and HEAD not in weights
        self.parts: dict[str, Part] = {}

        def add(name: str, build: Callable[[Weights, Kernels], T]) -> T:
            self.parts[name] = part = Part(build, [])
            return build(weights, replace(kernels, kept=part.kept))

        self.embedding, self.head, self.norm = add(ENDS, functools.partial(_read_ends, arch, rows))
        hide = True if shard.rank else None  # None: unless there is a terminal
        progress = tqdm(range(arch.num_layers), "loading", leave=False, disable=hide, delay=2)
        self.layers = []
        for index in progress:
            build = functools.partial(Layer, arch, shard=shard, index=index)
            self.layers.append(add(f"model.layers.{index}", build))
            torch.cuda.empty_cache()  # or the next weights would pin this layer's freed segments
        self.frequencies = torch.tensor(arch.rope_frequencies).to(kernels.device)
        self.cache_shape = CacheShape.of(arch, shard.size)
        if kernels.fp8_cache:
            scales = kv_scales(arch, weights).to(kernels.device)
            self.cache_shape = replace(self.cache_shape, scales=scales)
        self.kv_bytes_per_token = self.cache_shape.elements_per_token * kernels.kv_dtype.itemsize

    def __call__(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        taps: Taps | None = None,
    ) -> torch.Tensor:
        """The hidden states [tokens, hidden] of a flat batch."""
        hidden = self.embed(tokens)
        rotation = rotation_at(positions, self.frequencies, self.arch.rope_scale)
        run_layers(self.layers, hidden, rotation, attend, taps)
        return hidden

    def empty_taps(self, layers: Sequence[int], tokens: int) -> Taps | None:
        if not layers:
            return None
        shape, kernels = (tokens, len(layers), self.arch.hidden_size), self.kernels
        return Taps(layers, torch.empty(shape, dtype=kernels.dtype, device=kernels.device))

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In float32, [rows, vocabulary]."""
        return self.shard.join(self.head(self.norm(hidden)), self.arch.vocab_size).float()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.shard.size == 1:
            return self.embedding[tokens].to(self.kernels.dtype)
        rows = tokens - self.vocabulary.start
        ours = rows.clamp(0, len(self.embedding) - 1)
        embedded = self.embedding[ours].to(self.kernels.dtype)
        return self.shard.sum(embedded.masked_fill_((ours != rows)[:, None], 0))


def read_tables(
    arch: Architecture, weights: Weights, kernels: Kernels, rows: slice
) -> tuple[torch.Tensor, Linear]:
    """These rows of the embedding and of the output layer."""
    table = (arch.vocab_size, arch.hidden_size), (rows,)
    embedding = weights.read(EMBEDDING, *table)
    # A CPU keeps it as stored, as only a few rows are ever read. A GPU's tied head shares it.
    embedding = (kernels.keep if kernels.device.type == "cpu" else kernels.place)(embedding)
    weight = weights.read(HEAD, *table) if HEAD in weights or not arch.tied_head else embedding
    return embedding, kernels.output_layer(weight)


def _read_ends(
    arch: Architecture, rows: slice, weights: Weights, kernels: Kernels
) -> tuple[torch.Tensor, Linear, Linear]:
    norm = weights.read("model.norm.weight", (arch.hidden_size,))
    return *read_tables(arch, weights, kernels, rows), kernels.norm(norm, arch.norm_eps)


class Layer:
    def __init__(
        self,
        arch: Architecture,
        weights: Weights,
        kernels: Kernels,
        shard: Shard,
        index: int,
        inputs: int | None = None,
    ) -> None:
        """Its attention reads `inputs` numbers for each token, if not the hidden state."""
        self.index = index
        self.shard = shard
        ours = CacheShape.of(arch, shard.size)
        self.qkv_heads = ours.num_heads + 2 * ours.num_kv_heads
        self.dim = dim = arch.head_dim
        hidden, eps, prefix = arch.hidden_size, arch.norm_eps, f"model.layers.{index}"

        def read(name: str, *shape: int) -> torch.Tensor:
            return weights.read(f"{prefix}.{name}", shape)

        def qkv(read: Callable[[str, tuple[int, ...], Index], M], kind: str, *rest: int) -> list[M]:
            rotated = {"q_proj": arch.num_heads, "k_proj": arch.num_kv_heads}
            parts = []
            for name, count in (rotated | {"v_proj": arch.num_kv_heads}).items():
                rows = shard.part(count, dim)
                own = read(f"{prefix}.self_attn.{name}.{kind}", (count * dim, *rest), (rows,))
                parts.append(own[pair_up(torch.arange(len(own)), dim)] if name in rotated else own)
            return parts

        self.attention_norm = kernels.add_and_norm(read("input_layernorm.weight", hidden), eps)
        self.qkv = kernels.linear(
            qkv(weights.matrix, "weight", inputs or hidden),
            torch.cat(qkv(weights.read, "bias")) if arch.qkv_bias else None,
        )
        self.qk_norm = None
        if arch.qk_norm:
            q_norm = pair_up(read("self_attn.q_norm.weight", dim), dim)
            k_norm = pair_up(read("self_attn.k_norm.weight", dim), dim)
            by_head = [q_norm.expand(ours.num_heads, -1), k_norm.expand(ours.num_kv_heads, -1)]
            weight = kernels.place(torch.cat(by_head))
            self.qk_norm = HeadNorm(weight, eps, kernels.norm(weight, eps))
        shape, part = (hidden, arch.num_heads * dim), (slice(None), shard.part(arch.num_heads, dim))
        self.output = kernels.linear(
            weights.matrix(f"{prefix}.self_attn.o_proj.weight", shape, part),
            read("self_attn.o_proj.bias", hidden) if arch.output_bias and shard.rank == 0 else None,
        )
        self.mlp_norm = kernels.add_and_norm(read("post_attention_layernorm.weight", hidden), eps)
        build = Mixture if index in arch.expert_layers else dense_mlp
        self.mlp = build(arch, weights, kernels, shard, f"{prefix}.mlp")

    def __call__(
        self, hidden: torch.Tensor, inputs: torch.Tensor, rotation: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        """Add to `hidden` the attention over `inputs`. Returns the MLP's update, not yet added."""
        qkv = self.qkv(inputs).view(-1, self.qkv_heads, self.dim)
        attended = attend(self.index, qkv, self.qk_norm, rotation)
        normed = self.mlp_norm(hidden, self.shard.sum(self.output(attended)))
        return self.shard.sum(self.mlp(normed))


def run_layers(
    layers: Sequence[Layer],
    hidden: torch.Tensor,
    rotation: torch.Tensor,
    attend: Attend,
    taps: Taps | None = None,
) -> None:
    """In place. A layer's last update is added by the next layer's norm, which saves a kernel."""
    update = None
    for layer in layers:
        inputs = layer.attention_norm(hidden, update)
        del update  # or it would add to the MLP's peak of memory
        if taps:
            taps.take(layer.index, hidden)
        update = layer(hidden, inputs, rotation, attend)
    if update is not None:
        hidden += update
    if taps:
        taps.take(len(layers), hidden)
