"""Feed-forward blocks: a dense MLP, or a mixture of experts. Each returns a rank's partial sum."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F

from minispec.engine.device import hardware
from minispec.engine.model.architecture import Architecture
from minispec.engine.model.linear import Kernels, Linear
from minispec.engine.model.quantized import Matrix, Quantized
from minispec.engine.model.weights import Weights
from minispec.engine.parallel.shard import Shard

Pair = tuple[list[Matrix], Matrix]  # gate and up, each [inner, hidden]; down [hidden, inner]
# Runs rows that are sorted by expert: (rows [n, hidden], rows per expert) -> [n, hidden]
Experts = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def dense_mlp(
    arch: Architecture, weights: Weights, kernels: Kernels, shard: Shard, name: str
) -> Linear:
    pair = _read_pair(weights, name, arch.mlp_size, arch.hidden_size, shard)
    if not arch.mlp_bias:
        return _mlp(kernels, pair)
    size, part = (arch.mlp_size,), (shard.part(arch.mlp_size),)
    first = torch.cat(
        [weights.read(f"{name}.{each}_proj.bias", size, part) for each in ("gate", "up")]
    )
    last = weights.read(f"{name}.down_proj.bias", (arch.hidden_size,))
    return _mlp(kernels, pair, first, last if shard.rank == 0 else None)


class Mixture:
    """Every rank holds a slice of every expert, so ranks work equally whatever the routing."""

    def __init__(
        self, arch: Architecture, weights: Weights, kernels: Kernels, shard: Shard, name: str
    ):
        self.arch = arch
        router = weights.read(f"{name}.gate.weight", (arch.num_experts, arch.hidden_size))
        self.router = kernels.place(router)  # never packed: rounding here would change the experts
        pairs = (_read_expert(arch, weights, shard, name, e) for e in range(arch.num_experts))
        self.experts, self.waits_for_host = _choose_experts(kernels, pairs)
        self.route = kernels.fused.route if kernels.fused else route

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        active, normalise = self.arch.active_experts, self.arch.normalise_experts
        shares, order, counts = self.route(F.linear(x, self.router), active, normalise)
        results = self.experts(x[order // active], counts)
        results = torch.empty_like(results).index_copy_(0, order, results).view(len(x), active, -1)
        return torch.sum(results * shares[..., None], 1)


def route(
    logits: torch.Tensor, active: int, normalise: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The chosen experts' shares [tokens, active], their order by expert, and each one's count."""
    shares, chosen = logits.softmax(-1, dtype=torch.float32).topk(active)
    if normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    experts, order = chosen.flatten().sort()
    counts = experts.new_zeros(logits.shape[1])  # bincount would wait for the device
    counts.scatter_add_(0, experts, torch.ones_like(experts))
    return shares.to(logits.dtype), order, counts


def _choose_experts(kernels: Kernels, pairs: Iterable[Pair]) -> tuple[Experts, bool]:
    """Also returns whether they read the counts on the host, which no graph can."""
    if kernels.device.type == "cpu" and not kernels.keeps_quantized:
        return looped_experts(kernels, pairs), True
    pairs = list(pairs)
    gate_up = kernels.join([part for parts, _ in pairs for part in parts])
    down = kernels.join([part for _, part in pairs])
    if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
        return packed_experts(kernels, gate_up, down, len(pairs)), False
    if isinstance(gate_up, torch.Tensor) and isinstance(down, torch.Tensor):
        aligned = gate_up.shape[1] % 8 == down.shape[1] % 8 == 0
        if kernels.dtype == torch.bfloat16 and aligned:
            looping = hardware.describe_gpu(kernels.device).major not in (9, 10)  # within PyTorch
            return grouped_experts(kernels, gate_up, down, len(pairs)), looping
    return looped_experts(kernels, pairs), True


def looped_experts(kernels: Kernels, pairs: Iterable[Pair]) -> Experts:
    """One call for each expert that has tokens. This works with every kernel."""
    mlps = [_mlp(kernels, pair) for pair in pairs]

    def run(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        groups = zip(mlps, rows.split(counts.tolist()), strict=True)
        return torch.cat([mlp(group) for mlp, group in groups if len(group)])

    return run


def packed_experts(kernels: Kernels, gate_up: Quantized, down: Quantized, count: int) -> Experts:
    first, last = kernels.pack(gate_up, count), kernels.pack(down, count)
    gated = kernels.fused.gate if kernels.fused else gate
    return lambda rows, counts: last(gated(first(rows, counts)), counts)


def grouped_experts(
    kernels: Kernels, gate_up: torch.Tensor, down: torch.Tensor, count: int
) -> Experts:
    """Two kernels for all the experts, with the group sizes left on the device."""
    gate_up, down = (kernels.place(w).view(count, -1, w.shape[1]).mT for w in (gate_up, down))
    gated = kernels.fused.gate if kernels.fused else gate

    def run(rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        rows = F.pad(rows, (0, 0, 0, 1))  # `grouped_mm` asks for a last end below the row count
        return F.grouped_mm(gated(F.grouped_mm(rows, gate_up, offs=ends)), down, offs=ends)[:-1]

    return run


def gate(gate_up: torch.Tensor) -> torch.Tensor:
    gates, up = gate_up.chunk(2, -1)
    return F.silu(gates).mul_(up)


def _mlp(
    kernels: Kernels,
    pair: Pair,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> Linear:
    gate_up = kernels.linear(pair[0], gate_up_bias)
    down = kernels.linear(pair[1], down_bias, outliers=True)
    gated = kernels.fused.gate if kernels.fused else gate
    return lambda x: down(gated(gate_up(x)))


def _read_pair(weights: Weights, name: str, inner: int, hidden: int, shard: Shard) -> Pair:
    part = shard.part(inner)
    gate = weights.matrix(f"{name}.gate_proj.weight", (inner, hidden), (part,))
    up = weights.matrix(f"{name}.up_proj.weight", (inner, hidden), (part,))
    down = weights.matrix(f"{name}.down_proj.weight", (hidden, inner), (slice(None), part))
    return [gate, up], down


def _read_expert(
    arch: Architecture, weights: Weights, shard: Shard, name: str, expert: int
) -> Pair:
    """Checkpoints store experts one by one, or all of a layer's fused into two tensors."""
    count, inner, hidden = arch.num_experts, arch.expert_size, arch.hidden_size
    fused, down = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
    if fused not in weights and down not in weights:
        return _read_pair(weights, f"{name}.experts.{expert}", inner, hidden, shard)
    part = shard.part(inner)
    halves = (part, slice(inner + part.start, inner + part.stop))
    gate_up = [weights.matrix(fused, (count, 2 * inner, hidden), (expert, half)) for half in halves]
    columns = (expert, slice(None), part)
    return gate_up, weights.read(down, (count, hidden, inner), columns)
