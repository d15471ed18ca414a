"""`bench run`: from flags to servers, turns, a table and plots."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minispec.bench import report
from minispec.bench.client import Body, Endpoint
from minispec.bench.measure import measure
from minispec.bench.rig import LOCAL_METHODS, Contender, Rig
from minispec.bench.traces import Round, read_trace
from minispec.bench.workloads import Workload
from minispec.config import Config, EngineConfig, SpeculativeConfig
from minispec.curves import parse_points
from minispec.errors import ConfigError
from minispec.flags import Parser, from_flags, parse_counts
from minispec.options import option
from minispec.spec.policy import POLICIES

METHODS = (*LOCAL_METHODS, *POLICIES)
WITHOUT_DRAFT_MODEL = ("plain", "ngram")
SET_BY_THE_BENCH = ("method", "listen", "allow_insecure", "policy", "trace")


@dataclass(frozen=True)
class RunConfig(Config):
    """How to measure."""

    methods: str = option("plain,hybrid,auto", f"a comma-separated list of {', '.join(METHODS)}")
    concurrency: str | None = option(
        None, "a comma-separated list of numbers of clients (default: 1, or no cap with a rate)"
    )
    request_rate: float | None = option(None, "Poisson arrivals, in requests a second", gt=0)
    repeats: int = option(1, "runs of each method; speeds are their median", ge=1)
    equal_hardware: bool = option(False, "methods without a remote drafter get its cores too")
    drafter_request_rate: float | None = option(
        None, "16-token requests a second from the drafter's own users", gt=0
    )
    synthetic_acceptance: float | None = option(
        None, "for dummy weights or --drafter-ms: each draft is right at this rate", ge=0, le=1
    )
    target_ms: str | None = option(
        None, "simulate the target's device: a pass by its tokens, like 1:20,256:25,1024:94"
    )
    drafter_ms: str | None = option(None, "simulate the drafter's device, likewise")
    link_latency_ms: float = option(0.0, "added to each round trip to the drafter", ge=0)
    target_price: float | None = option(None, "of a million output tokens, for the benefit", ge=0)
    drafter_price: float = option(0.0, "of a million tokens for the drafter's own users", ge=0)
    url: str | None = option(None, "measure this OpenAI-compatible server, and start none")
    api_key: str | None = option(None, "for --url")
    output: str = option("bench-results", "the folder for results, plots, traces and logs")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_points("--target-ms", self.target_ms)
        parse_points("--drafter-ms", self.drafter_ms)
        if self.drafter_ms and not self.target_ms:
            raise ConfigError("--drafter-ms needs --target-ms: simulate both devices or neither")
        if self.target_ms and self.url:
            raise ConfigError("--target-ms cannot simulate the device of the server at --url")


def benchmark_parser(parser: Parser | None = None, **options: Any) -> Parser:
    parser = parser or Parser(**options)
    parser.add_config(RunConfig)
    parser.add_config(Workload)
    # --seed is the workload's, and a simulation goes through --target-ms.
    parser.add_config(EngineConfig, without=["seed", "simulated_pass_ms"], threads=1)
    parser.add_config(SpeculativeConfig, without=SET_BY_THE_BENCH)
    return parser


class Benchmark:
    """Checks every flag and reads the prompts before any server starts."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.config = config = from_flags(RunConfig, args)
        self.workload = from_flags(Workload, args)
        self.engine = _engine_config(config, args)
        self.speculative = _speculative_config(config, args)
        self.methods = list(dict.fromkeys(name.strip() for name in config.methods.split(",")))
        for method in () if config.url else self.methods:
            if method not in METHODS:
                raise ConfigError(f"--methods: {method!r} is not one of {', '.join(METHODS)}")
            if method in WITHOUT_DRAFT_MODEL:
                continue
            if not self.speculative.model:
                raise ConfigError(f"the method {method} needs --draft-model")
            if config.target_ms and not config.drafter_ms:
                raise ConfigError(f"with --target-ms, the method {method} needs --drafter-ms")
        self.concurrencies: list[int | None] = [None if config.request_rate else 1]
        if config.concurrency:
            self.concurrencies = [*parse_counts("--concurrency", config.concurrency)]
        self.bodies = self.make_bodies(self.workload)
        if config.synthetic_acceptance is not None:  # both models write one token; the drafter errs
            forced: Body = {"ignore_eos": True}
            if not config.target_ms:  # a simulated device prefers one token by itself
                forced["logit_bias"] = {"10": 100}
            self.bodies = [body | forced for body in self.bodies]
        self.folder = report.prepare_folder(config.output)

    def rig(self) -> Rig:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped
        engine, speculative = self.engine, self.speculative
        drafting = set() if self.config.url else set(self.methods) - {"plain", "ngram"}
        if own_process := {method not in LOCAL_METHODS for method in drafting}:
            from minispec.assemble import share_gpu  # imports torch

            engine, speculative = share_gpu(engine, speculative, list(own_process))
        return Rig(engine, speculative, self.folder, self.config.link_latency_ms / 1000)

    def contenders(self, rig: Rig) -> list[Contender]:
        config = self.config
        if config.url:
            return [
                Contender("url", Endpoint(config.url, {"model": self.engine.model}, config.api_key))
            ]
        return [
            rig.contender(
                method,
                all_cores=config.equal_hardware and method in LOCAL_METHODS,
                user_rate=config.drafter_request_rate,
            )
            for method in self.methods
        ]

    def run(self, rig: Rig, contenders: Sequence[Contender]) -> list[report.Row]:
        print(f"Starting the servers; their logs are in {self.folder}", file=sys.stderr)
        rig.wait_until_healthy()
        rows = report.record(self._progress(contenders), self.folder, self.settings)
        from minispec.bench import plots

        plots.plot_results(rows, self.folder)
        for trace in self.folder.glob("trace-*.jsonl"):
            picture = self.folder / f"{trace.stem.replace('trace', 'timeline', 1)}.png"
            plots.plot_timeline(_last_stretch(read_trace(trace)), picture, rig.simulated)
        return rows

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "run": dataclasses.asdict(self.config) | {"api_key": None},
            "workload": dataclasses.asdict(self.workload),
            "engine": dataclasses.asdict(self.engine),
            "speculative": dataclasses.asdict(self.speculative),
        }

    def _progress(self, contenders: Sequence[Contender]) -> Iterator[list[report.Row]]:
        config, workload = self.config, self.workload
        levels, rate = self.concurrencies, config.request_rate
        for rows in measure(contenders, self.bodies, levels, config.repeats, rate, workload.seed):
            for row in rows:
                row["synthetic_acceptance"] = config.synthetic_acceptance
                if config.target_price is not None:  # the paper's: revenue per device in 1,000 s
                    revenue = config.target_price * row["output_tokens_per_s"]
                    revenue += config.drafter_price * row["drafter_tokens_per_s"]
                    row["benefit"] = revenue / 1000 / (sum(row["devices"].values()) or 1)
            yield rows

    def make_bodies(self, workload: Workload) -> list[Body]:
        workload.conversations()  # a broken file is reported before the slow imports
        if self.config.url and not workload.needs_tokenizer:
            return workload.bodies(None)
        from minispec.engine.model.architecture import read_architecture
        from minispec.engine.model.files import ModelFiles
        from minispec.engine.text.tokenizer import Tokenizer

        files = ModelFiles(self.engine.model)
        return workload.bodies(Tokenizer(files), read_architecture(files).vocab_size)


def _engine_config(config: RunConfig, args: argparse.Namespace) -> EngineConfig:
    engine = from_flags(EngineConfig, argparse.Namespace(**vars(args) | {"seed": None}))
    if config.target_ms and engine.tensor_parallel_size > 1:
        raise ConfigError("--target-ms stands for all ranks; drop --tensor-parallel-size")
    return dataclasses.replace(engine, simulated_pass_ms=config.target_ms)


def _speculative_config(config: RunConfig, args: argparse.Namespace) -> SpeculativeConfig:
    speculative = from_flags(SpeculativeConfig, args)
    if config.drafter_ms and not speculative.model:
        raise ConfigError("--drafter-ms needs --draft-model, for its vocabulary")
    return dataclasses.replace(
        speculative,
        synthetic_acceptance=config.synthetic_acceptance,
        simulated_pass_ms=config.drafter_ms,
    )


def _last_stretch(rounds: list[Round]) -> list[Round]:
    """Up to 24 rounds that follow the last prompt."""
    start = max((index + 1 for index, each in enumerate(rounds[:-1]) if each.prefill), default=0)
    return rounds[start : start + 24]
