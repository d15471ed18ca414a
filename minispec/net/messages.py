"""The messages of the draft link, and their msgpack encoding. docs/protocol.md specifies them."""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from minispec.api.drafts import MAX_BRANCHES, Alternatives, Count, Draft, Probability

VERSION = 1
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_AHEAD = 64
MAX_GRAMMAR_CHARACTERS = 2**16
Q_TOLERANCE = 1e-4
TRUNK = -1  # as the base of a branch: the reply's `guesses`


class Hello(Struct, tag="hello"):
    """Both the greeting and the heartbeat."""

    tokenizer: Annotated[str, Meta(max_length=64)]  # a fingerprint
    vocab_size: Annotated[int, Meta(ge=1, le=2**31)]
    max_model_len: Count
    load: Count = 0  # a drafter's sequences, apart from the receiver's
    increments: bool = False  # a target takes replies with `omitted`
    name: Annotated[str, Meta(max_length=64)] = ""  # a drafter's, the same after a restart
    salts: bool = False  # a drafter keeps prefixes apart by `cache_salt`
    fans: bool = False  # a target takes replies with a `fan`


class Goodbye(Struct, tag="goodbye"):
    refusal: Annotated[str, Meta(max_length=1000)] = ""


class Settings(Struct, omit_defaults=True):
    """How the target samples a request, so that the drafter can guess alike."""

    prompt_len: Count
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[Count, float] = {}
    min_tokens: Count = 0
    end_tokens: list[Count] = []
    noise_key: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    grammar: Annotated[str, Meta(max_length=MAX_GRAMMAR_CHARACTERS)] = ""  # in llguidance's JSON
    cache_salt: Annotated[str, Meta(max_length=64, pattern="^[0-9a-f]*$")] = ""  # a hash


class Wanted(Struct, array_like=True, frozen=True):
    """The tree that a target would verify."""

    depth: Annotated[int, Meta(ge=1, le=MAX_AHEAD)]
    least_chance: Annotated[float, Meta(ge=0.001, le=1)]  # of a side path that is worth following


class Update(Struct, omit_defaults=True):
    """Keep your first `keep` tokens, append these, and draft until you are `ahead` past them."""

    session: Count
    round: Count
    keep: Count
    append: list[Count]
    ahead: Annotated[int, Meta(ge=0, le=MAX_AHEAD)]
    settings: Settings | None = None  # opens the session
    verifying: Annotated[int, Meta(ge=0, le=MAX_AHEAD)] | None = None  # drafts in the coming pass
    tree: Wanted | None = None


class Updates(Struct, tag="updates", omit_defaults=True):
    updates: list[Update] = []
    release: list[Count] = []
    bottleneck: bool = False  # drafting takes longer than verifying
    pass_s: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # expected of the pass that is `verifying`


class Branch(Struct, array_like=True, omit_defaults=True):
    """Another way to go on after the first `at` guesses along its base."""

    at: Count
    guesses: Annotated[list[Draft], Meta(min_length=1, max_length=MAX_AHEAD)]
    base: Annotated[int, Meta(ge=TRUNK, le=MAX_BRANCHES)] = TRUNK  # or an earlier branch


_ROWS, _STEPS = Meta(max_length=MAX_BRANCHES), Meta(max_length=MAX_AHEAD)


class FanOut(Struct, array_like=True, omit_defaults=True):
    """Branches off the trunk as arrays, [step][branch]. A step may lack the last branches."""

    turns: Annotated[list[tuple[Count, Count]], _ROWS]  # each one's `at` and first token
    tokens: Annotated[list[Annotated[list[Count], _ROWS]], _STEPS]
    confidences: Annotated[list[Annotated[list[Probability], _ROWS]], _STEPS]
    alternatives: Annotated[list[Annotated[list[Alternatives], _ROWS]], _STEPS] = []  # for a tree

    def branch(self, row: int) -> Branch:
        at, token = self.turns[row]
        guesses = [Draft(token)]
        for step, tokens in enumerate(self.tokens):
            if row < len(tokens):
                others = self.alternatives[step][row] if self.alternatives else ()
                guesses.append(Draft(tokens[row], (), (), self.confidences[step][row], others))
        return Branch(at, guesses)

    def well_formed(self, vocab_size: int) -> bool:
        sizes, ids = list(map(len, self.tokens)), list(chain(*self.tokens))
        if self.alternatives:
            ids += [token for others in chain(*self.alternatives) for token, _ in others]
        return (
            max(ids, default=0) < vocab_size
            and sizes == list(map(len, self.confidences))
            and sizes == list(map(len, self.alternatives or self.tokens))
        )


Status = Literal["drafts", "reading", "resync", "full"]


class Reply(Struct, omit_defaults=True):
    """The drafter's guesses past the `start` tokens that it had been told by `round`."""

    session: Count
    round: Count
    status: Status = "drafts"
    start: Count = 0
    guesses: Annotated[list[Draft], Meta(max_length=MAX_AHEAD)] = []
    branches: Annotated[list[Branch], Meta(max_length=MAX_BRANCHES)] = []
    omitted: Count = 0  # guesses that come before these, and were in earlier replies of this round
    tree: Literal["none", "growing", "grown"] = "none"  # but for the first, alternatives are sent
    fan: FanOut | None = None


class Replies(Struct, tag="replies"):
    replies: list[Reply]
    step_s: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # the drafter step behind these replies


Message = Hello | Goodbye | Updates | Replies


class MalformedError(ValueError):
    """The bytes are no message of this protocol."""


class VersionError(MalformedError):
    """The sender speaks another version."""


class _Envelope(Struct, array_like=True):
    """The one part that no version may change."""

    version: int
    sender: Annotated[str, Meta(max_length=64)]  # new at every start
    body: msgspec.Raw


_WIRE_FIELDS: Callable[[Draft], Any] = operator.itemgetter(slice(4))
_TREE_FIELDS: Callable[[Draft], Any] = operator.itemgetter(slice(5))
_ENVELOPE = msgspec.msgpack.Decoder(_Envelope)
_BODY = msgspec.msgpack.Decoder(Message)


def encode(sender: str, message: Message) -> bytes:
    if isinstance(message, Replies):
        message = Replies([_for_the_wire(reply) for reply in message.replies], message.step_s)
    return msgspec.msgpack.encode((VERSION, sender, message))


def _for_the_wire(reply: Reply) -> Reply:
    """A draft travels as its first four fields, or five for a tree."""
    cut = _WIRE_FIELDS if reply.tree == "none" else _TREE_FIELDS
    wire = msgspec.structs.replace(reply, guesses=list(map(cut, reply.guesses)))
    if reply.branches:
        wire.branches = [Branch(b.at, list(map(cut, b.guesses)), b.base) for b in reply.branches]
    return wire


def decode(data: bytes) -> tuple[str, Message]:
    if len(data) > MAX_MESSAGE_BYTES:
        raise MalformedError(f"{len(data)} bytes, and the limit is {MAX_MESSAGE_BYTES}")
    try:
        envelope = _ENVELOPE.decode(data)
        if envelope.version == VERSION:
            return envelope.sender, _BODY.decode(envelope.body)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError, OverflowError) as error:
        raise MalformedError(str(error)) from error
    raise VersionError(f"protocol version {envelope.version} does not match version {VERSION}")


def well_formed(reply: Reply, vocab_size: int) -> bool:
    """Its guesses are chains of ids in the vocabulary, and every q allows its own token."""
    guesses = reply.guesses
    for branch in reply.branches:
        guesses = guesses + branch.guesses
    for token, ids, probs, _, alternatives, parent in guesses:
        if token >= vocab_size or len(ids) != len(probs) or parent is not None:
            return False
        if alternatives and max(alternatives)[0] >= vocab_size:
            return False
        if ids and not (
            max(ids) < vocab_size
            and len(set(ids)) == len(ids)
            and abs(sum(probs) - 1) < Q_TOLERANCE
            and token in ids
            and probs[ids.index(token)] > 0
        ):
            return False
    return not reply.fan or reply.fan.well_formed(vocab_size)
