"""The workloads of the paper's Table 1, on simulated H200s, in a steady state.

Clients that each send their next request when the last has ended keep the batch full. The limit is
what the device alone allows: for drafting, with the best chain if the drafts cost nothing.
"""

import itertools
import random
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minispec import LLM, SamplingParams
from minispec.bench.report import table
from minispec.cli.flags import Parser, run_command

CONFIGS = Path(__file__).parent / "configs"
ANSWER_TOKENS = 1024
POOL_TOKENS = 265_600  # that an H200 holds beside Qwen3-32B


class Workload(NamedTuple):
    shared: int  # tokens that all prompts start with
    own: int
    clients: int


def parse_workload(text: str) -> Workload:
    """`gsm8k:32`, `sharegpt:128`, or a prompt's length in place of the name."""
    name, clients = text.split(":")
    shared, own = {"gsm8k": (800, 70), "sharegpt": (0, 4000)}.get(name) or (0, int(name))
    return Workload(shared, own, int(clients))


def make_llm(method: str, args) -> LLM:
    drafter = {"model": CONFIGS / "Qwen3-0.6B", "synthetic_acceptance": args.acceptance}
    if method == "standalone":
        drafter["policy"] = "ordinary"
    elif method != "standalone-auto":
        drafter |= {"method": "remote", "policy": method}
    return LLM(
        CONFIGS / "Qwen3-32B",
        None if method == "plain" else drafter,
        simulated_gpu="h200",
        num_kv_blocks=POOL_TOKENS // 16,
        threads=1,
    )


class Run(NamedTuple):
    speed: float  # in tokens a second
    limit: float
    busy: float  # the share of the time that the target's device works
    tokens_per_pass: float  # of a decoding request
    rests: int  # rounds without the drafter


def measure(llm: LLM, workload: Workload, args) -> Run:
    """The medians of several stretches.

    The first requests are already partway through their answers, so that ends are spread out.
    """
    engine, rng, numbers = llm.engine, random.Random(0), itertools.count()
    prefix, open_ids = rng.choices(range(264), k=workload.shared), set()
    sampling = {"temperature": args.temperature, "top_k": 20, "top_p": 0.95, "ignore_eos": True}
    fitting = (POOL_TOKENS - workload.shared) // (workload.own + ANSWER_TOKENS // 2)
    batch = min(workload.clients, fitting)

    def add(written: int = 0) -> None:
        prompt = prefix + rng.choices(range(264), k=workload.own + written)
        params = SamplingParams(max_tokens=ANSWER_TOKENS - written, **sampling)
        open_ids.add(engine.add_request(str(next(numbers)), prompt, params).request_id)

    def step() -> None:
        results = []
        engine.step_overlapped(results.extend)
        for ended in open_ids & {result.request_id for result in results if result.finished}:
            open_ids.remove(ended)
            add()

    def decoding() -> int:
        return sum(len(each.tokens) > each.sampler.prompt_len for each in engine.scheduler.running)

    def rests() -> int:
        return sum(n for name, n in engine.proposer.status().items() if name.startswith("rests/"))

    for client in range(workload.clients):
        add(max(0, batch - 1 - client) * ANSWER_TOKENS // batch)
    while decoding() < 0.9 * batch:
        step()
    warm_s = time.monotonic() + args.warm_up_s
    while time.monotonic() < warm_s:
        step()
    depths = range(8 if engine.proposer.status() else 1)
    limit = max(device_limit(engine.runner.roofline, workload, batch, d, args) for d in depths)
    runs = []
    for _ in range(args.repeats):
        started_s, busy_s, rested = time.monotonic(), engine.runner.busy_s, rests()
        tokens, turns = engine.stats.generation_tokens, 0
        while (seconds := time.monotonic() - started_s) < args.seconds:
            turns += decoding()
            step()
        tokens = engine.stats.generation_tokens - tokens
        busy_s, rested = engine.runner.busy_s - busy_s, rests() - rested
        runs.append(Run(tokens / seconds, limit, busy_s / seconds, tokens / turns, rested))
    for request_id in open_ids:
        engine.abort(request_id)
    return Run(*map(statistics.median, zip(*runs, strict=True)))


def device_limit(roofline, workload: Workload, batch: int, drafts: int, args) -> float:
    prompt = workload.shared + workload.own
    starts = np.full(batch, prompt + ANSWER_TOKENS // 2)
    pass_s = roofline.batch_s(starts, starts + 1 + drafts, batch * (1 + drafts))
    tokens = batch * sum(args.acceptance**depth for depth in range(1 + drafts))
    return 1 / (pass_s / tokens + roofline.prefill_s(prompt, workload.shared) / ANSWER_TOKENS)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--workloads", default="gsm8k:32,gsm8k:128,sharegpt:32,sharegpt:128")
    parser.add_argument("--methods", default="plain,standalone,hybrid,auto")
    parser.add_argument("--acceptance", type=float, default=0.84)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--warm-up-s", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=22)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for method in args.methods.split(","):
        with make_llm(method, args) as llm:
            for name in args.workloads.split(","):
                run = measure(llm, parse_workload(name), args)
                rows.append(
                    {
                        "workload": name,
                        "method": method,
                        "tokens/s": round(run.speed),
                        "of the limit": f"{run.speed / run.limit:.3f}",
                        "busy": f"{run.busy:.3f}",
                        "tokens a pass": run.tokens_per_pass,
                        "rests": round(run.rests),
                    }
                )
    print(f"Simulated H200s, with synthetic acceptance {args.acceptance}")
    print(table(sorted(rows, key=lambda row: args.workloads.index(row["workload"]))))


if __name__ == "__main__":
    run_command(main)
