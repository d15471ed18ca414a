"""What the host costs at the paper's batch sizes: every method through `LLM`, on a simulated GPU.

The methods take turns in each repeat. "busy" is the share of the time that the passes in the
target's process account for. "of the limit" is stricter: see `limit`.
"""

import contextlib
import random
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from minispec import LLM, SamplingParams
from minispec.bench.report import table
from minispec.cli.flags import Parser, parse_counts, run_command
from minispec.config.curves import curve, parse_points
from minispec.spec.target.local import LocalProposer

MODEL = str(Path(__file__).parent / "configs" / "simulated")
SAMPLING = {
    "sampled": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "greedy": {"temperature": 0},
}
DRAFTS = 3  # of `standalone`


def make_llm(method: str, args) -> LLM:
    drafter = {
        "model": MODEL,
        "simulated_pass_ms": args.drafter_ms,
        "synthetic_acceptance": args.acceptance,
    }
    if method == "standalone":
        drafter["policy"] = "ordinary"
    elif method != "standalone-auto":
        drafter |= {"method": "remote", "policy": method}
    speculative = None if method == "plain" else drafter
    return LLM(MODEL, speculative, simulated_pass_ms=args.target_ms, threads=1)


def limit(method: str, batch: int, args) -> float | None:
    """Tokens a second, for a batch that is always full and has no prompts to read."""
    target_s = curve(parse_points("--target-ms", args.target_ms))
    drafter_s = curve(parse_points("--drafter-ms", args.drafter_ms))
    if method == "standalone":
        length = sum(args.acceptance**depth for depth in range(DRAFTS + 1))
        return batch * length / (target_s(batch * (DRAFTS + 1)) + DRAFTS * drafter_s(batch))
    return batch / target_s(batch) if method == "plain" else None


def busy_s(llm: LLM) -> float:
    proposer = llm.engine.proposer
    local = [proposer.drafter.engine] if isinstance(proposer, LocalProposer) else []
    return sum(engine.runner.busy_s for engine in (llm.engine, *local))


class Run(NamedTuple):
    speed: float  # all the output tokens of one call of `generate`, over all its time
    busy: float


def measure(llm: LLM, batch: int, sampling: str, args) -> Run:
    prompts = [random.choices(range(3, 259), k=args.input_len) for _ in range(batch)]
    params = SamplingParams(max_tokens=args.max_tokens, ignore_eos=True, **SAMPLING[sampling])
    started_s, before_s = time.perf_counter(), busy_s(llm)
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - started_s
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    return Run(tokens / seconds, (busy_s(llm) - before_s) / seconds)


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--target-ms", default="1:20,256:25,1024:94")
    parser.add_argument("--drafter-ms", default="1:2,128:4")
    parser.add_argument("--acceptance", type=float, default=0.8)
    parser.add_argument("--methods", default="plain,standalone,hybrid,auto")
    parser.add_argument("--sampling", default="sampled,greedy")
    parser.add_argument("--batch", default="32,128")
    parser.add_argument("--input-len", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = []
    with contextlib.ExitStack() as stack:
        methods = dict.fromkeys(["plain", *args.methods.split(",")])
        llms = {method: stack.enter_context(make_llm(method, args)) for method in methods}
        for sampling in args.sampling.split(","):
            for batch in parse_counts("--batch", args.batch):
                runs = [
                    {method: measure(llm, batch, sampling, args) for method, llm in llms.items()}
                    for _ in range(args.repeats)
                ]
                for method, llm in llms.items():
                    median = statistics.median(run[method].speed for run in runs)
                    ratios = [run[method].speed / run["plain"].speed for run in runs]
                    most = limit(method, batch, args)
                    rows.append(
                        {
                            "sampling": sampling,
                            "requests": batch,
                            "method": method,
                            "tokens/s": round(median),
                            "busy": f"{statistics.median(run[method].busy for run in runs):.3f}",
                            "of the limit": most and f"{median / most:.3f}",
                            "over plain": statistics.median(ratios),
                            "range": f"{min(ratios):.2f}-{max(ratios):.2f}",
                            "timeouts": llm.engine.proposer.status().get("events/timeouts", 0),
                        }
                    )
    print(f"Simulated device, with synthetic acceptance {args.acceptance}")
    print(table(rows))


if __name__ == "__main__":
    run_command(main)
