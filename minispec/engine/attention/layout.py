"""Turns a batch into the arrays that the Triton kernels read, with a fixed number of NumPy calls.

A *tile* is a few consecutive tokens of one span. A *piece* is a tile's attention to a stretch of
its context, and one program computes it for one KV head. Most tiles are one piece. Where that would
leave the GPU idle, as with few sequences or one far longer than the rest, a tile is split.
"""

import itertools
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minispec.api.drafts import MAX_TREE_NODES
from minispec.engine.batch import Batch

MAX_SPLITS = 32
MASK_WORDS = MAX_TREE_NODES // 64

# The columns of `Layout.tokens`. A token of a split tile has `SPLITS` partial results, the first of
# them in row `PARTIAL`. Padding has slot -1 and is in no piece. In a sliding layer, a token sees
# no slot before `FLOOR`, and none from `CEILING` on.
TOKEN_COLUMNS = 8
TOKEN, POSITION, SLOT, PREFIX, PARTIAL, SPLITS, FLOOR, CEILING = range(TOKEN_COLUMNS)

# The columns of `Layout.pieces`. The tile is `COUNT` tokens from row `FIRST`, and its sequence's
# blocks start at `TABLE`. All its tokens see the first `COMMON` slots, and none sees past `REACH`.
# This is piece `PART` of its `PARTS`.
PIECE_COLUMNS = 7
FIRST, COUNT, TABLE, COMMON, REACH, PARTS, PART = range(PIECE_COLUMNS)


class Layout(NamedTuple):
    tokens: np.ndarray  # int32 [tokens, TOKEN_COLUMNS]
    masks: np.ndarray  # int64 [tokens, MASK_WORDS]: `View.extra`
    pieces: np.ndarray  # int32 [pieces, PIECE_COLUMNS]
    table: np.ndarray  # int32: the spans' blocks, one span after another


@dataclass(frozen=True)
class Planner:
    block_size: int
    tile_tokens: int
    busy_pieces: int  # about this many keep the GPU busy
    shortest_piece: int = 128  # slots; below this, a piece costs more to start than it saves

    @property
    def max_split_pieces(self) -> int:
        """Pieces of split tiles come first, and there are at most this many."""
        return 2 * self.busy_pieces

    def max_pieces(self, tokens: int, spans: int) -> int:
        """For any batch with up to this many tokens and spans."""
        tiles = min(tokens, spans + tokens // self.tile_tokens)
        return min(tiles + self.busy_pieces, tiles * MAX_SPLITS)

    def lay_out(self, batch: Batch, num_tokens: int = 0, num_pieces: int = 0) -> Layout:
        """Tokens and pieces are padded up to the given numbers."""
        count, blocks = len(batch.tokens), array("i")
        for span in batch.spans:
            blocks.extend(span.blocks)
        table = np.frombuffer(blocks, np.int32)
        starts, ends, widths = np.array([(s.start, s.end, len(s.blocks)) for s in batch.spans]).T
        span_of, offset = _spread(ends - starts)
        table_start = (widths.cumsum() - widths)[span_of]
        index = starts[span_of] + offset
        block, within = np.divmod(index, self.block_size)

        tokens = np.zeros((max(count, num_tokens), TOKEN_COLUMNS), np.int32)
        masks = np.zeros((len(tokens), MASK_WORDS), np.int64)
        tokens[count:, SLOT] = -1
        real = tokens[:count]
        real[:, TOKEN] = batch.tokens
        real[:, SLOT] = table[table_start + block] * self.block_size + within
        real[:, POSITION] = index
        real[:, PREFIX] = reach = index + 1
        views = list(itertools.chain.from_iterable(span.views or () for span in batch.spans))
        if views:
            rows = np.array([bool(span.views) for span in batch.spans])[span_of].nonzero()[0]
            real[rows, POSITION], real[rows, PREFIX], extras = zip(*views, strict=True)
            masks[rows] = _words(extras)
            reach[rows] = ends[span_of[rows]]
        real[:, CEILING] = reach
        if windows := [window for span in batch.spans for window in span.windows or ()]:
            rows = np.array([bool(span.windows) for span in batch.spans])[span_of].nonzero()[0]
            real[rows, FLOOR], real[rows, CEILING] = zip(*windows, strict=True)

        place = offset % self.tile_tokens
        firsts = (place == 0).nonzero()[0]
        tile_of = (place == 0).cumsum() - 1
        tiles = np.empty((len(firsts), PIECE_COLUMNS), np.int32)
        tiles[:, FIRST] = firsts
        tiles[:, COUNT] = np.bincount(tile_of)
        tiles[:, TABLE] = table_start[firsts]
        tiles[:, COMMON] = np.minimum.reduceat(real[:, PREFIX], firsts)
        tiles[:, REACH] = np.maximum.reduceat(reach, firsts)
        pieces, first_piece = self._split(tiles, num_pieces)
        real[:, PARTIAL] = first_piece[tile_of] * self.tile_tokens + place
        real[:, SPLITS] = tiles[tile_of, PARTS]
        return Layout(tokens, masks, pieces, table)

    def _split(self, tiles: np.ndarray, num_pieces: int) -> tuple[np.ndarray, np.ndarray]:
        """Fills in the tiles' `PARTS`. Returns the pieces, and where each tile's begin."""
        reach = tiles[:, REACH]
        longest = max(self.shortest_piece, -(-int(reach.sum()) // self.busy_pieces))
        tiles[:, PARTS] = np.minimum((reach + (longest - 1)) // longest, MAX_SPLITS)
        order = (-reach).argsort(kind="stable")  # long ones first, so that short ones fill the end
        rank, part = _spread(tiles[order, PARTS])
        pieces = np.zeros((max(len(part), num_pieces), PIECE_COLUMNS), np.int32)
        pieces[: len(part)] = tiles[order[rank]]
        pieces[: len(part), PART] = part
        first_piece = np.empty_like(order)
        first_piece[order] = (part == 0).nonzero()[0]
        return pieces, first_piece


def _spread(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end: each member's group, and its place in it."""
    group = np.arange(len(sizes)).repeat(sizes)
    return group, np.arange(len(group)) - (sizes.cumsum() - sizes)[group]


def _words(extras: tuple[int, ...]) -> np.ndarray:
    size, order = itertools.repeat(8 * MASK_WORDS), itertools.repeat("little")
    data = b"".join(map(int.to_bytes, extras, size, order))  # type: ignore[arg-type]
    return np.frombuffer(data, "<i8").reshape(-1, MASK_WORDS)
