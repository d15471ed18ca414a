"""DFlash, DSpark and JetSpec: a few decoder layers that fill a block of masks in one pass.

The block starts with the newest token. Its slots attend to one another, and to a context that is
made of the target's states at the positions before it.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.attention.backends import BackendChoice
from minispec.engine.batch import Batch, View
from minispec.engine.device.transfer import Download, upload
from minispec.engine.model.attention import Inputs
from minispec.engine.model.decoder import run_layers
from minispec.engine.model.linear import Kernels
from minispec.engine.request import Request
from minispec.engine.runner.runner import Runner
from minispec.engine.states import States
from minispec.spec.heads.checkpoint import HeadWeights
from minispec.spec.heads.choice import Draws, rank
from minispec.spec.heads.formats import BlockConfig
from minispec.spec.heads.head import Head, Reach, download, in_parts
from minispec.spec.heads.markov import Confidence, Markov
from minispec.spec.heads.passes import HeadPass
from minispec.spec.heads.trees import Beam, Nodes, best_first, follow


class BlockHead(Head):
    widest = 7
    config: BlockConfig

    def __init__(self, config: BlockConfig, weights: HeadWeights, kernels: Kernels) -> None:
        arch = config.arch
        super().__init__(config, weights, kernels, inputs=arch.hidden_size)
        self.config = config
        self.block_drafts = config.block_size - config.first_slot
        weight = weights.read("hidden_norm.weight", (arch.hidden_size,))
        self._hidden_norm = kernels.norm(weight, arch.norm_eps)
        self._markov = Markov(config, weights, kernels) if config.markov_rank else None
        self._confidence = Confidence(config, weights, kernels) if config.confidence_head else None
        self._sequential = bool(self._markov or self._confidence)

    def attach(
        self, runner: Runner, backend: BackendChoice, depth: int, widths: Sequence[int]
    ) -> None:
        super().attach(runner, backend, depth, widths)
        self._depth = depth  # a pass always goes this far, as its layers cost the same
        rows, draws = self.config.block_size, Draws.blank(depth, self.kernels.device)
        self._passes = {
            (rows, width): HeadPass(
                functools.partial(self._forward, width), rows, self.cache, draws
            )
            for width in widths
        }

    def draft_rows(self, depth: int, width: int) -> int:
        return self.config.block_size

    def remember(self, states: States) -> None:
        kept = states.kept
        rows, positions, slots = upload(
            [kept.rows, kept.positions, kept.slots], self.kernels.device
        )
        context = self._hidden_norm(self.fc(states.hidden[rows].flatten(1).to(self.kernels.dtype)))
        self.cache.attention.store(slots, self.context(context, self._rotation(positions)))

    def draft(self, requests: Sequence[Request], reach: Reach) -> Nodes[np.ndarray]:
        size, batch = self.config.block_size, Batch()
        masks = [self.config.mask_token_id] * (size - 1)
        for request, table in zip(requests, self.cache.tables(requests), strict=True):
            start, views = request.table.computed, None
            if not self.config.causal:
                views = [View(position, start + size) for position in range(start, start + size)]
            batch.add([request.tokens[-1], *masks], start, table, 0, views)
        run = self._passes[size, reach.width]
        results = run(self._windowed(batch, requests), self._draws(requests, self._depth))
        if self._sequential:
            made = reach.width + (reach.depth - 1) * reach.width**2
            return download([field[:, :made] for field in results])
        tokens, shares = Download([field[:, : reach.depth] for field in results]).wait()
        return best_first(tokens, shares, reach.size)

    def _forward(self, width: int, inputs: Inputs, draws: Draws | None) -> Sequence[torch.Tensor]:
        config = self.config
        hidden = self.vocabulary.embed(inputs.tokens) * config.embedding_scale
        run_layers(self.layers, hidden, self._rotation(inputs.positions), inputs.attend)
        slots = self.norm(hidden).view(-1, config.block_size, hidden.shape[1])
        slots = slots[:, config.first_slot :][:, : self._depth]
        if not self._sequential:
            return in_parts(functools.partial(self._at_once, width), self._depth, draws, slots)
        choose = functools.partial(self._in_turn, width)
        anchors = inputs.tokens[:: config.block_size]
        return in_parts(choose, self._depth + width, draws, slots, anchors)

    def _logits(self, slots: torch.Tensor) -> torch.Tensor:
        logits = self.vocabulary.logits(slots)
        if self.config.logit_scale != 1:
            logits *= self.config.logit_scale
        if cap := self.config.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def _at_once(
        self, width: int, draws: Draws | None, slots: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """The best tokens of each depth, which do not depend on the drafts above them."""
        return rank(self._logits(slots), draws, self.vocabulary, width)

    def _in_turn(
        self, width: int, draws: Draws | None, slots: torch.Tensor, anchors: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """The nodes of a beam, in which each path has its own logits."""
        requests, base = len(slots), self._logits(slots)
        beam, tokens = Beam(requests, slots.device), anchors[:, None]
        state = slots.new_zeros(requests, 1, self.config.markov_rank)
        for level in range(self._depth):
            paths = tokens.shape[1]
            hidden = slots[:, level].repeat_interleave(paths, 0)
            logits, previous = base[:, level, None].expand(-1, paths, -1), hidden[:, :0]
            if self._markov:
                previous = self._markov.embedding[tokens.flatten()]
                bias, state = self._markov(previous, hidden, state.flatten(0, 1))
                logits, state = logits + bias.view_as(logits), state.view(requests, paths, -1)
            ranked = rank(logits, draws.at(level) if draws else None, self.vocabulary, width)
            if self._confidence:
                ranked = self._confidence(ranked, previous, hidden)
            tokens, origins = beam.grow(ranked)
            state = follow(state, origins)
        return beam.nodes()
