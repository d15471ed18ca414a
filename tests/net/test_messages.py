"""The decoder returns a valid message or raises its own error, whatever it is given."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minispec import Draft
from minispec.config import DrafterConfig
from minispec.net import messages
from minispec.net.messages import FanOut, Goodbye, Hello, Replies, Reply, Settings, Update, Updates
from minispec.spec.drafter.drafter import Drafter
from tests.support.engines import make_engine

EXAMPLES = [
    Hello("abc", 100, 2048, 3),
    Goodbye("no"),
    Updates([Update(1, 2, 0, [5, 6], 7, Settings(2, 0.5, logit_bias={3: 1.0}, noise_key=9))], [4]),
    Replies([Reply(1, 2, "drafts", 2, [Draft(5, [5, 6], [0.75, 0.25])])], 0.02),
    Replies([Reply(1, 2, fan=FanOut([(0, 5), (1, 6)], [[7], [8, 9]], [[0.5], [1.0, 0.25]]))]),
]
KEYS = ["type", "updates", "replies", "hello", "session", "round", "keep", "guesses", "release"]
values = st.recursive(
    st.none()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.sampled_from(KEYS)
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)


def decodes_or_refuses(data):
    with contextlib.suppress(messages.MalformedError):
        sender, message = messages.decode(data)
        again = messages.encode(sender, message)
        assert messages.encode(*messages.decode(again)) == again


@pytest.mark.parametrize("message", EXAMPLES)
def test_round_trip(message):
    assert messages.decode(messages.encode("me", message)) == ("me", message)


def test_version_1_as_another_implementation_would_write_it():
    reply = {"session": 1, "round": 2, "start": 2, "guesses": [[5], [6, [6], [1]]], "later": 0}
    data = msgspec.msgpack.encode([1, "me", {"type": "replies", "replies": [reply]}])
    guesses = [Draft(5), Draft(6, [6], [1.0])]
    assert messages.decode(data) == ("me", Replies([Reply(1, 2, "drafts", 2, guesses)]))
    with pytest.raises(messages.VersionError, match="version 2"):
        messages.decode(msgspec.msgpack.encode([2, "me", "anything"]))


def test_a_fan_as_another_implementation_would_write_it():
    fan = [[[0, 5], [1, 6]], [[7], [8, 9]], [[0.5], [1, 0.25]]]
    body = {"type": "replies", "replies": [{"session": 1, "round": 2, "fan": fan}]}
    [reply] = messages.decode(msgspec.msgpack.encode([1, "me", body]))[1].replies
    branches = [reply.fan.branch(row) for row in (0, 1)]
    assert [(b.at, [g.token for g in b.guesses]) for b in branches] == [(0, [5, 7, 8]), (1, [6, 9])]
    assert messages.well_formed(reply, 10) and not messages.well_formed(reply, 9)


@pytest.mark.parametrize(
    "arrays",
    [
        ([[7]], []),
        ([[7]], [[]]),
        ([[7], [8]], [[1.0], [1.0]], [[[(3, 1.0)]]]),
        ([[7]], [[1.0]], [[[(10, 1.0)]]]),
    ],
)
def test_a_fan_with_uneven_arrays_or_an_unknown_token_is_malformed(arrays):
    assert not messages.well_formed(Reply(1, 2, fan=FanOut([(0, 5)], *arrays)), 10)


def test_deep_nesting_is_refused():
    with pytest.raises(messages.MalformedError):
        messages.decode(b"\x93\x01\xa2me" + b"\x91" * 1_000_000)


@settings(max_examples=300)
@given(st.binary() | values.map(lambda body: msgspec.msgpack.encode([1, "me", body])))
def test_arbitrary_input(data):
    decodes_or_refuses(data)


@settings(max_examples=1000)
@given(st.sampled_from(EXAMPLES), st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3))
def test_damaged_messages(message, start, length, patch):
    data = bytearray(messages.encode("me", message))
    data[start % len(data) : start % len(data) + length] = patch
    decodes_or_refuses(bytes(data))


small = st.integers(0, 4) | st.just(2**31)
some_settings = st.builds(
    Settings,
    small,
    temperature=st.floats(0, 2) | st.floats(),
    top_k=st.integers(-2, 2**40) | st.just(0),
    repetition_penalty=st.floats(0, 3),
    logit_bias=st.dictionaries(small, st.floats(-100, 100), max_size=2),
    min_tokens=small,
    end_tokens=st.lists(small, max_size=5),
    noise_key=st.none() | st.integers(0, 2**63 - 1),
)
updates = st.builds(
    Update,
    st.integers(0, 1),
    small,
    st.just(0) | small,
    st.lists(small, max_size=40),
    st.integers(0, 64),
    st.none() | some_settings,
    st.none() | st.integers(0, 3),
)


@pytest.fixture(scope="module")
def engine(drafter):
    return make_engine(drafter, max_model_len=24)


@settings(max_examples=200)
@given(st.lists(updates, max_size=4), st.sampled_from([1, 5, 2**31]))
def test_no_decodable_update_harms_a_drafter(engine, script, vocab_size):
    drafter = Drafter(engine, DrafterConfig())
    for update in script:
        drafter.apply("t", Updates([update]), Hello("", vocab_size, 1024, fans=True))
        while drafter.step():
            pass
        assert not drafter.busy
    drafter.apply("t", Updates(release=[0, 1]), Hello("", vocab_size, 1024, fans=True))
    assert engine.pool.usage == 0
