"""The drafter speculates too: its spare rows read tokens that its own guesses may well be.

A hint is copied from the context. Where a guess turns out to be the hinted token, the same step
has already made the next guess. So hints change no guess, and only save steps.
"""

from collections.abc import Sequence

from minispec.spec.policy.matches import as_text, longest_match

MOST_HINTS = 3  # for one path in one step; a further one is seldom reached
LENGTHS = (1, 2, 3, 4, 8)  # a wrong hint costs next to nothing, so the shortest match will do
WINDOW = 1024  # tokens that are searched in each step


def hints_after(tokens: Sequence[int], path: Sequence[int], count: int) -> list[int]:
    """Up to `count` tokens that followed the end of `tokens` and `path` earlier on."""
    if count <= 0:
        return []
    text = as_text(tokens[-WINDOW:]) + as_text(path)
    return list(longest_match(text, LENGTHS, min(count, MOST_HINTS)).tokens)
