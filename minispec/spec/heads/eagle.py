"""EAGLE-3: one decoder layer that takes a state and the token after it, level by level.

Row i is made of the target's states at position i and of token i + 1. So the row before the newest
token gives the first drafts, and each further row takes the output of its parent's as its state.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from minispec.engine.attention.backends import BackendChoice
from minispec.engine.batch import Batch, Span, View
from minispec.engine.device.transfer import Download, upload
from minispec.engine.model.attention import Inputs
from minispec.engine.model.linear import Kernels, Linear
from minispec.engine.request import Request
from minispec.engine.runner.runner import Runner
from minispec.engine.states import States
from minispec.spec.heads.checkpoint import HeadWeights
from minispec.spec.heads.choice import Draws, Ranked, rank
from minispec.spec.heads.formats import EagleConfig
from minispec.spec.heads.head import Head, Reach, download, in_parts
from minispec.spec.heads.passes import HeadPass
from minispec.spec.heads.trees import Beam, Nodes, follow


class EagleHead(Head):
    widest = 10
    kv_lookahead = 1
    config: EagleConfig

    def __init__(self, config: EagleConfig, weights: HeadWeights, kernels: Kernels) -> None:
        super().__init__(config, weights, kernels, inputs=2 * config.arch.hidden_size)
        self.config = config
        [self._layer] = self.layers
        taps, width = len(config.hidden_layers), config.target_hidden_size

        def norm(name: str, size: int) -> Linear:
            return kernels.norm(weights.read(f"{name}.weight", (size,)), config.arch.norm_eps)

        self._hidden_norm = norm("layers.0.hidden_norm", config.arch.hidden_size)
        self._input_norm = norm("input_norm", taps * width) if config.norm_before_fc else None
        self._tap_norms = [norm(f"fc_norm.{tap}", width) for tap in range(taps) if config.fc_norm]

    def attach(
        self, runner: Runner, backend: BackendChoice, depth: int, widths: Sequence[int]
    ) -> None:
        super().attach(runner, backend, depth, widths)
        device, hidden = self.kernels.device, self.arch.hidden_size
        zeros = functools.partial(torch.zeros, dtype=self.kernels.dtype, device=device)
        # A request's newest state lies by the block of its position, which it alone writes.
        self._newest = zeros(runner.num_blocks, hidden)
        self._passes = {
            (rows, width): HeadPass(
                functools.partial(self._forward, width),
                rows,
                self.cache,
                Draws.blank(1, device),
                [zeros(1, rows, hidden), zeros(1, rows, dtype=torch.long)],
            )
            for width in widths
            for rows in {1, width}
        }

    def elements_per_block(self, block_size: int) -> int:
        return super().elements_per_block(block_size) + self.arch.hidden_size

    def draft_rows(self, depth: int, width: int) -> int:
        return (depth - 1) * width

    def remember(self, states: States) -> None:
        kept = states.kept
        newest = np.flatnonzero(kept.newest)
        arrays = [kept.rows, kept.positions, kept.next_tokens, kept.slots]
        arrays += [newest, kept.slots[newest] // self.cache.block_size]
        rows, positions, tokens, slots, last, blocks = upload(arrays, self.kernels.device)
        state = self._fuse(states.hidden[rows].to(self.kernels.dtype))
        self._newest[blocks] = state[last]
        joined = self._join(tokens, self._hidden_norm(state))
        self.cache.attention.store(slots, self.context(joined, self._rotation(positions)))

    def draft(self, requests: Sequence[Request], reach: Reach) -> Nodes[np.ndarray]:
        device, width = self.kernels.device, reach.width
        draws, beam = self._draws(requests, reach.depth), Beam(len(requests), device)
        rows = LevelBatches(
            [request.table.computed for request in requests], self.cache.tables(requests)
        )
        slots = [request.table.slot(request.table.computed - 1) for request in requests]
        anchors = [request.tokens[-1:] for request in requests]
        newest, tokens = upload(
            [np.array(slots) // self.cache.block_size, np.array(anchors)], device
        )
        state, batch = self._newest[newest, None], rows.first()
        for level in range(reach.depth):
            run, batch = self._passes[tokens.shape[1], width], self._windowed(batch, requests)
            output, *children = run(batch, draws.at(level) if draws else None, state, tokens)
            tokens, origins = beam.grow(Ranked(*children))
            if level + 1 < reach.depth:
                state, batch = follow(output, origins), rows.below(level, origins)
        return download(beam.nodes())

    def _forward(
        self,
        width: int,
        inputs: Inputs,
        draws: Draws | None,
        state: torch.Tensor,  # [requests, rows, hidden]
        tokens: torch.Tensor,  # [requests, rows]
    ) -> Sequence[torch.Tensor]:
        """The states for the next rows, and the best children of each row."""
        normed = self._hidden_norm(state.flatten(0, 1))
        joined = self._join(tokens.flatten(), normed)
        hidden = normed if self.config.norm_before_residual else state.flatten(0, 1).clone()
        hidden += self._layer(hidden, joined, self._rotation(inputs.positions), inputs.attend)
        output = self.norm(hidden)
        next_state = (output if self.config.norm_output else hidden).view_as(state)

        def choose(draws: Draws | None, output: torch.Tensor) -> Ranked:
            return rank(self.vocabulary.logits(output), draws, self.vocabulary, width)

        return next_state, *in_parts(choose, state.shape[1], draws, output.view_as(state))

    def _fuse(self, taps: torch.Tensor) -> torch.Tensor:
        """One state for each position, from the target's [positions, layers, width]."""
        if self._input_norm:
            taps = self._input_norm(taps.flatten(1)).view_as(taps)
        if self._tap_norms:
            taps = torch.stack([norm(taps[:, k]) for k, norm in enumerate(self._tap_norms)], 1)
        return self.fc(taps.flatten(1))

    def _join(self, tokens: torch.Tensor, normed: torch.Tensor) -> torch.Tensor:
        embedded = self._layer.attention_norm(self.vocabulary.embed(tokens), None)
        return torch.cat([embedded, normed], 1)


class LevelBatches:
    """The batch of each level. Its tokens stay on the device, so it has only their places."""

    def __init__(self, lengths: list[int], tables: list[Sequence[int]]) -> None:
        self._sequences = list(zip(lengths, tables, strict=True))
        self._masks = [[0]] * len(lengths)  # for each row of a frontier, the drafts that it sees

    def first(self) -> Batch:
        spans = [Span(length - 1, length, table) for length, table in self._sequences]
        return Batch([0] * len(spans), spans)

    def below(self, level: int, origins: torch.Tensor) -> Batch:
        """A tree waits here for the device to say who descends from whom. A chain does not."""
        width = origins.shape[1]
        first = level * width
        spans = [Span(n + first, n + first + width, table) for n, table in self._sequences]
        if width > 1:
            # The first level descends from the root alone.
            parents = Download([origins]).wait()[0] if level else np.zeros(origins.shape)
            self._masks = [
                [masks[parent] | 1 << row for row, parent in enumerate(own, first)]
                for masks, own in zip(self._masks, parents.astype(np.int64).tolist(), strict=True)
            ]
            for span, (length, _), masks in zip(spans, self._sequences, self._masks, strict=True):
                span.views = [View(length + level, length, mask) for mask in masks]
        return Batch([0] * (width * len(spans)), spans)
