"""What every kind of head has, and what its proposer asks of it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from minispec.config import EngineConfig
from minispec.engine.attention.backends import BackendChoice, choose_backend
from minispec.engine.batch import Batch
from minispec.engine.device.transfer import Download
from minispec.engine.model.attention import CacheShape
from minispec.engine.model.decoder import Layer
from minispec.engine.model.linear import Kernels, choose_kernels
from minispec.engine.model.rotary import rotation_at
from minispec.engine.parallel.shard import Shard
from minispec.engine.request import Request
from minispec.engine.runner.limits import batched_tokens
from minispec.engine.runner.memory import Needs
from minispec.engine.runner.runner import Runner
from minispec.engine.states import States
from minispec.spec.heads.checkpoint import HeadWeights
from minispec.spec.heads.choice import Draws
from minispec.spec.heads.context import ContextWriter
from minispec.spec.heads.formats import HeadConfig
from minispec.spec.heads.passes import HeadCache, HeadPass
from minispec.spec.heads.trees import Nodes
from minispec.spec.heads.vocabulary import Vocabulary

LOGIT_ROWS = 1024  # that a head holds at a time
LOGIT_COPIES = 3  # in float32, at the peak
TAP_COPIES = 4  # of a pass's hidden states: the last pass's, this one's, its kept rows, their norms


class Reach(NamedTuple):
    """How far a head drafts."""

    depth: int
    width: int  # the children of a node; 1 for a chain
    size: int  # drafts


class Head(ABC):
    """Built from the decoder's layers, and whole on one device however the target is split."""

    widest: ClassVar[int]  # its authors' width of a tree
    kv_lookahead: ClassVar[int] = 0
    block_drafts: int | None = None  # how many it makes at most, if it fills a block
    elements = 0  # of its weights
    config: HeadConfig
    cache: HeadCache

    def __init__(
        self, config: HeadConfig, weights: HeadWeights, kernels: Kernels, inputs: int
    ) -> None:
        """Its attention reads `inputs` numbers for each token."""
        self.arch = arch = config.arch
        self.kernels = kernels
        sliding = config.window.layers if config.window else ()
        self.shape = dataclasses.replace(CacheShape.of(arch), sliding=sliding)
        self.vocabulary = Vocabulary(config, weights, kernels)
        tapped = len(config.hidden_layers) * config.target_hidden_size
        fc = weights.read("fc.weight", (arch.hidden_size, tapped))
        self.fc = kernels.linear(fc, outliers=True)
        self.context = ContextWriter(arch, weights, kernels, inputs)
        self.layers = [
            Layer(arch, weights, kernels, Shard(), index, inputs)
            for index in range(arch.num_layers)
        ]
        self.norm = kernels.norm(weights.read("norm.weight", (arch.hidden_size,)), arch.norm_eps)
        self._passes: dict[tuple[int, int], HeadPass] = {}  # by a request's rows, and the width
        self._frequencies = torch.tensor(arch.rope_frequencies).to(kernels.device)

    def attach(
        self, runner: Runner, backend: BackendChoice, depth: int, widths: Sequence[int]
    ) -> None:
        """Make the cache and the graphs, for drafts up to this deep and of each of these widths."""
        rows = self.draft_rows(depth, max(widths))
        self.cache = HeadCache(self.shape, rows, runner, backend, self.kernels)

    def detach(self) -> None:
        """Give up the cache and the graphs. Those refer back to the head, and would outlast it."""
        self._passes = {}
        vars(self).pop("cache", None)

    def needs(self, target: EngineConfig, depth: int, width: int) -> Needs:
        """Of its target's device, for drafts up to this deep and wide."""
        config, itemsize = self.config, self.kernels.dtype.itemsize
        of_target = choose_kernels(self.kernels.device, target.dtype)
        block_size = choose_backend(target, of_target).block_size
        seqs, rows = target.max_num_seqs, self.draft_rows(depth, width)
        spare = seqs * -(-rows // block_size) * block_size * self.shape.elements_per_token
        tapped = len(config.hidden_layers) * config.target_hidden_size
        context = batched_tokens(target, self.kernels.device) * (
            TAP_COPIES * tapped + self.shape.elements_per_token
        )
        drafting = seqs * rows * 3 * (self.arch.hidden_size + self.arch.mlp_size)
        logits = min(LOGIT_ROWS, seqs * (depth + width)) * config.draft_vocab_size
        reserve = (spare + context + drafting) * itemsize + LOGIT_COPIES * 4 * logits
        per_token = -(-self.elements_per_block(block_size) * itemsize // block_size)
        return Needs(self.elements * itemsize, reserve, per_token)

    def elements_per_block(self, block_size: int) -> int:
        """What it keeps for each of the target's blocks."""
        return self.shape.elements_per_token * block_size

    @abstractmethod
    def draft_rows(self, depth: int, width: int) -> int:
        """The slots that one request's drafts take."""

    @abstractmethod
    def remember(self, states: States) -> None:
        """Extend the context by what a pass of the target committed."""

    @abstractmethod
    def draft(self, requests: Sequence[Request], reach: Reach) -> Nodes[np.ndarray]:
        """The candidates for these decoding requests' drafts."""

    def _windowed(self, batch: Batch, requests: Sequence[Request]) -> Batch:
        if window := self.config.window:
            window.restrict(batch, [request.table.computed for request in requests])
        return batch

    def _rotation(self, positions: torch.Tensor) -> torch.Tensor:
        return rotation_at(positions, self._frequencies, self.arch.rope_scale)

    def _draws(self, requests: Sequence[Request], depth: int) -> Draws | None:
        """Graphs are recorded for any mix of requests. Without them, greedy ones need less."""
        if not self.cache.record and all(request.sampler.greedy for request in requests):
            return None
        return Draws.of(requests, depth, self.kernels.device)


def in_parts(
    choose: Callable[..., Sequence[torch.Tensor]],
    rows: int,
    draws: Draws | None,
    *tensors: torch.Tensor,
) -> Sequence[torch.Tensor]:
    """Call `choose(draws, *tensors)`, which needs `rows` of logits a request, within LOGIT_ROWS."""
    parts, step = [], max(1, LOGIT_ROWS // rows)
    for first in range(0, len(tensors[0]), step):
        own = slice(first, first + step)
        own_draws = Draws(*(each[own] for each in draws)) if draws else None
        parts.append(choose(own_draws, *(each[own] for each in tensors)))
    return parts[0] if len(parts) == 1 else [torch.cat(each) for each in zip(*parts, strict=True)]


def download(nodes: Sequence[torch.Tensor]) -> Nodes[np.ndarray]:
    return Nodes(*Download(nodes).wait())
