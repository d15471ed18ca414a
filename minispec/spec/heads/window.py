"""The sliding window of a head's layers. Trainers differ on where it ends, so it can say either."""

from collections.abc import Iterable
from typing import NamedTuple

from minispec.engine.batch import Batch

ANY = 2**30  # slots


class Window(NamedTuple):
    layers: tuple[int, ...]
    size: int
    anchored: bool  # all drafts see the context's last `size` rows; else it moves with each draft
    ahead: int = ANY  # later slots that a row may see

    def restrict(self, batch: Batch, lengths: Iterable[int]) -> None:
        """Give each span its windows. `lengths` are those of their contexts."""
        for span, length in zip(batch.spans, lengths, strict=True):
            span.windows = []
            for position in span.positions():
                first = (length if self.anchored else position + 1) - self.size
                span.windows.append((max(0, first), position + 1 + self.ahead))
