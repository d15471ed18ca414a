"""Sizes the KV pools from what the weights and the largest step leave of a device's memory.

An engine that has a GPU to itself measures its needs once it is loaded. A target and a drafter on
one GPU must divide it before either loads, so their needs are worked out from their shapes.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig
from minispec.engine.attention import backends
from minispec.engine.batch import Batch
from minispec.engine.device import hardware
from minispec.engine.model.architecture import Architecture, read_architecture
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.decoder import Decoder
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.linear import kernels_for
from minispec.engine.model.schemes import choose_scheme
from minispec.engine.model.weights import SafetensorsWeights
from minispec.engine.proposer import Proposer
from minispec.engine.runner.graphs import LOGIT_ROWS, CudaRecorder, Graphs, graph_sizes
from minispec.engine.runner.limits import MIN_PICKS, Limits
from minispec.engine.scheduler import SCORING_TOKENS

CPU_POOL_SHARE = 0.3  # of the memory left after loading, so that two servers fit on one machine
SAMPLING_COPIES, DRAFTING_COPIES = 4, 2  # of the float32 logits, at the peak
# Likewise in graphs' own pools, beside a buffer each: for the output layer, and for the draws.
OUTPUT_COPIES, SAMPLING_TAIL_COPIES, DRAFTING_TAIL_COPIES = 2, 2.25, 0.25
WORKSPACE_BYTES = 2**27  # cuBLAS's for two streams, attention's partial results, graphs' inputs
GRAPH_BYTES_PER_LAYER = 2**16  # the driver's, for each graph
CONTEXT_BYTES = 2**30  # the driver's, for a process with the kernels that it loads


class Needs(NamedTuple):
    """One engine's, on one GPU, in bytes."""

    weights: int
    reserve: int  # for its largest step, and for its graphs
    per_token: int  # of KV


NO_NEEDS = Needs(0, 0, 0)


def needs_of(proposers: Sequence[Proposer]) -> Needs:
    """What proposers take beside their target, on its rank 0. Their weights are there already."""
    return Needs(
        sum(proposer.loaded_bytes for proposer in proposers),
        sum(proposer.reserved_bytes for proposer in proposers),
        sum(proposer.kv_bytes_per_token for proposer in proposers),
    )


@contextlib.contextmanager
def must_fit(message: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(message) from error


def forget_closed_engines(device: torch.device) -> None:
    """Their tensors may hang in reference cycles, and would count as a GPU's other users."""
    if device.type == "cuda":
        gc.unfreeze()  # one that was dropped unclosed is still frozen; the next freezes anew
        gc.collect()
        torch.cuda.empty_cache()


def held_bytes(device: torch.device) -> int:
    """What this process holds of a GPU, once PyTorch has given back what it only caches."""
    if device.type == "cpu":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def pool_blocks(
    config: EngineConfig,
    model: Decoder,
    backend: backends.BackendChoice,
    limits: Limits,
    weights: int,
    beside: Needs = NO_NEEDS,
) -> int:
    """For an engine that is loaded, and whose weights took `weights` bytes of a GPU."""
    device, per_token = model.kernels.device, model.kv_bytes_per_token + beside.per_token
    if device.type == "cpu":
        spare = int(CPU_POOL_SHARE * hardware.available_memory() / model.shard.size)
    else:
        reserve = _measure_reserve(config, model, backend, limits) + beside.reserve
        weights += beside.weights
        needs = Needs(weights, reserve, per_token)
        free, total = torch.cuda.mem_get_info(device)
        share = min(int(config.gpu_memory_utilization * total), weights + free)
        spare = share - weights - needs.reserve
        if spare < per_token * backend.block_size:
            raise _no_room(config, device, [needs], share, total)
    return _blocks(spare // per_token, limits, backend.block_size)


def divide_gpu(
    target: EngineConfig,
    drafter: EngineConfig,
    device: torch.device,
    own_process: Sequence[bool],
    beside: Needs = NO_NEEDS,
) -> tuple[EngineConfig, EngineConfig]:
    """Both configs, with pools for the same number of tokens within the target's share.

    A pool whose size is given stays so, and the other takes no more than it can use.
    `own_process` has an entry for each copy of the drafter.
    """
    ours, theirs = _Estimate.of(target, device), _Estimate.of(drafter, device)
    ours = ours._replace(needs=Needs(*map(sum, zip(ours.needs, beside, strict=True))))
    copies = Needs(*(len(own_process) * size for size in theirs.needs))
    reserve = copies.reserve + CONTEXT_BYTES * sum(own_process)
    if not all(own_process):  # in one process, the two take turns with the same memory
        reserve -= min(ours.step, theirs.step)
    theirs = theirs._replace(needs=copies._replace(reserve=reserve))
    needs = [ours.needs, theirs.needs]
    forget_closed_engines(device)
    free, total = torch.cuda.mem_get_info(device)
    share = min(int(target.gpu_memory_utilization * total), free + beside.weights)
    spare = share - sum(each.weights + each.reserve for each in needs)
    if target.num_kv_blocks:
        given = target.num_kv_blocks * ours.block_size
        tokens = min(given, (spare - given * ours.needs.per_token) // theirs.needs.per_token)
    elif drafter.num_kv_blocks:
        given = drafter.num_kv_blocks * theirs.block_size
        tokens = (spare - given * theirs.needs.per_token) // ours.needs.per_token
    else:
        tokens = spare // (ours.needs.per_token + theirs.needs.per_token)
        tokens = min(tokens, _blocks(tokens, ours.limits, ours.block_size) * ours.block_size)
    if tokens < ours.block_size:
        raise _no_room(target, device, needs, share, total)
    target_blocks = target.num_kv_blocks or _blocks(tokens, ours.limits, ours.block_size)
    drafter_blocks = drafter.num_kv_blocks or _blocks(tokens, theirs.limits, theirs.block_size)
    return (
        dataclasses.replace(target, num_kv_blocks=target_blocks),
        dataclasses.replace(drafter, num_kv_blocks=drafter_blocks),
    )


def estimate_needs(config: EngineConfig, device: torch.device) -> Needs:
    return _Estimate.of(config, device).needs


class _Estimate(NamedTuple):
    needs: Needs
    step: int  # the part of its reserve that is free between steps
    limits: Limits
    block_size: int

    @classmethod
    def of(cls, config: EngineConfig, device: torch.device) -> "_Estimate":
        files, ranks = ModelFiles.of(config), config.tensor_parallel_size
        arch = read_architecture(files)
        kernels = kernels_for(config, arch.scheme, device)
        limits, itemsize = Limits.of(config, arch, device), kernels.dtype.itemsize
        activations = _activations_per_token(arch, ranks) * itemsize
        (matrices, others), passing = _parameters(arch, ranks), activations * limits.batched_tokens
        weights = (matrices + others) * itemsize
        if kernels.keeps_quantized and (scheme := choose_scheme(arch.scheme, config.quantization)):
            weights = int(matrices * scheme.bytes_per_weight) + others * itemsize
            if arch.scheme and not config.made_up:  # it may have left any modules float
                weights = max(weights, SafetensorsWeights(files).file_bytes // ranks)
            passing += _largest_matrix(arch, ranks) * itemsize  # a long prefill unpacks it
        step = max(passing, _sampling_bytes(config, arch, limits))
        logits = _graph_logit_bytes(arch, limits)
        graphs = max(2 * activations * limits.graph_tokens, OUTPUT_COPIES * logits) + logits
        graphs += _tail_bytes(config, arch) + _driver_bytes(arch, limits)
        needs = Needs(
            weights,
            step + WORKSPACE_BYTES + (0 if config.enforce_eager else graphs),
            CacheShape.of(arch, ranks).elements_per_token * kernels.kv_dtype.itemsize,
        )
        return cls(needs, step, limits, backends.choose_backend(config, kernels).block_size)


def _parameters(arch: Architecture, ranks: int) -> tuple[int, int]:
    """One rank's, apart from norms and biases: those that may be quantized, and the others."""
    shape, sparse = CacheShape.of(arch, ranks), len(arch.expert_layers)
    rows = arch.num_layers * 2 * (shape.num_heads + shape.num_kv_heads) * arch.head_dim
    rows += (arch.num_layers - sparse) * 3 * arch.mlp_size // ranks
    rows += sparse * arch.num_experts * 3 * arch.expert_size // ranks
    others = sparse * arch.num_experts + (1 if arch.tied_head else 2) * arch.vocab_size // ranks
    return rows * arch.hidden_size, others * arch.hidden_size


def _largest_matrix(arch: Architecture, ranks: int) -> int:
    qkv = (arch.num_heads + 2 * arch.num_kv_heads) * arch.head_dim
    return max(qkv, 2 * arch.mlp_size) * arch.hidden_size // ranks


def _activations_per_token(arch: Architecture, ranks: int) -> int:
    """Elements at a pass's peak, which is in the MLP."""
    shape, hidden = CacheShape.of(arch, ranks), arch.hidden_size
    attention = 2 * (shape.num_heads + shape.num_kv_heads + 1) * arch.head_dim
    dense = 3 * arch.mlp_size // ranks if len(arch.expert_layers) < arch.num_layers else 0
    experts = arch.active_experts * 4 * (hidden + arch.expert_size // ranks)
    return 3 * hidden + attention + max(dense, experts)


def _sampling_bytes(config: EngineConfig, arch: Architecture, limits: Limits) -> int:
    if config.drafts_only:
        copies, rows = DRAFTING_COPIES, limits.picks
    else:
        copies, rows = SAMPLING_COPIES, limits.picks + SCORING_TOKENS
    return copies * min(rows, limits.batched_tokens) * arch.vocab_size * 4


def _graph_logit_bytes(arch: Architecture, limits: Limits) -> int:
    return min(LOGIT_ROWS, limits.graph_tokens) * arch.vocab_size * 4


def _tail_bytes(config: EngineConfig, arch: Architecture) -> int:
    copies = DRAFTING_TAIL_COPIES if config.drafts_only else SAMPLING_TAIL_COPIES
    return int((1 + copies) * LOGIT_ROWS * arch.vocab_size * 4)


def _driver_bytes(arch: Architecture, limits: Limits) -> int:
    return len(graph_sizes(limits.graph_tokens)) * arch.num_layers * GRAPH_BYTES_PER_LAYER


@torch.inference_mode()
def _measure_reserve(
    config: EngineConfig, model: Decoder, backend: backends.BackendChoice, limits: Limits
) -> int:
    """Runs the largest pass and records the largest graphs, over a pool of one block."""
    device, size = model.kernels.device, backend.block_size
    loaded = held_bytes(device)
    attention = backend.make(model.cache_shape, 1, size, model.kernels)
    graphs, later = None, 0
    if backends.can_graph(config, model, backend):
        largest = limits.graph_tokens
        sizes = sorted({min(LOGIT_ROWS, largest), largest})  # with the output layer, and without
        graphs = Graphs(model, attention, limits, CudaRecorder(device), sizes)
        later = _driver_bytes(model.arch, limits) + _tail_bytes(config, model.arch)
    lasting = held_bytes(device) - loaded + later

    batch = Batch()
    for first in range(0, limits.batched_tokens, limits.model_len):
        count = min(limits.model_len, limits.batched_tokens - first)
        batch.add([0] * count, 0, [0] * -(-count // size), 0)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    model(*attention.prepare(batch))
    step = torch.cuda.max_memory_allocated(device) - before
    del attention, graphs
    torch.cuda.empty_cache()
    return lasting + max(step, _sampling_bytes(config, model.arch, limits))


def _blocks(tokens: int, limits: Limits, block_size: int) -> int:
    """Beyond twice what a step can hold, a pool would only cache prefixes."""
    return max(1, min(2 * limits.step_blocks(block_size), tokens // block_size))


def _no_room(
    config: EngineConfig, device: torch.device, needs: Sequence[Needs], share: int, total: int
) -> ConfigError:
    weights, reserve = sum(each.weights for each in needs), sum(each.reserve for each in needs)
    remedies = []
    if share < int(config.gpu_memory_utilization * total):
        remedies.append("end the GPU's other processes")
    elif config.drafts_only:
        remedies.append("raise --draft-gpu-memory-utilization")
    elif weights + reserve < total:
        remedies.append("raise --gpu-memory-utilization")
    if config.num_kv_blocks:
        remedies.append("lower --num-kv-blocks")
    if weights < share and (config.drafts_only or 4 * config.max_num_seqs > MIN_PICKS):
        remedies.append("lower --max-num-seqs")
    if not config.drafts_only:
        if weights < share:
            remedies.append("lower --max-num-batched-tokens")
        remedies.append("raise --tensor-parallel-size")
    if config.drafts_only or len(needs) > 1:
        remedies.append("move the drafter with --draft-device")
    return ConfigError(
        f"no memory is left for the KV cache of {config.model}"
        f"{' and its drafter' if len(needs) > 1 else ''} on {device}: of {total / 1e9:.1f} GB, "
        f"{share / 1e9:.1f} may be used, the weights take {weights / 1e9:.1f} and the largest "
        f"step {reserve / 1e9:.1f}; {', or '.join(remedies)}"
    )
