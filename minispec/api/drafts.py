"""Drafts, and the trees that they form. A chain is a tree with one path."""

import operator
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

MAX_Q = 64
MAX_BRANCHES = 256
MAX_TREE_NODES = 256  # how far past its prefix a token can see
ROOT = -1  # as a parent: the last committed token

# The bounds hold for what arrives over the draft link.
Count = Annotated[int, Meta(ge=0, le=2**31)]
Probability = Annotated[float, Meta(ge=0, le=1)]  # NaN fails both bounds
Alternatives = Annotated[Sequence[tuple[Count, Probability]], Meta(max_length=MAX_Q)]


class Draft(NamedTuple):
    """A guessed token, and the sparse distribution q that it was drawn from, if it was drawn."""

    token: Count
    q_ids: Annotated[Sequence[Count], Meta(max_length=MAX_Q)] = ()
    q_probs: Annotated[Sequence[Probability], Meta(max_length=MAX_Q)] = ()
    confidence: Probability = 0.5  # how sure the drafter is; with a q, whichever token it drew
    # Other tokens, the likeliest first, and their shares of what `confidence` leaves.
    alternatives: Alternatives = ()
    parent: int | None = None  # the earlier draft that it follows, or ROOT; None: the one before it


class BadProposalError(ValueError):
    """A proposal is no tree, or holds an id outside the vocabulary."""


def check_proposal(proposal: Sequence[Draft], vocab_size: int) -> tuple[list[Draft], list[int]]:
    """The drafts with plain integers, and their parents. A chain has no list of parents."""
    drafts, parents, chain = [], [], True
    try:
        for index, draft in enumerate(proposal):
            if type(draft.token) is not int:
                draft = draft._replace(token=operator.index(draft.token))
            if not 0 <= draft.token < vocab_size:
                raise BadProposalError(f"draft {index} has the token id {draft.token}")
            if len(draft.q_ids) != len(draft.q_probs):
                raise BadProposalError(f"draft {index} has q_ids and q_probs of unequal length")
            if len(draft.q_ids) and not 0 <= min(draft.q_ids) <= max(draft.q_ids) < vocab_size:
                raise BadProposalError(f"draft {index} has q_ids outside the vocabulary")
            if len(draft.q_ids) and not 0 <= min(draft.q_probs) <= sum(draft.q_probs) < 1.01:
                raise BadProposalError(f"draft {index} has q_probs that are no probabilities")
            parent = index - 1 if draft.parent is None else operator.index(draft.parent)
            if not ROOT <= parent < index:
                raise BadProposalError(f"draft {index} has the parent {parent}")
            chain = chain and parent == index - 1
            drafts.append(draft)
            parents.append(parent)
    except (TypeError, AttributeError) as error:
        raise BadProposalError(f"a proposal is a list of Draft: {error}") from error
    return drafts, [] if chain else parents


def accepted_path(
    drafts: Sequence[Draft], parents: Sequence[int], picks: Sequence[int]
) -> Sequence[int]:
    """From the root, go down while a child has the target's pick. Returns the drafts' indexes.

    `picks[0]` is the target's token after the root, and `picks[i + 1]` that after draft i.
    """
    if not parents:
        length = 0
        while length < len(drafts) and drafts[length].token == picks[length]:
            length += 1
        return range(length)
    path, node = [], ROOT
    for index, draft in enumerate(drafts):  # children come after their parents
        if parents[index] == node and draft.token == picks[node + 1]:
            path.append(index)
            node = index
    return path


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length, limit = 0, min(len(a), len(b))
    while length < limit and a[length] == b[length]:
        length += 1
    return length


def depths(parents: Sequence[int]) -> list[int]:
    """Of each draft. A child of the root has depth 1."""
    found: list[int] = []
    for parent in parents:
        found.append(1 if parent == ROOT else found[parent] + 1)
    return found


def trunk_length(parents: Sequence[int]) -> int:
    """How many drafts lie on the path of first children."""
    length, node = 0, ROOT
    for index, parent in enumerate(parents):
        if parent == node:
            length, node = length + 1, index
    return length
