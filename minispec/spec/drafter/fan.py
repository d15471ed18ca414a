"""While the target verifies, a session guesses on for the likeliest outcomes of that pass at once.

An outcome is a number of accepted drafts, and the token that the target adds. Each has a row in
every step, beside the trunk's. The rows are fixed in advance, so a step needs nothing of the last
one but its tokens, which can stay on the device. With long contexts they are nearly free there:
a step's time goes to reading the session's KV, which its rows share.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from minispec.api.drafts import MAX_TREE_NODES, Alternatives, Draft
from minispec.engine.batch import View
from minispec.engine.request import Request
from minispec.engine.work import Tree, Work
from minispec.net.messages import FanOut
from minispec.spec.drafter.guess import Guessed
from minispec.spec.policy.calibration import typical_chance

LEAST_WORTH = 0.01  # the chance of an outcome that is worth a row
UNSEEN = Draft(0, confidence=0.75, alternatives=((0, 0.55), (0, 0.15), (0, 0.1)))  # a usual guess


class Outcome(NamedTuple):
    at: int  # the target accepts this many guesses
    rank: int  # and then takes this choice in place of the next


def likeliest_outcomes(trunk: Sequence[Draft], verifying: int, count: int) -> list[Outcome]:
    """In the order of the trunk, which may lack its guess at the bonus token."""
    found, standing = [], 1.0
    for at, draft in enumerate([*trunk, UNSEEN][: verifying + 1]):
        chance = typical_chance(draft.confidence)
        missing = standing * (1 - chance)
        for rank, (_, share) in enumerate(draft.alternatives, 1):
            found.append((missing * share, at, rank))
        standing *= chance
    found.sort(reverse=True)
    return sorted([Outcome(at, rank) for worth, at, rank in found[:count] if worth > LEAST_WORTH])


class Fan:
    """Row 0 is the trunk. An outcome of a guess that the first step makes joins in the second."""

    def __init__(
        self, session: Request, trunk: Sequence[Draft], outcomes: Sequence[Outcome], steps: int
    ) -> None:
        self.first_slot = self._next_slot = len(session.tokens)
        self.steps = steps  # in all
        self.launched = 0
        self._session = session
        self._trunk = [draft.token for draft in trunk]
        self._late = [rank for at, rank in outcomes if at == len(trunk)]
        known = outcomes[: len(outcomes) - len(self._late)]
        self._turns = [(at, trunk[at].alternatives[rank - 1][0]) for at, rank in known]
        self._landed: list[tuple[Guessed, int, int]] = []  # with its rows in that step
        self._sent = FanOut(self._turns, [], [])
        # Each row's next `View`. A token takes the next free slot, and sees only its own path.
        self._prefixes = [self.first_slot, *[session.settled + at for at, _ in known]]
        self._positions = [self.first_slot - 1, *self._prefixes[1:]]
        self._extras = [0] * len(self._prefixes)

    @property
    def in_flight(self) -> bool:
        return self.launched > len(self._landed)

    @property
    def rows(self) -> int:
        """In the next step."""
        return len(self._prefixes)

    def fits(self) -> bool:
        """Whether the session has its KV, and slots for the next step. Nobody is evicted."""
        session, end = self._session, self._next_slot + self.rows
        table = session.table
        if self.launched and table.computed != self._next_slot:
            return False
        if end > min(session.max_len, session.settled + MAX_TREE_NODES):
            return False
        return end <= table.capacity or table.missing(end) <= table.pool.num_free

    def begin(self, catching_up: Work) -> Work:
        """The first step also reads what the session has not, up to the trunk's end."""
        views = [View(slot, slot + 1) for slot in range(catching_up.start, self.first_slot)]
        tokens = catching_up.tokens + [token for _, token in self._turns]
        work = self._work(catching_up.start, tokens, views, first_row=1)
        self._prefixes += [self.first_slot] * len(self._late)
        self._positions += [self.first_slot] * len(self._late)
        self._extras += [0] * len(self._late)
        return work

    def go_on(self) -> Work:
        """Behind a step in flight its tokens are placeholders: see `sources`."""
        tokens = [0] * self.rows
        if not self.in_flight:
            guessed, first, end = self._landed[-1]
            tokens = guessed.tokens[first:end]
            tokens += [token for _, token in self._turns[len(tokens) - 1 :]]
        return self._work(self._next_slot, tokens, [], first_row=0)

    def sources(self, first: int, ranks: int) -> Sequence[int]:
        """Before `go_on`: where its tokens are in the flying step's flat `ranked`, from a row."""
        late = self._late if self.launched == 1 else []
        firsts = range(first * ranks, (first + self.rows - len(late)) * ranks, ranks)
        return [*firsts, *[first * ranks + min(rank, ranks - 1) for rank in late]]

    def land(self, guessed: Guessed, first: int, end: int, alternatives: bool) -> None:
        """Take these rows of a step. The link's thread may still be reading the last reply."""
        if not self._landed:
            late = [(len(self._trunk), guessed.choice(first, rank)) for rank in self._late]
            self._turns = self._turns + late
        self._landed.append((guessed, first, end))
        sent, rows = self._sent, slice(first + 1, end)
        tokens = [*sent.tokens, guessed.tokens[rows]]
        confidences = [*sent.confidences, guessed.confidences[rows]]
        self._sent = FanOut(self._turns, tokens, confidences)
        if alternatives:
            others: list[Alternatives] = list(map(guessed.alternatives, range(first + 1, end)))
            self._sent.alternatives = [*sent.alternatives, others]

    def for_reply(self) -> FanOut | None:
        return self._sent if self._landed else None

    def taken(self, committed: Sequence[int]) -> tuple[int, list[Draft]] | None:
        """Where these newly committed tokens turn into a row, and that row's guesses from there."""
        for row, (at, token) in enumerate(self._turns, 1):
            if token in committed and committed[: at + 1] == [*self._trunk[:at], token]:
                return at, [Draft(token), *self._guesses(row)]
        return None

    def _guesses(self, row: int) -> list[Draft]:
        return [step.draft(first + row) for step, first, end in self._landed if first + row < end]

    def _work(self, start: int, tokens: list[int], views: list[View], first_row: int) -> Work:
        session, extras, slot = self._session, self._extras, self._next_slot - first_row
        for row in range(first_row, self.rows):
            extras[row] |= 1 << slot + row - self._prefixes[row]
        rows = zip(self._positions, self._prefixes, extras, strict=True)
        views += list(map(tuple.__new__, repeat(View), rows))[first_row:]  # as `View(*row)`
        self._positions = [position + 1 for position in self._positions]
        self._next_slot, self.launched = slot + self.rows, self.launched + 1
        session.table.grow(self._next_slot)
        paths = self._paths() if session.sampler.history or session.sampler.constraint else []
        return Work(session, start, self._next_slot, tokens, self.rows, Tree(views, paths))

    def _paths(self) -> list[list[int]]:
        """What penalties and grammars need of each row. No step is in flight for such a session."""
        paths = [list(self._trunk), *[[*self._trunk[:at], token] for at, token in self._turns]]
        for step, first, end in self._landed:
            for path, token in zip(paths, step.tokens[first:end], strict=False):
                path.append(token)
        return paths
