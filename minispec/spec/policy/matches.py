"""Drafts copied from a request's own context, while its end repeats an earlier passage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minispec.api.drafts import Draft
from minispec.spec.policy.calibration import Ratio

# A match's chance of going on by its least length, before any evidence. Shorter ones are no help.
PRIORS = {32: 0.95, 16: 0.9, 8: 0.8, 4: 0.6}
CONTRADICTED = 0.3  # of that chance is left if the drafter guesses another token
WINDOW = 2**15  # tokens that are searched, which bounds a round's time
FADE = 0.995  # for each token judged


class Match(NamedTuple):
    length: int  # how many of the newest tokens occurred before, up to the longest sought
    tokens: Sequence[int]  # what followed them then


NO_MATCH = Match(0, ())


class Context:
    """A request's newest tokens, kept ready for searching."""

    def __init__(self, lengths: Iterable[int] = PRIORS, window: int = WINDOW) -> None:
        self._lengths = sorted(lengths)
        self._window = window
        self._text = ""
        self._read = 0

    def match(self, tokens: Sequence[int], count: int) -> Match:
        new = tokens[max(self._read, len(tokens) - self._window) :]
        self._text, self._read = (self._text + as_text(new))[-self._window :], len(tokens)
        return longest_match(self._text, self._lengths, count)


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token. Python searches a string without an index."""
    return "".join(map(chr, tokens))


def longest_match(text: str, lengths: Sequence[int], count: int) -> Match:
    """Of the ends of `text` with these rising lengths, the longest that occurred before.

    Its tokens are the `count` that followed it the last time.
    """
    found, end = NO_MATCH, len(text) - 1
    for length in lengths:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = start + length  # a longer match ends no later, so the text is scanned only once
        following = text[end : end + count]
        found = Match(length, list(map(ord, following * count))[:count])  # it may be a loop
    return found


class MatchRecord:
    """How often a match went on, by its length and by whether the drafter agreed."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, bool | None], Ratio] = defaultdict(lambda: Ratio(6))

    def chance(self, match: Match, depth: int, guess: Draft | None) -> float:
        """Of the match's token at `depth`, if those before it stand."""
        length = _rounded(match.length + depth)
        alone = self._ratios[length, None].value(PRIORS[length])
        if guess is None:
            return alone
        agrees = guess.token == match.tokens[depth]
        return self._ratios[length, agrees].value(alone * (1 if agrees else CONTRADICTED))

    def learn(self, match: Match, guesses: Sequence[Draft], committed: Sequence[int]) -> None:
        """`guesses` are the drafter's for the committed tokens, as far as it made any."""
        for depth, (copied, token) in enumerate(zip(match.tokens, committed, strict=False)):
            length = _rounded(match.length + depth)
            views = [None, guesses[depth].token == copied] if depth < len(guesses) else [None]
            for agrees in views:
                ratio = self._ratios[length, agrees]
                ratio.fade(FADE)
                ratio.add(copied == token, 1)
            if copied != token:
                return


def _rounded(length: int) -> int:
    return next(least for least in PRIORS if least <= length)
