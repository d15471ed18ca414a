"""Drafts prepared for several outcomes of the verification that is under way.

An outcome is a number of accepted drafts and the token that the target adds to them. The session's
own guesses are the trunk, and cover one outcome. Each other outcome is a branch. All grow in one
pass over one block table: a new token takes the next free slot, and attends only to its own path.
"""

from dataclasses import dataclass, field

from minispec.engine.batch import Batch, View
from minispec.engine.request import Draft, Request
from minispec.spec.calibration import typical_chance

LEAST_WORTH = 0.005


@dataclass(eq=False)
class Branch:
    at: int  # it follows this many of the trunk's guesses
    drafts: list[Draft]  # a token that the target may write there, then guesses at the next ones
    worth: float  # the chance that the target comes all this way
    room: int  # for more guesses
    slots: list[int] = field(default_factory=list)  # of the KV of all its drafts but the last


class Tree:
    """For a request whose proposal goes past the `verifying` drafts, with its KV caught up."""

    def __init__(self, request: Request, verifying: int, ahead: int) -> None:
        self.request = request
        self.branches: list[Branch] = []
        self._computed = self._next_slot = request.table.computed
        self._starved = False  # of blocks
        trunk, reach = request.proposal, 1.0
        for at, draft in enumerate(trunk):
            chance = typical_chance(draft.confidence, request.sampler.exact)
            others = draft.alternatives if at <= verifying else ()
            for token, share in others:
                worth = reach * (1 - chance) * share
                self.branches.append(Branch(at, [Draft(token)], worth, ahead - verifying - 1))
            reach *= chance
        self._tip = Branch(len(trunk) - 1, trunk[-1:], reach, ahead - len(trunk))

    def candidates(self) -> list[Branch]:
        """What could grow. Nothing can once the request has lost its KV."""
        if self._starved or self.request.table.computed != self._computed:
            return []
        return [b for b in (self._tip, *self.branches) if b.room > 0 and b.worth > LEAST_WORTH]

    def add_to(self, batch: Batch, branches: list[Branch]) -> bool:
        """Add the branches' last tokens, if there are free blocks. Nobody is evicted for them."""
        table, start = self.request.table, self._next_slot
        if table.missing(start + len(branches)) > table.pool.num_free:
            self._starved = True
            return False
        self._next_slot += len(branches)
        table.grow(self._next_slot)
        for slot, branch in enumerate(branches, start):
            branch.slots.append(slot)
        prefixes = [len(self.request.tokens) + b.at for b in branches]
        views = [
            View(prefix + len(b.slots) - 1, prefix, sum(1 << slot - prefix for slot in b.slots))
            for prefix, b in zip(prefixes, branches, strict=True)
        ]
        batch.add([b.drafts[-1].token for b in branches], start, table.blocks, len(views), views)
        return True

    def path(self, branch: Branch) -> list[Draft]:
        """Everything from the committed tokens to the end of a branch."""
        return self.request.proposal[: branch.at] + branch.drafts

    def extend(self, branch: Branch, draft: Draft) -> None:
        branch.drafts.append(draft)
        branch.worth *= typical_chance(draft.confidence, self.request.sampler.exact)
        branch.room -= 1
        if branch is self._tip:
            self.request.proposal.append(draft)

    def follow(self, tokens: list[int]) -> None:
        """If these newly committed tokens turn into a branch, make that the request's proposal."""
        request = self.request
        for branch in self.branches:
            way = [*request.drafts[: branch.at], branch.drafts[0].token]
            if tokens[: len(way)] == way:
                request.proposal = self.path(branch)
                request.table.rollback(len(request.tokens) + branch.at)
                return
