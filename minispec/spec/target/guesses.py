"""All that a drafter has guessed past the committed tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from minispec.api.drafts import Draft
from minispec.net.messages import TRUNK, Branch

MAX_PLACES = 4096  # between two commits, whatever a drafter sends


@dataclass(slots=True)
class Place:
    """The end of a path of tokens."""

    guess: Draft | None = None  # at what comes next, with its alternatives
    after: dict[int, "Place"] = field(default_factory=dict)  # by the next token


class Guesses:
    """Replies add up here, so that a guess outlasts the drafter's own memory of it."""

    def __init__(self, position: int) -> None:
        self.root = Place()
        self.position = position  # in the request's tokens, of the root's guess
        self._added = 0

    def __bool__(self) -> bool:
        return self.root.guess is not None

    @property
    def trunk_depth(self) -> int:
        """How far the first choices go."""
        place, depth = self.root, 0
        while place.guess:
            place, depth = place.after[place.guess.token], depth + 1
        return depth

    def add(
        self, decided: Sequence[int], trunk: Sequence[Draft], branches: Sequence[Branch]
    ) -> None:
        """Take a reply in. `decided` are the tokens that were committed since its start."""
        if self._added >= MAX_PLACES:
            return
        start = self.root
        for token in reversed(decided):
            start = Place(after={token: start})
        lines = {TRUNK: self._lay([start], trunk)}
        for index, branch in enumerate(branches):
            line = lines.get(branch.base, [])[: branch.at + 1]
            if len(line) > branch.at and self._added < MAX_PLACES:
                line.append(self._step(line[-1], branch.guesses[0].token))
                lines[index] = self._lay(line, branch.guesses[1:])

    def along(self, tokens: Sequence[int]) -> list[Draft]:
        """The guess for each of these tokens, as far as there are any."""
        place, found = self.root, []
        for token in tokens:
            if not place.guess:
                break
            found.append(place.guess)
            place = place.after.get(token) or Place()
        return found

    def advance(self, tokens: Sequence[int]) -> None:
        """Keep what follows these committed tokens."""
        for token in tokens[self.position :]:
            self.root = self.root.after.get(token) or Place()
        self.position, self._added = len(tokens), 0

    def _lay(self, line: list[Place], guesses: Sequence[Draft]) -> list[Place]:
        """Extend a line of places by guesses that follow one another."""
        for guess in guesses:
            line[-1].guess = guess
            line.append(self._step(line[-1], guess.token))
        return line

    def _step(self, place: Place, token: int) -> Place:
        if token not in place.after:
            place.after[token] = Place()
            self._added += 1
        return place.after[token]
