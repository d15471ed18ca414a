"""Contenders whose turns start in a state that takes some arranging."""

import dataclasses
import signal

from minispec.bench.rig import Contender, Rig


def stream_until(rig: Rig, body: dict, done) -> None:
    """Run a request that is not measured, and hang up once `done()` holds."""
    body = {**body, "stream": True, "ignore_eos": True, "max_tokens": 1000}
    with rig.target.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if line and done():
                return
    raise TimeoutError("the servers never reached the state to be measured")


def frozen(rig: Rig, policy: str, body: dict) -> Contender:
    """Each turn starts once the target has given up on a drafter that was stopped mid-request."""
    contender, (drafter, _) = (
        rig.contender(policy, f"{policy}, frozen drafter", keep_cache=True),
        rig.drafter(),
    )

    def given_up() -> bool:
        drafter.process.send_signal(signal.SIGSTOP)
        trips = rig.target.counters("minispec:events_total", "event")["breaker_trips"]
        return trips > 0 or not rig.target.http.get("/health").json()["drafters"]

    def prepare() -> None:
        contender.prepare()
        stream_until(rig, body, given_up)

    def finish() -> dict:
        drafter.process.send_signal(signal.SIGCONT)
        return contender.finish()

    return dataclasses.replace(contender, prepare=prepare, finish=finish)


def after_reading(rig: Rig, policy: str, body: dict, ratio: float = 1) -> Contender:
    """Each turn starts once the drafter has read the prompt, as it has after a real prefill."""
    flags = [f"--context-keep-ratio={ratio}"] if ratio < 1 else []
    contender = rig.contender(
        policy, f"{policy}, keep {ratio:g}", drafter_flags=flags, keep_cache=True
    )

    def rounds() -> dict:
        return rig.target.counters("vllm:spec_decode_num_drafts_total", "")

    def prepare() -> None:
        contender.prepare()
        before = rounds()
        stream_until(rig, body, lambda: rounds() != before)

    return dataclasses.replace(contender, prepare=prepare)
