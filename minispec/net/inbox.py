"""Messages that wait for the engine, bounded by the memory that they take once decoded."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Generic, TypeVar

import msgspec

from minispec.api.drafts import Draft
from minispec.net.messages import Replies, Reply, Updates

T = TypeVar("T")

QUEUE_MESSAGES = 1024
QUEUE_BYTES = 256 * 2**20
REPLIES_BYTES = 128 * 2**20  # for one message

# The most memory that a byte on the wire can become. The two bytes of a bare draft become 104.
UPDATES_GROWTH, REPLIES_GROWTH = 16, 64
SMALL_FRAME_BYTES = 2**15  # up to here the worst case is assumed, which takes no time

# Upper bounds for CPython's objects, each with its place in a list.
REPLY_BYTES, BRANCH_BYTES, DRAFT_BYTES, ALTERNATIVE_BYTES, NUMBER_BYTES = 400, 160, 352, 128, 40


class Inbox(Generic[T]):
    """One thread puts, and another takes."""

    def __init__(self) -> None:
        self._entries: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, entry: T, size: int) -> int:
        """Returns how many of the oldest entries had to go."""
        dropped = 0
        with self._lock:
            self._entries.append((entry, size))
            self._bytes += size
            while len(self._entries) > QUEUE_MESSAGES or self._bytes > QUEUE_BYTES:
                self._bytes -= self._entries.popleft()[1]
                dropped += 1
        return dropped

    def take_all(self) -> list[T]:
        with self._lock:
            taken = [entry for entry, _ in self._entries]
            self._entries.clear()
            self._bytes = 0
        return taken


def decoded_bytes(message: Updates | Replies, frame_bytes: int) -> int:
    """An upper bound on the message's memory."""
    if isinstance(message, Updates):
        return frame_bytes * UPDATES_GROWTH
    if frame_bytes <= SMALL_FRAME_BYTES:
        return frame_bytes * REPLIES_GROWTH
    return min(frame_bytes * REPLIES_GROWTH, sum(map(_reply_bytes, message.replies)))


class _Outline(msgspec.Struct):
    """A message whose replies, if it has any, are still bytes."""

    replies: Annotated[
        list[msgspec.Raw], msgspec.Meta(max_length=REPLIES_BYTES // REPLY_BYTES)
    ] = []


def too_large_to_decode(frame: bytes) -> bool:
    """Whether its replies would pass `REPLIES_BYTES`. To find out, it holds one at a time."""
    if len(frame) * REPLIES_GROWTH <= REPLIES_BYTES:
        return False
    total = 0
    try:
        _, _, outline = msgspec.msgpack.decode(frame, type=tuple[int, str, _Outline])
        for encoded in outline.replies:
            if len(encoded) * REPLIES_GROWTH > REPLIES_BYTES:
                return True
            total += _reply_bytes(msgspec.msgpack.decode(encoded, type=Reply))
            if total > REPLIES_BYTES:
                return True
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError, OverflowError):
        return True  # and damaged too, which decoding it whole might find only at its end
    return False


def _reply_bytes(reply: Reply) -> int:
    total = REPLY_BYTES + _drafts_bytes(reply.guesses)
    for branch in reply.branches:
        total += BRANCH_BYTES + _drafts_bytes(branch.guesses)
    if fan := reply.fan:
        lists: list[Sequence[object]] = [*fan.tokens, *fan.confidences, *fan.alternatives]
        pairs = [fan.turns, *itertools.chain(*fan.alternatives)]
        total += sum([BRANCH_BYTES + NUMBER_BYTES * len(each) for each in lists])
        total += sum([BRANCH_BYTES + ALTERNATIVE_BYTES * len(each) for each in pairs])
    return total


def _drafts_bytes(drafts: Sequence[Draft]) -> int:
    total = DRAFT_BYTES * len(drafts)
    for draft in drafts:
        total += NUMBER_BYTES * (len(draft.q_ids) + len(draft.q_probs))
        total += ALTERNATIVE_BYTES * len(draft.alternatives)
    return total
