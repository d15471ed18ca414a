"""Placement by worth: tables of records alone, then real engines on a fake clock."""

from dataclasses import dataclass, field

import pytest

from minispec.config import DrafterConfig
from minispec.spec.policy.placement import TRIAL_PAUSE, Placement, Record, Sample
from tests.spec.policy.test_auto import FLAT, models, speedup  # noqa: F401
from tests.support.engines import greedy
from tests.support.world import World


@dataclass(eq=False)
class Drafter:
    added: float | None  # tokens for each request, in its rounds so far; None if it had none
    count: int = 0  # of sessions
    others: int = 0
    waited: float = 0.0
    record: Record = field(default_factory=Record)

    def __post_init__(self):
        self.sessions, self.load = range(self.count), self.count + self.others
        for _ in range(0 if self.added is None else 30):
            self.record.add(self.sample())

    def sample(self):
        return Sample(self.count or 1, self.added * (self.count or 1), self.waited)


@pytest.mark.parametrize(
    ("drafters", "chosen"),
    [
        ([Drafter(0, 0), Drafter(2, 30)], 1),
        ([Drafter(1.2, 1), Drafter(2, 30)], 1),
        ([Drafter(2, 1, waited=1), Drafter(1, 30)], 1),
        ([Drafter(2, 9), Drafter(1.95, 8)], 1),
        ([Drafter(2, 1, others=9), Drafter(2, 8)], 1),
        ([Drafter(1.95), Drafter(2)], 1),
        ([Drafter(2, 30), Drafter(None)], 1),
        ([Drafter(None, 1), Drafter(2, 30)], 1),
        ([Drafter(0, 30), Drafter(None, 1)], 1),
        ([Drafter(None, others=2), Drafter(None)], 1),
    ],
    ids=[
        "a useless one gets none",
        "nor does a worse one",
        "waits count against it",
        "equal ones share the load",
        "its other work is load too",
        "a tie goes to the better",
        "a new one gets a trial",
        "of one session",
        "or of more, if none pays",
        "the least loaded is tried first",
    ],
)
def test_where_a_new_session_goes(drafters, chosen):
    assert Placement().choose(drafters) is drafters[chosen]


@pytest.mark.parametrize(
    ("own", "other", "leaves"),
    [
        (Drafter(0, 1), Drafter(2, 1), True),
        (Drafter(1.3, 16), Drafter(2, 16), True),
        (Drafter(1.3, 1), Drafter(2, 1), False),  # that may be luck
        (Drafter(1.9, 64), Drafter(2, 64), False),
        (Drafter(2, 8, waited=2), Drafter(1, 8), True),
        (Drafter(None, 1), Drafter(2, 8), False),  # its trial is not over
        (Drafter(0, 1), Drafter(None), True),
        (Drafter(1, 1), Drafter(None), False),  # a new session will try it
        (Drafter(0, 8), Drafter(0), False),
    ],
)
def test_when_a_session_leaves(own, other, leaves):
    assert Placement().should_leave(own, [other]) is leaves


@pytest.mark.parametrize(
    ("busy", "waited", "pause"),
    [
        (Drafter(2, 31), 0, TRIAL_PAUSE),
        (Drafter(2, 1), 0, 400),
        (Drafter(2, 31), 1, 825),
        (Drafter(0, 31), 1, TRIAL_PAUSE),
    ],
    ids=["cheap", "half of the batch", "it held the batch up", "nothing to lose"],
)
def test_the_pause_after_a_failed_trial_follows_its_cost(busy, waited, pause):
    placement, poor = Placement(), Drafter(None)
    assert placement.choose([busy, poor]) is poor
    while not poor.record.measured:
        assert placement.observe({busy: busy.sample(), poor: Sample(1, 0, waited)})
    record = poor.record
    while poor.record is record:
        assert not placement.observe({busy: busy.sample()})
        placement.choose([busy, poor])
    assert placement.rounds == pytest.approx(pause, abs=16) and not poor.record.measured


def test_worth_is_the_speed_up_less_one():
    assert Drafter(2, 4, waited=0.5).record.worth == pytest.approx(3 / 1.5 - 1)


def make_fleet(models, names):  # noqa: F811
    sizes = {"block_size": 16, "num_kv_blocks": 512}
    world = World(models[0], step_s=FLAT, speculative={"policy": "auto"}, **sizes)
    for name in names:
        join(world, models, name)
    return world


def join(world, models, name):  # noqa: F811
    model, step_s = models[2 if name == "useless" else 1], 0.3 if name == "slow" else 0.005
    return world.add_drafter(model, step_s, DrafterConfig(name=name), num_kv_blocks=2048)


def test_requests_one_at_a_time_find_the_good_drafter_that_joined_last(models):  # noqa: F811
    world = make_fleet(models, ["useless", "slow", "good"])
    for _ in range(3):
        speedup(world, count=30)
    alone = make_fleet(models, ["good"])
    speedup(alone, count=30)
    assert speedup(world, count=80) > 0.9 * speedup(alone, count=80) > 2
    status = world.proposer.status()
    assert status["drafter_worth/good"] > 1.5 > 0.25 > status["drafter_worth/useless"]


def test_a_rest_ends_when_a_drafter_joins_and_the_batch_moves_to_it(models):  # noqa: F811
    world = make_fleet(models, ["useless"])
    for number in range(4):
        world.engine.add_request(str(number), [5 + number], greedy(900))
    while not world.proposer.rests:
        world.engine.step()
    good = join(world, models, "good")
    rested = world.proposer.rests.total()
    for _ in range(36):
        world.engine.step()
    assert len(good.drafter.sessions) == 4 and world.proposer.rests.total() == rested
    assert world.proposer.counts["moves"] == 4


def test_a_slow_drafters_trial_leaves_the_times_that_plan_the_rounds(models):  # noqa: F811
    world = make_fleet(models, ["good"])
    for number in range(4):
        world.engine.add_request(str(number), [5 + number], greedy(900))
    for _ in range(20):
        world.engine.step()
    slow = world.add_drafter(models[1], 0.03, DrafterConfig(name="slow"), num_kv_blocks=2048)
    world.idle(1)
    world.engine.add_request("trial", [9], greedy(900))
    replies_s, steps_s = [], []
    for _ in range(20):
        world.engine.step()
        replies_s.append(world.proposer.measured.reply_s)
        steps_s.append(world.proposer.measured.step_s)
    assert slow.drafter.counts["guesses"]
    assert max(replies_s) < 0.015 < world.proposer.status()["drafter_reply_seconds/slow"]
    assert max(steps_s) == pytest.approx(0.005)
