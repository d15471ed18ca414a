"""Times JSON extraction with and without a grammar, in turns, as `tools.suite` times its parts."""

from minispec.bench.run import Benchmark, benchmark_parser
from minispec.flags import run_command
from tests.long.schemas import EXTRACTIONS, extraction
from tools.suite import Suite


def main() -> None:
    parser = benchmark_parser(description=__doc__)
    parser.add_argument("--one-line", action="store_true", help="set disable_any_whitespace")
    parser.set_defaults(**{"num-prompts": len(EXTRACTIONS), "max-tokens": 64})
    args = parser.parse_args()
    benchmark = Benchmark(args)
    bodies = [
        {
            "messages": extraction(text, schema),
            "structured_outputs": {"json": schema, "disable_any_whitespace": args.one_line},
            "temperature": 0,
            "max_tokens": benchmark.workload.max_tokens,
        }
        for text, schema in EXTRACTIONS[: benchmark.workload.num_prompts]
    ]
    with benchmark.rig() as rig:
        suite = Suite(benchmark, rig, args)
        free = [suite.one(method, f"{method}, no grammar") for method in ("plain", "auto")]
        for contender in free:
            contender.endpoint.extra["structured_outputs"] = None
        contenders = suite.many(["plain", "auto"]) + free
        suite.run("structured", contenders, bodies, repeats=min(3, len(bodies)))


if __name__ == "__main__":
    run_command(main)
