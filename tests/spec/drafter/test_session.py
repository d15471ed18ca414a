"""The drafter's state machine: whatever it went through, it guesses as a fresh model would."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minispec.config import DrafterConfig
from minispec.net.messages import Hello, Settings, Update, Updates
from minispec.spec.drafter.compress import choose_window
from minispec.spec.drafter.drafter import Drafter
from tests.support.engines import make_engine, random_prompts
from tests.support.models import VOCAB, reference_greedy, reference_logits

[PROMPT] = random_prompts([10])


class Client:
    """Stands in for a target with one session."""

    def __init__(self, drafter, target="t", session=0):
        self.drafter, self.target, self.session, self.round = drafter, target, session, 0

    def tell(self, keep, append, ahead=3, verifying=None, **settings):
        self.round += 1
        opening = Settings(len(append), **settings) if self.round == 1 else None
        update = Update(self.session, self.round, keep, append, ahead, opening, verifying)
        self.drafter.apply(self.target, Updates([update]), Hello("", VOCAB, 1024, fans=True))

    def hear(self):
        self.steps = 0
        while self.drafter.step(ahead=True):
            self.steps += 1
        [reply] = self.drafter.replies()[self.target]
        self.status = reply.status
        branches = list(map(reply.fan.branch, range(len(reply.fan.turns)))) if reply.fan else []
        self.ways = [
            [guess.token for guess in reply.guesses[: branch.at] + branch.guesses]
            for branch in branches
        ]
        self.turns = [branch.at for branch in branches]
        return [guess.token for guess in reply.guesses]

    @property
    def request(self):
        return self.drafter.sessions[self.target, self.session]


@pytest.fixture(scope="module")
def engine(drafter):
    return make_engine(drafter)


@pytest.fixture
def client(drafter):
    return Client(Drafter(make_engine(drafter), DrafterConfig()))


moves = st.tuples(
    st.integers(0, 6) | st.just(0),  # committed tokens taken back
    st.integers(0, 5),  # guesses accepted
    st.lists(st.integers(3, 5), max_size=2),  # then other tokens
    st.integers(1, 5),  # ahead
    st.booleans(),  # the session loses its KV first
)


@settings(max_examples=60)
@given(st.lists(moves, min_size=1, max_size=6), st.sampled_from([16, 1024]))
def test_reconciliation(engine, drafter, script, limit):
    client = Client(Drafter(engine, DrafterConfig()))
    client.drafter.limit = limit
    client.tell(0, PROMPT)
    committed, guesses = list(PROMPT), client.hear()
    for back, accepted, others, ahead, evicted in script:
        if evicted:
            client.drafter.scheduler.remove(client.request)
        keep = max(1, len(committed) - back)
        committed[keep:] = guesses[:accepted] + others
        client.tell(keep, committed[keep:], ahead)
        guesses = client.hear()
        head, skipped = client.drafter.sessions["t", 0].window
        context = committed[:head] + committed[head + skipped :]
        assert client.request.tokens == context + guesses and client.request.length <= limit
        assert len(guesses) >= min(ahead, limit // 4)
        expected = reference_logits(drafter, context + guesses)[len(context) - 1 : -1].argmax(-1)
        assert guesses == expected.tolist()
        assert engine.pool.num_blocks - engine.pool.num_free == -(
            -client.request.table.computed // 4
        )
    client.drafter.apply("t", Updates(release=[0]), Hello("", VOCAB, 1024, fans=True))
    assert engine.pool.usage == 0 and not client.drafter.sessions


@pytest.mark.parametrize("in_flight", [False, True])
@pytest.mark.parametrize("penalty", [1.0, 1.5])
def test_branches_hold_what_a_fresh_model_would_guess_and_are_kept_when_taken(
    drafter, monkeypatch, in_flight, penalty
):
    """The target verifies any number of the guesses: with all, the bonus token's is yet to come."""
    engine, rng = make_engine(drafter), random.Random(0)
    monkeypatch.setattr(type(engine.runner), "asynchronous", in_flight)
    client, committed = Client(Drafter(engine, DrafterConfig(max_branches=8))), list(PROMPT)

    def fresh(tokens, count):
        return reference_greedy(drafter, tokens, count, repetition_penalty=penalty)

    client.tell(0, committed, 4, verifying=0, repetition_penalty=penalty)
    trunk, verifying = client.hear(), 0
    for _ in range(8):
        assert trunk == fresh(committed, len(trunk)) and len(trunk) >= verifying + 4
        assert len(client.ways) >= 3 and max(client.turns) <= verifying and client.steps == 4
        for way, at in zip(client.ways, client.turns, strict=True):
            assert way[at] != trunk[at] and len(way) >= at + 4
            assert way[at + 1 :] == fresh(committed + way[: at + 1], len(way) - at - 1)
        way, at = rng.choice([(trunk, verifying), *zip(client.ways, client.turns, strict=True)])
        verifying = rng.choice([1, len(way) - at - 1])
        client.tell(len(committed), way[: at + 1], verifying + 4, verifying)
        committed += way[: at + 1]
        assert client.request.tokens == committed + way[at + 1 :]
        trunk = client.hear()
    client.drafter.apply("t", Updates(release=[0]), Hello("", VOCAB, 1024))
    assert engine.pool.usage == 0


def test_a_fan_that_loses_its_kv_ends_and_its_trunk_goes_on(client, drafter):
    client.tell(0, PROMPT, 8, verifying=0)
    assert client.drafter.step() and client.drafter.step()
    client.drafter.scheduler.remove(client.request)
    assert client.hear() == reference_greedy(drafter, PROMPT, 8) and not client.drafter.busy
    assert set(map(len, client.ways)) == {2}


@pytest.mark.parametrize(("pass_s", "steps"), [(0, 8), (5.5, 5), (0.1, 3)])
def test_a_fan_has_only_the_steps_that_fit_into_the_targets_pass(drafter, pass_s, steps):
    engine, passes = make_engine(drafter), []
    client, forward = Client(Drafter(engine, DrafterConfig())), engine.runner.forward
    engine.runner.forward = lambda batch: passes.append(batch) or forward(batch)
    engine.clock = lambda: len(passes)  # each takes a second
    client.tell(0, PROMPT, 8, verifying=0)
    client.hear()
    update = Update(0, 2, len(PROMPT), [7], 8, verifying=0)
    client.drafter.apply("t", Updates([update], pass_s=pass_s), Hello("", VOCAB, 1024, fans=True))
    assert len(client.hear()) == steps


@pytest.mark.parametrize(("sessions", "steps"), [(16, 8), (17, 4)])
def test_with_many_sessions_fans_are_short_and_trunks_go_on(drafter, sessions, steps):
    shared = Drafter(make_engine(drafter), DrafterConfig(max_branches=64))
    clients = [Client(shared, target=str(number)) for number in range(sessions)]
    for client in clients:
        client.tell(0, PROMPT, 0)
    client.tell(len(PROMPT), [7], 8, verifying=0)
    assert client.hear() == reference_greedy(drafter, [*PROMPT, 7], 8)
    assert set(map(len, client.ways)) == {steps}


def test_a_target_that_takes_no_fans_gets_none(client):
    update = Update(0, 1, 0, PROMPT, 4, Settings(len(PROMPT)), verifying=0)
    client.drafter.apply("t", Updates([update]), Hello("", VOCAB, 1024))
    assert len(client.hear()) == 4 and not client.ways


def test_right_guesses_are_kept_and_wrong_ones_lose_their_kv(client):
    client.tell(0, PROMPT, 7)
    guesses = client.hear()
    assert (client.request.table.computed, client.drafter.busy) == (16, False)
    client.tell(10, guesses[:4], 4)
    assert client.hear()[:3] == guesses[4:] and client.steps == 1
    client.tell(14, [guesses[4], (guesses[5] + 1) % VOCAB])
    assert (client.request.table.computed, len(client.request.table.blocks)) == (15, 4)


def test_only_the_latest_waiting_update_is_drafted_for(client, drafter):
    client.tell(0, PROMPT)
    client.tell(10, [7])
    client.tell(11, [8])
    assert client.hear() == reference_greedy(drafter, [*PROMPT, 7, 8], 3)
    assert client.steps == 3


def test_a_stale_update_is_dropped_and_a_gap_asks_for_a_resync(client):
    client.tell(0, PROMPT)
    client.tell(10, [7])
    client.drafter.apply(
        "t", Updates([Update(0, 2, 10, [9], 3)]), Hello("", VOCAB, 1024, fans=True)
    )
    assert client.request.tokens[-1] == 7 and client.drafter.counts["stale"] == 1
    client.tell(12, [8])
    assert (client.hear(), client.status, client.drafter.sessions) == ([], "resync", {})


def test_a_full_drafter_says_so(drafter):
    shared = Drafter(make_engine(drafter, max_num_seqs=1), DrafterConfig())
    first, second = Client(shared, "a"), Client(shared, "b")
    for client in (first, second):
        client.tell(0, PROMPT)
        client.hear()
    assert (first.status, second.status) == ("drafts", "full")


@pytest.mark.parametrize(
    ("length", "ratio", "limit", "head", "tail"),
    [
        (1, 0.1, 9999, 1, 0),
        (256, 0.001, 9999, 256, 0),
        (1000, 0.001, 9999, 128, 128),
        (4000, 0.1, 9999, 200, 200),
        (4000, 1.0, 9999, 4000, 0),
        (4000, 1.0, 101, 50, 51),
    ],
)
def test_compression_keeps_both_ends(length, ratio, limit, head, tail):
    kept = choose_window(length, ratio, limit).apply(list(range(length)))
    assert kept == [*range(head), *range(length - tail, length)]
