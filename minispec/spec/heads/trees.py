"""The two ways in which heads grow trees, for all the requests at once. A width of 1 is a chain."""

import itertools
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from minispec.api.drafts import ROOT, Draft
from minispec.spec.heads.choice import Ranked

Array = TypeVar("Array", np.ndarray, torch.Tensor)


class Nodes(NamedTuple, Generic[Array]):
    """Candidates for drafts, parents before children. Each field is [requests, nodes]."""

    tokens: Array
    shares: Array  # the chance of each, if its parent stands
    parents: Array
    depths: Array  # from 1
    scores: Array  # the logarithm of its path's chance


def tree_width(nodes: int, widest: int) -> int:
    """A sixth of the tree with its root: small trees go deep, and EAGLE-3's 60 nodes get its 10."""
    return max(2, min(widest, (nodes + 1) // 6))


class Beam:
    """EAGLE-3's dynamic tree: the best few nodes of a level are the parents of the next one."""

    def __init__(self, requests: int, device: torch.device) -> None:
        self._levels: list[Nodes[torch.Tensor]] = []
        self._size = 0
        self._frontier = torch.full((requests, 1), ROOT, device=device)
        self._scores = torch.zeros((requests, 1), device=device)

    def grow(self, children: Ranked) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the new frontier's tokens, and for each its parent's place in the old one."""
        width = children.tokens.shape[2]
        tokens, shares = children.tokens.flatten(1), children.shares.flatten(1)
        scores = (self._scores[..., None] + children.shares.log()).flatten(1)
        parents = self._frontier.repeat_interleave(width, 1)
        depths = torch.full_like(parents, len(self._levels) + 1)
        self._levels.append(Nodes(tokens, shares, parents, depths, scores))
        self._scores, best = scores.topk(width)
        self._frontier = best + self._size
        self._size += tokens.shape[1]
        return tokens.gather(1, best), best // width

    def nodes(self) -> Nodes[torch.Tensor]:
        return Nodes(*(torch.cat(field, 1) for field in zip(*self._levels, strict=True)))


def follow(states: torch.Tensor, origins: torch.Tensor) -> torch.Tensor:
    """Each node of a new frontier gets its parent's state, of [requests, old frontier, size]."""
    return states.gather(1, origins[..., None].expand(-1, -1, states.shape[2]))


def best_first(tokens: np.ndarray, shares: np.ndarray, size: int) -> Nodes[np.ndarray]:
    """JetSpec's tree, from the candidates [requests, depth, width] that all nodes of a depth share.

    The best node that has no children gets those of the next depth, until there are `size` nodes.
    """
    requests, deepest, width = tokens.shape
    with np.errstate(divide="ignore"):
        logs = np.log(shares)
    shape, each = (requests, -(-size // width) * width), np.arange(requests)
    depths, parents = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    scores = np.zeros(shape)
    childless = np.full(shape, -np.inf)  # the scores of the nodes that may still grow
    parent, depth, score = np.full(requests, ROOT), np.zeros(requests, np.int64), np.zeros(requests)
    for first in range(0, size, width):
        new = slice(first, first + width)
        parents[:, new], depths[:, new] = parent[:, None], depth[:, None]
        scores[:, new] = score[:, None] + logs[each, depth]
        childless[:, new] = np.where(depth[:, None] + 1 < deepest, scores[:, new], -np.inf)
        parent = childless.argmax(1)
        score, depth = childless[each, parent], np.minimum(depths[each, parent] + 1, deepest - 1)
        childless[each, parent] = -np.inf
    chosen = each[:, None], depths[:, :size], np.arange(size) % width
    return Nodes(
        tokens[chosen], shares[chosen], parents[:, :size], depths[:, :size] + 1, scores[:, :size]
    )


def best_drafts(nodes: Nodes[np.ndarray], size: int, rooms: np.ndarray) -> list[list[Draft]]:
    """Each request's `size` best nodes, no deeper than its room. Any prefix of them is a tree."""
    scores = np.where(nodes.depths <= rooms[:, None], nodes.scores, -np.inf)
    order = np.argsort(-scores, 1, kind="stable")  # a child never comes before its parent
    tokens, shares, parents = (np.take_along_axis(each, order[:, :size], 1) for each in nodes[:3])
    places = np.take_along_axis(np.argsort(order, 1), parents.astype(np.int64), 1)
    fields = tokens.astype(np.int64), shares, np.where(parents == ROOT, ROOT, places)
    counts = np.isfinite(scores).sum(1)  # the others cannot be picked
    proposals = []
    for count, *row in zip(counts.tolist(), *(each.tolist() for each in fields), strict=True):
        own = itertools.islice(zip(*row, strict=True), count)
        proposals.append([Draft(token, (), (), share, (), parent) for token, share, parent in own])
    return proposals
