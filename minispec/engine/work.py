"""What one request does in one pass."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from minispec.api.drafts import ROOT
from minispec.engine.batch import Batch, Span, View
from minispec.engine.request import Request


class Tree(NamedTuple):
    """For tokens that do not follow one another. Each of them picks a next token."""

    views: list[View]
    paths: list[list[int]]  # from the request's settled tokens to each token, which is included


class Work(Struct, gc=False):  # made for each request of each step, and a Struct is made soonest
    """Compute these tokens into the request's slots from `start` to `end`."""

    request: Request
    start: int
    end: int
    tokens: list[int]
    num_picks: int  # how many of the last tokens choose a next one
    tree: Tree | None = None

    @property
    def num_logits(self) -> int:
        return self.num_picks if self.request.scored is None else self.end - self.start

    @property
    def decodes(self) -> bool:
        """Else it reads a prompt, or reads again what it lost."""
        return self.start == len(self.request.tokens) - 1 >= self.request.sampler.prompt_len

    def paths(self) -> Sequence[list[int]]:
        """For each pick, the drafts that come between the request's settled tokens and it."""
        if self.tree:
            return self.tree.paths
        drafts = self.request.tokens[self.request.settled :] + self.request.drafts
        return [drafts[: len(drafts) - back] for back in reversed(range(self.num_picks))]


def verifying(request: Request) -> Work:
    """The last committed token and the proposal. Draft i takes slot `len(tokens) + i`."""
    length, drafts = len(request.tokens), [draft.token for draft in request.proposal]
    tree = None
    if request.parents:
        tree = Tree([View(length - 1, length)], [[]])
        for index, (token, parent) in enumerate(zip(drafts, request.parents, strict=False)):
            above = tree.views[parent - ROOT]
            tree.views.append(View(above.position + 1, length, above.extra | 1 << index))
            tree.paths.append([*tree.paths[parent - ROOT], token])
    tokens = [request.tokens[-1], *drafts]
    return Work(request, length - 1, length + len(drafts), tokens, len(tokens), tree)


def batch_of(work: Sequence[Work], num_logits: Sequence[int]) -> Batch:
    """With logits for the last `num_logits` tokens of each item."""
    tokens = [token for item in work for token in item.tokens]
    spans = [
        Span(w.start, w.end, w.request.table.blocks, w.tree.views if w.tree else None) for w in work
    ]
    if sum(num_logits) == len(tokens):
        return Batch(tokens, spans, list(range(len(tokens))))
    ends = zip(itertools.accumulate([len(item.tokens) for item in work]), num_logits, strict=True)
    return Batch(tokens, spans, [row for end, count in ends for row in range(end - count, end)])
