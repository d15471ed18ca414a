"""Chooses a tree: the likeliest paths through a drafter's guesses and a match in the context."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minispec.api.drafts import ROOT, Draft
from minispec.spec.policy.calibration import Calibration, JudgedTree
from minispec.spec.policy.matches import NO_MATCH, Match, MatchRecord
from minispec.spec.target.guesses import Guesses, Place

LEAST_UNAIDED = 0.85  # a match stands in for a guess that is not made yet only from this chance on


class Paths(NamedTuple):
    """A tree with its likeliest drafts first, so that each of its beginnings is the best tree."""

    drafts: list[Draft]
    parents: list[int]
    chances: list[float]  # of each draft, if its parent stands
    frontier: float  # the chance of the likeliest path that the drafter could still extend


class Node(NamedTuple):
    """A draft that could join the tree. Tuples order them, the likeliest first."""

    cost: float  # less the chance that it stands
    order: int
    draft: Draft
    chance: float
    place: Place | None  # after it
    depth: int
    on_match: bool


class Chooser(NamedTuple):
    calibration: Calibration
    record: MatchRecord

    def best(self, guesses: Guesses, size: int, depth: int, match: Match = NO_MATCH) -> Paths:
        """Up to `size` drafts, no deeper than `depth`."""
        taken: list[Node] = []
        heap: list[Node] = []
        order, frontier = itertools.count(), 0.0
        node = Node(-1.0, 0, Draft(0), 1.0, guesses.root, 0, True)
        while True:
            if node.depth < depth:
                children = list(self._children(node, len(taken) + ROOT, match, order))
                for child in children:
                    heapq.heappush(heap, child)
                if not children:
                    frontier = max(frontier, -node.cost)
            if not heap or len(taken) == size:
                break
            taken.append(node := heapq.heappop(heap))
        drafts = [node.draft for node in taken]
        parents = [draft.parent or 0 for draft in drafts]
        return Paths(drafts, parents, [node.chance for node in taken], frontier)

    def judge(self, guesses: Guesses, match: Match, committed: Sequence[int]) -> JudgedTree:
        """Learn from a round's tokens. Returns the guesses for them, for the calibration."""
        made = guesses.along(committed)
        self.record.learn(match, made, committed)
        drafts: list[Draft] = []
        parent = ROOT
        for guess, token in zip(made, committed, strict=False):
            first = len(drafts)
            drafts += _siblings(guess, parent)
            parent = next((i for i in range(first, len(drafts)) if drafts[i].token == token), -2)
        return drafts, [draft.parent or 0 for draft in drafts], committed

    def _children(
        self, node: Node, index: int, match: Match, order: Iterator[int]
    ) -> Iterator[Node]:
        guess = node.place.guess if node.place else None
        siblings = _siblings(guess, index) if guess else []
        chances = self.calibration.siblings(siblings) if guess else []
        copied = None
        if node.on_match and node.depth < len(match.tokens):
            copied, chance = match.tokens[node.depth], self.record.chance(match, node.depth, guess)
            if guess or chance >= max(LEAST_UNAIDED, self.calibration.acceptance):
                _favour(siblings, chances, Draft(copied, confidence=chance, parent=index))
        for draft, chance in zip(siblings, chances, strict=True):
            place = node.place.after.get(draft.token) if node.place else None
            cost, on_match = node.cost * chance, draft.token == copied
            yield Node(cost, next(order), draft, chance, place, node.depth + 1, on_match)


def _siblings(guess: Draft, parent: int) -> list[Draft]:
    """The guess and its alternatives, each with its own probability as its confidence."""
    rest = 1 - guess.confidence
    others = [Draft(token, (), (), rest * share, (), parent) for token, share in guess.alternatives]
    return [Draft(guess.token, (), (), guess.confidence, (), parent), *others]


def _favour(siblings: list[Draft], chances: list[float], copied: Draft) -> None:
    """Give the copied token its chance where that beats the drafter's, at its siblings' cost."""
    tokens = [draft.token for draft in siblings]
    if copied.token not in tokens:
        siblings.append(copied)
        chances.append(0.0)
    own = [*tokens, copied.token].index(copied.token)
    if copied.confidence > chances[own]:
        left = (1 - copied.confidence) / (1 - chances[own])
        chances[:] = [chance * left for chance in chances]
        chances[own] = copied.confidence
