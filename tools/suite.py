"""The measurements of docs/benchmarks.md, against one loaded target. Each part gets a folder.

Except in the part `long_prompt`, prompts stay in the prefix caches between turns, so the figures
are of decoding alone.
"""

import argparse
import asyncio
import dataclasses

from minispec.api.errors import ConfigError
from minispec.bench import client, report
from minispec.bench.loads import Load
from minispec.bench.measure import measure
from minispec.bench.methods import METHODS
from minispec.bench.rig import Contender, Rig
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.cli.flags import run_command
from tools.compare_peers import add_peer_flags, peer

AUTO = ("plain", "standalone-auto", "auto")
SUMMARIES = 80  # where they start in Spec-Bench, after the chat prompts


class Suite:
    def __init__(self, benchmark: Benchmark, rig: Rig, args) -> None:
        self.benchmark, self.rig, self.args = benchmark, rig, args

    def headline(self) -> None:
        self.run("headline", self.many(["plain", "hybrid", "auto"]), self.prompts(6, 512))

    def chat(self) -> None:
        bodies = self.prompts(36, 64, dataset=self.args.spec_bench)[::6]
        self.run("chat", self.many(["plain", "auto"]), bodies)

    def sampled(self) -> None:
        self.run("sampled", self.many(["plain", "auto"]), self.prompts(6, 64, temperature=1))

    def two_cores(self) -> None:
        peers = [self.llama(all_cores=True, drafts=drafts) for drafts in (3, 5)]
        ours = [self.one(method, all_cores=True) for method in ("plain", "standalone-auto")]
        self.run("two-cores", [*ours, *peers], self.prompts(6, 512))

    def two_cores_q8(self) -> None:
        if not self.args.q8_gguf:
            raise ConfigError("the part two_cores_q8 needs --q8-gguf")
        peers = [self.llama(all_cores=True, drafts=n, gguf=self.args.q8_gguf) for n in (0, 3)]
        ours = self.one("standalone-auto", all_cores=True)
        self.run("two-cores-q8", [ours, *peers], self.prompts(3, 512))

    def methods(self) -> None:
        contenders = [*self.many(METHODS), self.llama()]
        self.run("methods", contenders, self.prompts(3, 64, skip_prompts=12))

    def batch(self) -> None:
        self.run("batch", self.many(AUTO), self.prompts(8, 32), 8)

    def trees(self) -> None:
        """Only its counts matter, so a wait for drafts is never cut short."""
        patient = "num_speculative_tokens=7, draft_timeout_ms=60_000"
        contenders = [
            self.one(f"{method}({patient}, tree_nodes={nodes})", f"{method}, {shape}")
            for method in ("standalone", "ordinary")
            for shape, nodes in (("chain", 0), ("tree", 15))
        ]
        for name, dataset in (("gsm8k", {}), ("chat", {"dataset": self.args.spec_bench})):
            self.run(f"trees-{name}", contenders, self.prompts(6, 80, **dataset), 6, repeats=1)

    def long_prompt(self) -> None:
        contenders = [self.rig.contender(method) for method in AUTO]
        source = {"dataset": self.args.spec_bench, "skip_prompts": SUMMARIES}
        bodies = self.prompts(6, 24, input_len=1024, **source)[::2]
        self.run("long-prompt", contenders, bodies, cached=False)

    def useless(self) -> None:
        contenders = [
            self.one("plain"),
            self.one("standalone-auto(load_format='dummy')", "standalone-auto"),
            self.one("auto(load_format='dummy')", "auto"),
        ]
        self.run("useless", contenders, self.prompts(6, 64))

    def users(self) -> None:
        both = [self.one("auto"), self.one("auto", "auto, 0.25 a second", user_tokens=16)]
        self.run("users", both, self.prompts(9, 96), user_rate=0.25)

    def one(self, method: str, name: str | None = None, **options) -> Contender:
        return self.rig.contender(method, name, keep_cache=True, **options)

    def many(self, methods) -> list[Contender]:
        return [self.one(method) for method in methods]

    def llama(self, all_cores=False, drafts=0, gguf=None) -> Contender:
        changes = {"llama_drafts": drafts, "gguf": gguf or self.args.gguf}
        args = argparse.Namespace(**vars(self.args) | changes)
        name = "llama.cpp-draft" if drafts else "llama.cpp"
        contender = peer(self.rig, name, args, 1, all_cores)
        contender.name += f", {drafts}" if drafts else ""
        contender.endpoint.extra["cache_prompt"] = True
        return contender

    def prompts(self, count: int, max_tokens: int, **changes) -> list[dict]:
        changes |= {"num_prompts": count, "max_tokens": max_tokens}
        return self.benchmark.make_bodies(dataclasses.replace(self.benchmark.workload, **changes))

    def run(
        self, name, contenders, bodies, streams=1, repeats=3, cached=True, user_rate=None
    ) -> None:
        """The first contender is the baseline. With one stream, each repeat has its own prompts."""
        self.rig.wait_until_healthy()
        if cached:
            contenders[0].prepare()
            reading = [body | {"max_tokens": 1} for body in bodies]
            asyncio.run(client.load(contenders[0].endpoint, reading, 1))
        options = {"baseline": contenders[0].name, "warm_up": not cached}
        loads = [Load(streams, drafter_request_rate=user_rate)]
        rows = measure(contenders, bodies, loads, repeats, deal=streams == 1, **options)
        folder = report.prepare_folder(str(self.benchmark.folder / name))
        report.record(rows, folder, self.benchmark.settings)
        for trace in self.rig.folder.glob("trace-*.jsonl"):
            trace.rename(folder / trace.name)
        for contender in contenders:
            if contender.name.startswith("llama.cpp"):
                self.rig.stop(contender.endpoint)


PARTS = (
    *("headline", "chat", "sampled", "two_cores", "two_cores_q8", "methods", "batch"),
    *("trees", "long_prompt", "useless", "users"),
)


def main() -> None:
    parser = benchmark_parser(description=__doc__)
    parser.add_argument("--spec-bench", required=True, help="Spec-Bench's questions")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    add_peer_flags(parser)
    parser.add_argument("--q8-gguf", help="the target's weights for llama.cpp, in Q8_0")
    args = parser.parse_args()
    benchmark = Benchmark(args)
    with benchmark.rig() as rig:
        for part in args.parts:
            # With traces in a new place, methods start with no measurements from other parts.
            rig.folder = report.prepare_folder(str(benchmark.folder / "logs" / part))
            getattr(Suite(benchmark, rig, args), part)()


if __name__ == "__main__":
    run_command(main)
