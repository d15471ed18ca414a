"""Policies: from measurements to the plan of the next round, with no I/O."""

import math
from dataclasses import dataclass
from typing import Protocol

from minispec.errors import ConfigError


@dataclass(frozen=True)
class Measurements:
    """What the target knows before a round. Times are moving averages, and 0 until measured."""

    verify_s: float  # T_T: one target pass
    draft_s: float  # T_D: one drafted token as the target sees it, with queueing and the network
    accepted_length: float  # L: tokens from a request that had drafts, counting the bonus token
    rollback_ratio: float  # r: the share of requests whose prepared drafts just turned out wrong
    num_drafts: int  # γ − 1: `num_speculative_tokens`
    batch_size: int = 1

    @property
    def drafting_is_bottleneck(self) -> bool:
        """γ·T_D > T_T: a continuation cannot be finished during one target pass."""
        return (self.num_drafts + 1) * self.draft_s > self.verify_s

    @property
    def critical_ratio(self) -> float:
        """r*: the rollback ratio above which waiting for repairs beats going on without them."""
        gain, repair_s = self.accepted_length - 1, self.num_drafts * self.draft_s
        if gain <= 0:
            return math.inf  # drafts add nothing, so none is worth waiting for
        if not repair_s:
            return 0.0
        return self.accepted_length * repair_s / ((self.verify_s + repair_s) * gain)


@dataclass(frozen=True)
class Plan:
    """Every wait is capped, whatever a plan says."""

    mode: str  # its name in logs, metrics and traces
    num_drafts: int  # to verify for each request, at most
    wait_for_repairs: bool = False  # else a request in rollback decodes one token
    wait_for_continuations: bool = False  # else a request verifies what has arrived


class Policy(Protocol):
    def plan(self, measured: Measurements) -> Plan: ...


class Ordinary:
    """Wait until every request has its drafts."""

    def plan(self, measured: Measurements) -> Plan:
        return Plan("ordinary", measured.num_drafts, True, True)


class Parallel:
    """Go on while the drafter repairs. If it cannot keep up, wait for its continuations."""

    def plan(self, measured: Measurements) -> Plan:
        if measured.drafting_is_bottleneck:
            return Plan("conservative", measured.num_drafts, wait_for_continuations=True)
        return Plan("parallel", measured.num_drafts)


class Hybrid:
    """SPECTRE: parallel while the rollback ratio is at most r*, and else ordinary."""

    def plan(self, measured: Measurements) -> Plan:
        parallel = measured.rollback_ratio <= measured.critical_ratio
        return (Parallel() if parallel else Ordinary()).plan(measured)


POLICIES: dict[str, type[Policy]] = {"ordinary": Ordinary, "parallel": Parallel, "hybrid": Hybrid}


def make_policy(policy: str | Policy) -> Policy:
    if isinstance(policy, str):
        if policy in POLICIES:
            return POLICIES[policy]()
    elif not isinstance(policy, type) and callable(getattr(policy, "plan", None)):
        return policy
    raise ConfigError(
        f"policy must be one of {', '.join(POLICIES)}, or an object with a plan method, "
        f"not {policy!r}"
    )
