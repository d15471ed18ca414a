"""The traffic under which a method is measured."""

import math
from typing import NamedTuple

from minispec.api.errors import ConfigError
from minispec.cli.flags import parse_counts


class Load(NamedTuple):
    """Its fields are keys of a row of results."""

    concurrency: int | None = 1  # None: no cap
    request_rate: float | None = None  # None: a client sends its next request when one has ended
    drafter_request_rate: float | None = None  # of the drafter's own users

    def __str__(self) -> str:
        text = f"concurrency {self.concurrency or 'not capped'}"
        if self.request_rate:
            text += f", {self.request_rate:g} requests/s"
        if self.drafter_request_rate:
            text += f", {self.drafter_request_rate:g}/s at the drafter"
        return text


def parse_loads(concurrency: str | None, rates: str | None, user_rates: str | None) -> list[Load]:
    """Concurrencies and rates go in pairs, and each pair meets each of the users' rates."""
    caps = parse_counts("--concurrency", concurrency, repeats=True) if concurrency else []
    arrivals = parse_numbers("--request-rate", rates) if rates else []
    if 0 in arrivals:
        raise ConfigError("--request-rate must be greater than 0")
    count = max(len(caps), len(arrivals), 1)
    if {len(caps), len(arrivals)} - {0, 1, count}:
        raise ConfigError(
            f"--concurrency and --request-rate go in pairs, but have {len(caps)} and "
            f"{len(arrivals)} values"
        )
    users = parse_numbers("--drafter-request-rate", user_rates) if user_rates else [0.0]
    loads = (
        Load(
            caps[index % len(caps)] if caps else None if arrivals else 1,
            arrivals[index % len(arrivals)] if arrivals else None,
            user_rate or None,
        )
        for index in range(count)
        for user_rate in users
    )
    return list(dict.fromkeys(loads))


def parse_numbers(flag: str, text: str, most: float = math.inf) -> list[float]:
    try:
        numbers = [float(each) for each in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if not all(math.isfinite(number) and 0 <= number <= most for number in numbers):
        bounds = f"from 0 to {most:g}" if most < math.inf else "that are not negative"
        raise ConfigError(f"{flag} takes numbers {bounds}, with commas between, not {text!r}")
    return numbers
