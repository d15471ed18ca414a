"""Measure what a shared drafter costs its target: users of its own, a freeze, and compression.

Prompts stay in the target's prefix cache between turns, so the figures are of decoding alone.
"""

import asyncio
import dataclasses
import signal

from minispec.bench import client, report
from minispec.bench.measure import measure
from minispec.bench.rig import Contender, Rig
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.flags import run_command


def stream_until(rig: Rig, body: dict, done) -> None:
    """Run a request that is not measured, and hang up once `done()` holds."""
    body = {**body, "stream": True, "ignore_eos": True, "max_tokens": 1000}
    with rig.target.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if line and done():
                return
    raise TimeoutError("the servers never reached the state to be measured")


def with_users(rig: Rig, rates: list[float]) -> list[Contender]:
    idle = rig.contender("hybrid", "idle drafter", keep_cache=True)
    return [idle] + [
        rig.contender("hybrid", f"{rate:g} requests a second", user_rate=rate, keep_cache=True)
        for rate in rates
    ]


def frozen(rig: Rig, body: dict) -> Contender:
    """Each turn starts once the target has given up on a drafter that was stopped mid-request."""
    contender, (drafter, _) = rig.contender("hybrid", "frozen", keep_cache=True), rig.drafter()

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


def compressed(rig: Rig, body: dict, ratio: float) -> Contender:
    """Each turn starts once the drafter has read the prompt, as it has after a real prefill."""
    flags = [f"--context-keep-ratio={ratio}"] if ratio < 1 else []
    contender = rig.contender("hybrid", f"keep {ratio:g}", drafter_flags=flags, keep_cache=True)

    def rounds() -> dict:
        return rig.target.counters("vllm:spec_decode_num_drafts_total", "")

    def prepare() -> None:
        contender.prepare()
        before = rounds()
        stream_until(rig, body, lambda: rounds() != before)

    return dataclasses.replace(contender, prepare=prepare)


def main() -> None:
    parser = benchmark_parser(description=__doc__)
    parser.add_argument("--long-dataset", required=True, help="prompts for the compression part")
    parser.add_argument("--long-skip", type=int, default=0, help="start this far into them")
    parser.add_argument("--long-len", type=int, default=2048, help="their length in tokens")
    parser.add_argument("--parts", default="users,curve,frozen,compression")
    args = parser.parse_args()
    benchmark = Benchmark(args)
    short, repeats = benchmark.bodies, benchmark.config.repeats
    changes = {"dataset": args.long_dataset, "skip_prompts": args.long_skip, "num_prompts": 4}
    long = benchmark.make_bodies(
        dataclasses.replace(benchmark.workload, input_len=args.long_len, max_tokens=48, **changes)
    )[:1]
    brief = [{**short[0], "max_tokens": 12}]
    with benchmark.rig() as rig:
        plain = rig.contender("plain", keep_cache=True)
        parts = {
            "users": lambda: (with_users(rig, [0.25]), short, repeats),
            "curve": lambda: (with_users(rig, [1, 2, 4]), short, max(1, repeats // 3)),
            "frozen": lambda: ([plain, frozen(rig, brief[0])], brief, repeats),
            "compression": lambda: (
                [plain] + [compressed(rig, long[0], r) for r in (1, 0.5, 0.1)],
                long,
                1,
            ),
        }
        for name in args.parts.split(","):
            contenders, bodies, count = parts[name]()
            rig.wait_until_healthy()
            plain.prepare()
            asyncio.run(client.load(plain.endpoint, [{**b, "max_tokens": 1} for b in bodies], 1))
            rows = measure(
                contenders, bodies, [1], count, baseline=contenders[0].name, warm_up=False
            )
            folder = report.prepare_folder(str(benchmark.folder / name))
            report.record(rows, folder, benchmark.settings)


if __name__ == "__main__":
    run_command(main)
