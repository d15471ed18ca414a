"""A head's embedding and output layer, be they its own or the target's."""

import torch

from minispec.api.errors import CheckpointError
from minispec.engine.model.linear import Kernels, Linear
from minispec.spec.heads.checkpoint import HeadWeights
from minispec.spec.heads.formats import EagleConfig, HeadConfig


class Vocabulary:
    def __init__(self, config: HeadConfig, weights: HeadWeights, kernels: Kernels) -> None:
        arch, size = config.arch, config.draft_vocab_size
        self._dtype = self._output_dtype = kernels.dtype
        self._embedding: torch.Tensor | None = None
        self._output: Linear | None = None
        self._target_ids = None
        if "embed_tokens.weight" in weights:
            table = weights.read("embed_tokens.weight", (arch.vocab_size, arch.hidden_size))
            self._embedding = table if kernels.device.type == "cpu" else kernels.place(table)
        elif arch.hidden_size != config.target_hidden_size:
            raise CheckpointError(
                f"{weights.name} has no embed_tokens.weight, and the target's do not have its "
                f"hidden_size {arch.hidden_size}"
            )
        reduced = size != arch.vocab_size
        if reduced or "lm_head.weight" in weights or isinstance(config, EagleConfig):
            self._output = kernels.linear(weights.read("lm_head.weight", (size, arch.hidden_size)))
        if reduced:
            self._target_ids = weights.read_target_ids(size, arch.vocab_size).to(kernels.device)

    @property
    def missing_tables(self) -> int:
        return (self._embedding is None) + (self._output is None)

    def borrow(self, embedding: torch.Tensor, output: Linear, dtype: torch.dtype) -> None:
        """Fill the gaps from the target's tables, which compute in `dtype`."""
        if self._embedding is None:
            self._embedding = embedding
        if self._output is None:
            self._output, self._output_dtype = output, dtype

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        assert self._embedding is not None
        return self._embedding[tokens].to(self._dtype)

    def logits(self, normed: torch.Tensor) -> torch.Tensor:
        """In float32, [requests, rows, the head's vocabulary]."""
        assert self._output
        logits = self._output(normed.flatten(0, 1).to(self._output_dtype))
        return logits.float().view(*normed.shape[:2], -1)

    def target_ids(self, columns: torch.Tensor) -> torch.Tensor:
        return columns if self._target_ids is None else self._target_ids[columns]
