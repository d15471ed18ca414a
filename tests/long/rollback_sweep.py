"""Test the paper's central claim in simulation: do ordinary and parallel cross at r = r*?"""

import argparse

from minispec.bench.plan import ordinary_throughput, parallel_throughput
from minispec.bench.report import table
from minispec.bench.simulate import System, simulate
from minispec.config.curves import curve
from minispec.spec.policy.builtin import POLICIES
from minispec.spec.policy.plan import Measurements

TARGET_S, DRAFTS = 0.030, 3  # flat, as on a GPU


def compare(batch: int, draft_ms: float, acceptance: float) -> dict:
    draft_s = draft_ms / 1000
    system = System(curve({1: TARGET_S}), curve({1: draft_s}), acceptance)
    ordinary, parallel, hybrid = (
        simulate(system, POLICIES[name], DRAFTS, batch, 400 if batch <= 32 else 100)
        for name in ("ordinary", "parallel", "hybrid")
    )
    length, ratio = ordinary.accepted_length, parallel.rollback_ratio
    return {
        "batch": batch,
        "T_D ms": draft_ms,
        "acceptance": acceptance,
        "r in parallel": ratio,
        "r in ordinary": ordinary.rollback_ratio,
        "r*": Measurements(TARGET_S, draft_s, length, ratio, DRAFTS).critical_ratio,
        "Eq. 2 / Eq. 1": parallel_throughput(batch, length, ratio, TARGET_S)
        / ordinary_throughput(batch, length, DRAFTS + 1, TARGET_S, draft_s),
        "parallel / ordinary": parallel.tokens_per_s / ordinary.tokens_per_s,
        "hybrid / better": hybrid.tokens_per_s / max(ordinary.tokens_per_s, parallel.tokens_per_s),
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    rates = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
    cases = ((32, 2), (32, 3), (32, 5), (128, 3), (1, 3))
    rows = [compare(*case, rate) for case in cases for rate in rates]
    print(table(rows))
