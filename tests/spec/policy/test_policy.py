"""Policies and the breaker, as tables."""

import math

import pytest

from minispec.spec.policy.builtin import make_policy
from minispec.spec.policy.plan import Measurements
from minispec.spec.target.breaker import Breaker


def measured(draft_s=0.02, length=3.0, ratio=0.0):
    return Measurements(0.16, draft_s, length, ratio, num_drafts=3)


@pytest.mark.parametrize(
    ("policy", "state", "mode", "waits"),
    [
        ("ordinary", measured(), "ordinary", (True, True)),
        ("parallel", measured(ratio=1), "parallel", (False, False)),
        ("parallel", measured(draft_s=0.041), "conservative", (False, True)),
        ("hybrid", measured(ratio=0.40), "parallel", (False, False)),  # r* is 0.409
        ("hybrid", measured(ratio=0.41), "ordinary", (True, True)),
        ("hybrid", measured(ratio=0.5, draft_s=0.05), "conservative", (False, True)),
        ("hybrid", measured(ratio=1, length=1), "parallel", (False, False)),
        ("hybrid", measured(ratio=1, draft_s=0), "ordinary", (True, True)),
    ],
)
def test_plans(policy, state, mode, waits):
    plan = make_policy(policy).plan(state)
    assert (plan.mode, (plan.wait_for_repairs, plan.wait_for_continuations)) == (mode, waits)


def test_the_two_modes_are_equally_fast_at_the_critical_ratio():
    ratio = measured().critical_ratio
    assert pytest.approx((ratio + (1 - ratio) * 3.0) / 0.16) == 3.0 / (0.16 + 3 * 0.02)
    assert measured(length=0.9).critical_ratio == math.inf


def test_the_breaker_counts_consecutive_misses_then_probes_and_backs_off():
    breaker = Breaker(failures=2, cooldown_s=10)
    for _ in range(5):
        assert not breaker.miss(0)
        breaker.hit()
    assert [breaker.miss(0), breaker.miss(1)] == [False, True]
    assert [breaker.state(now) for now in (10.9, 11)] == ["open", "probing"]
    assert breaker.miss(12)
    assert [breaker.state(now) for now in (31.9, 32)] == ["open", "probing"]
    breaker.hit()
    assert breaker.state(32) == "closed"
