"""The side paths of a tree that the target waits for. The session's own guesses are the trunk.

All grow in one pass over one block table: a new token takes the next free slot, and attends only
to its own path.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from minispec.api.drafts import MAX_BRANCHES, MAX_TREE_NODES, Draft
from minispec.engine.batch import View
from minispec.engine.request import Request
from minispec.engine.work import Tree, Work
from minispec.net.messages import TRUNK, Branch, Wanted
from minispec.spec.policy.calibration import typical_chance


@dataclass(eq=False)
class Tip:
    """The growing end of a branch."""

    path: list[Draft]  # from the committed tokens on
    turn: int  # where in `path` it leaves its base
    base: "Tip | None"  # None for the trunk itself
    prefix: int  # how many of `path` have their KV in line
    worth: float  # the chance that the target comes all this way
    room: int  # for more guesses
    slots: int = 0  # a bit for each of the path's other computed tokens, as in `View.extra`

    @property
    def has_grown(self) -> bool:
        return len(self.path) > self.turn + 1


class Branches:
    """For a session with its KV caught up."""

    def __init__(self, session: Request, trunk: list[Draft], ahead: int, tree: Wanted) -> None:
        self.first_slot = self._next_slot = session.table.computed
        self._end_slot = min(session.max_len, session.settled + MAX_TREE_NODES)
        self._session = session
        self._depth, self._least_chance = min(tree.depth, ahead), tree.least_chance
        self._starved = False  # of slots
        self._tips: list[Tip] = []
        self._growing: list[Tip] = []
        self._trunk = Tip([], 0, None, 0, 1.0, ahead)
        for at, draft in enumerate(trunk):
            self._trunk.prefix = at
            self._grow(self._trunk, draft)

    @property
    def stuck(self) -> bool:
        """It lacks slots, or the session has lost its KV."""
        return self._starved or self._session.table.computed != self._next_slot

    @property
    def has_side_paths(self) -> bool:
        return bool(self._tips)

    def candidates(self) -> list[Tip]:
        """What could grow."""
        if self.stuck:
            return []
        return [tip for tip in (self._trunk, *self._tips) if tip.room > 0]

    def work(self, tips: list[Tip]) -> Work | None:
        """The tips' last tokens, if there are free slots. Nobody is evicted for them."""
        session, table = self._session, self._session.table
        start, end = self._next_slot, self._next_slot + len(tips)
        if end > self._end_slot or table.missing(end) > table.pool.num_free:
            self._starved = True
            return None
        table.grow(end)
        self._next_slot, self._growing = end, tips
        tree = Tree([], [])
        for slot, tip in enumerate(tips, start):
            prefix = session.settled + tip.prefix
            tip.slots |= 1 << slot - prefix
            tree.views.append(View(session.settled + len(tip.path) - 1, prefix, tip.slots))
            tree.paths.append([draft.token for draft in tip.path])
        return Work(session, start, end, [path[-1] for path in tree.paths], len(tips), tree)

    def extend(self, drafts: Sequence[Draft]) -> Draft | None:
        """Take a draft for each tip of the last `work`. Returns the trunk's, if it grew."""
        for tip, draft in zip(self._growing, drafts, strict=True):
            self._grow(tip, draft)
        return self._trunk.path[-1] if self._trunk in self._growing else None

    def grown(self) -> list[Branch]:
        """Copies, which the link's thread can encode while these grow on."""
        tips = [tip for tip in self._tips if tip.has_grown][:MAX_BRANCHES]
        numbers = {tip: number for number, tip in enumerate(tips)}
        return [
            Branch(tip.turn, tip.path[tip.turn :], numbers.get(tip.base or tip, TRUNK))
            for tip in tips
        ]

    def taken(self, committed: list[int]) -> tuple[int, list[Draft]] | None:
        """The last branch that these newly committed tokens turn into, from where it leaves the
        trunk."""
        for tip in reversed(self._tips):  # a branch comes after its base
            way = tip.path[: tip.turn + 1]
            if committed[: len(way)] == [draft.token for draft in way]:
                first = tip
                while first.base and first.base.base:
                    first = first.base
                return first.turn, tip.path[first.turn :]
        return None

    def _grow(self, tip: Tip, draft: Draft) -> None:
        """Add a guess to a tip, and a new tip for each alternative that is worth following."""
        at, chance = len(tip.path), typical_chance(draft.confidence)
        room = self._depth - at - 1
        for token, share in draft.alternatives if room > 0 else ():
            if (worth := tip.worth * (1 - chance) * share) >= self._least_chance:
                path = [*tip.path, Draft(token)]
                self._tips.append(Tip(path, at, tip, tip.prefix, worth, room, tip.slots))
        tip.path.append(draft)
        tip.worth *= chance
        tip.room -= 1
        if tip is not self._trunk and tip.worth < self._least_chance:
            tip.room = 0
