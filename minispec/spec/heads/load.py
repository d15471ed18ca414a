"""Builds a head for a target, before that is loaded."""

import torch

from minispec.api.errors import ConfigError
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.config.speculative import HEADS
from minispec.engine.device import hardware
from minispec.engine.model.architecture import read_architecture
from minispec.engine.model.decoder import read_tables
from minispec.engine.model.files import ModelFiles
from minispec.engine.model.formats import in_format
from minispec.engine.model.linear import choose_kernels
from minispec.engine.model.weights import DummyWeights, SafetensorsWeights
from minispec.spec.heads.block import BlockHead
from minispec.spec.heads.checkpoint import HeadWeights
from minispec.spec.heads.eagle import EagleHead
from minispec.spec.heads.formats import EagleConfig, is_head, read_head_config
from minispec.spec.heads.head import Head

# A draft model has an engine of its own. A head follows its target's.
NOT_FOR_HEADS = (
    "threads",
    "kv_cache_dtype",
    "hf_overrides",
    "gpu_memory_utilization",
    "synthetic_acceptance",
    "simulated_gpu",
    "simulated_pass_ms",
    "block_size",
    "max_model_len",
    "max_num_seqs",
    "num_kv_blocks",
)


def names_head(target: EngineConfig, speculative: SpeculativeConfig) -> bool:
    """Whether the settings ask for a head, by their method or by their model's config."""
    if speculative.method in HEADS:
        return True
    built_in = speculative.method in ("draft_model", "remote")
    return built_in and bool(speculative.model) and is_head(_files(target, speculative))


@torch.inference_mode()
def load_head(target: EngineConfig, speculative: SpeculativeConfig) -> Head:
    files, target_files = _files(target, speculative), ModelFiles.of(target)
    if not is_head(files):
        raise ConfigError(f"method is {speculative.method}, but {files.name} is no draft head")
    arch = read_architecture(target_files)
    config = read_head_config(files, arch, target_files)
    device = hardware.choose_device(target.device)
    _check_settings(target, speculative, config.kinds, device)
    kernels = choose_kernels(device, speculative.dtype or target.dtype, speculative.quantization)
    weights = HeadWeights(files, speculative.load_format or target.load_format, device)
    head: Head
    if isinstance(config, EagleConfig):
        head = EagleHead(config, weights, kernels)
    else:
        head = BlockHead(config, weights, kernels)
    weights.refuse_unread()
    head.elements = weights.elements
    if target.tensor_parallel_size > 1 and head.vocabulary.missing_tables:
        # Rank 0 has only a part of each table, and drafts without the other ranks.
        head.elements += head.vocabulary.missing_tables * arch.vocab_size * arch.hidden_size
        made_up = target.load_format == "dummy"
        stored = DummyWeights(device) if made_up else SafetensorsWeights(target_files)
        tables = read_tables(arch, in_format(arch, stored), kernels, slice(None))
        head.vocabulary.borrow(*tables, kernels.dtype)
    return head


def _files(target: EngineConfig, speculative: SpeculativeConfig) -> ModelFiles:
    assert speculative.model
    return ModelFiles(speculative.model, speculative.revision, target.download_dir)


def _check_settings(
    target: EngineConfig,
    speculative: SpeculativeConfig,
    kinds: tuple[str, ...],
    device: torch.device,
) -> None:
    head = f"{speculative.model} is a head of the kind {kinds[0]}"
    if speculative.method == "remote":
        raise ConfigError(f"{head}, which reads its target's states: its method cannot be remote")
    if speculative.method not in ("draft_model", *kinds):
        raise ConfigError(f"{head}, but method is {speculative.method}")
    if target.simulated:
        raise ConfigError(f"{head}, and a simulated target has no states for it")
    if speculative.device and hardware.choose_device(speculative.device) != device:
        raise ConfigError(f"{head}, which runs beside its target: drop the draft device")
    for name in NOT_FOR_HEADS:
        if getattr(speculative, name) is not None:
            raise ConfigError(f"{head}, which runs in its target's engine: drop the draft {name}")
