"""The line that a busy server logs now and then, on the time since the last one."""

import logging
from collections import defaultdict
from collections.abc import Callable

from minispec.engine.core import Engine

log = logging.getLogger(__name__)

Status = dict[str, float | str]

NAMED_DRAFTERS = 8  # the metrics have them all
CAUSES = {"poor_guesses": "poor guesses", "slow_link": "a slow link or drafter"}


class LogLine:
    def __init__(self, engine: Engine, status: Callable[[], Status]) -> None:
        self.engine = engine
        self.status = status
        self._logged_s = engine.clock()
        self._totals: dict[str, float] = {}

    def now_and_then(self, interval_s: float) -> None:
        engine, stats = self.engine, self.engine.stats
        if (elapsed_s := engine.clock() - self._logged_s) < interval_s:
            return
        status = self.status()
        totals = {key: value for key, value in status.items() if not isinstance(value, str)}
        totals["tokens"] = stats.generation_tokens
        totals.update(proposals=stats.speculation.rounds, accepted=stats.speculation.accepted)
        new = defaultdict(float, {k: v - self._totals.get(k, 0) for k, v in totals.items()})
        self._totals = totals
        self._logged_s += elapsed_s
        if not new["tokens"] and not new["events/guesses"]:
            return
        parts = [
            f"{new['tokens'] / elapsed_s:.1f} tokens/s",
            f"running {len(engine.scheduler.running)}",
            f"waiting {len(engine.scheduler.waiting)}",
            f"KV {engine.pool.usage:.0%}",
        ]
        if new["proposals"]:
            parts.append(f"accepted length {1 + new['accepted'] / new['proposals']:.2f}")
        if new["round_seconds"] > 0 and new["plain_seconds"] > 0:  # else the proposer is new
            parts.append(f"speed-up {new['plain_seconds'] / new['round_seconds']:.2f}x")
        if new["events/guesses"]:
            parts.append(f"{new['events/guesses'] / elapsed_s:.1f} drafts/s")
        if busy_s := new["seconds/users"] + new["seconds/drafting"]:
            parts.append(f"{new['seconds/users'] / busy_s:.0%} of the work for its own users")
        parts += [
            f"{k} {status[k]}" for k in ("mode", "drafters", "targets", "sessions") if k in status
        ]
        parts += [f"resting for {CAUSES.get(cause, cause)}" for cause in _labels(new, "rests")]
        for name in sorted(_labels(new, "drafter_judged_tokens"))[:NAMED_DRAFTERS]:
            keys = f"drafter_accepted_tokens/{name}", f"drafter_judged_tokens/{name}"
            counts = new if 0 <= new[keys[0]] <= new[keys[1]] else totals  # else it has restarted
            share = counts[keys[0]] / counts[keys[1]]
            verdict = f"{name!r} is right {share:.0%}"
            if (reply_s := totals.get(f"drafter_reply_seconds/{name}")) is not None:
                verdict += f" and replies in {1000 * reply_s:.0f} ms"
            if (worth := totals.get(f"drafter_worth/{name}")) is not None:
                verdict += f" (worth {worth:.2f} tokens a round)"
            parts.append(verdict)
        log.info("%s", ", ".join(parts))


def _labels(counts: dict[str, float], family: str) -> list[str]:
    """Those of a family that have risen."""
    risen = [key.partition("/") for key, count in counts.items() if count > 0]
    return [label for own, _, label in risen if own == family]
