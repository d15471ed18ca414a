"""`bench run`: from flags to servers, turns, a table and plots."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.bench import report
from minispec.bench.client import Body, Endpoint
from minispec.bench.loads import parse_loads
from minispec.bench.measure import Progress, measure, turns
from minispec.bench.methods import METHODS, SET_BY_THE_BENCH, Method, split_methods
from minispec.bench.rig import Contender, Rig
from minispec.bench.traces import TracedRound, read_trace
from minispec.bench.workloads import Workload, add_workload_flags, workloads_from_flags
from minispec.cli.flags import Parser, from_flags
from minispec.config import EngineConfig, SpeculativeConfig
from minispec.config.base import Config
from minispec.config.curves import parse_points
from minispec.config.engine import GPUS


@dataclass(frozen=True)
class RunConfig(Config):
    """How to measure."""

    methods: str = option(
        "plain,hybrid,auto",
        f"a comma-separated list of {', '.join(METHODS)}, and your own policies and proposers as "
        "module:Class; METHOD(KEY=VALUE) has arguments, and METHOD@MODEL its own drafter or head",
    )
    concurrency: str | None = option(
        None, "a comma-separated list of numbers of clients (default: 1, or no cap with a rate)"
    )
    request_rate: str | None = option(
        None, "Poisson arrivals, in requests a second; a list pairs with --concurrency's"
    )
    repeats: int = option(1, "runs of each method; speeds are their median", ge=1)
    equal_hardware: bool = option(False, "methods without a remote drafter get its cores too")
    drafter_request_rate: str | None = option(
        None, "requests a second from the drafter's own users, or a comma-separated list"
    )
    drafter_max_tokens: int = option(16, "in each of their answers", ge=1)
    synthetic_acceptance: float | None = option(
        None, "for dummy weights or a simulation: each draft is right at this rate", ge=0, le=1
    )
    gpu: str | None = option(None, "put both models on simulated cards", choices=GPUS)
    target_ms: str | None = option(
        None, "simulate the target's device: a pass by its tokens, like 1:20,256:25,1024:94"
    )
    drafter_ms: str | None = option(None, "simulate the drafter's device, likewise")
    seconds: float | None = option(
        None, "in a simulation: measure this long in a steady state, not whole answers", gt=0
    )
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
        if self.gpu and self.target_ms:
            raise ConfigError("--gpu and --target-ms both price a pass; drop one")
        simulation = "--gpu" if self.gpu else self.target_ms and "--target-ms"
        if simulation and self.url:
            raise ConfigError(f"{simulation} cannot simulate the device of the server at --url")
        if self.seconds and not simulation:
            raise ConfigError("--seconds needs a simulated device: --gpu or --target-ms")
        if self.seconds and self.request_rate:
            raise ConfigError("--seconds keeps the batch full, so it takes no --request-rate")


def benchmark_parser(parser: Parser | None = None, **options: Any) -> Parser:
    parser = parser or Parser(**options)
    parser.add_config(RunConfig)
    add_workload_flags(parser)
    # --seed is the workload's, and a simulation goes through --gpu or --target-ms.
    parser.add_config(
        EngineConfig, without=["seed", "simulated_gpu", "simulated_pass_ms"], threads=1
    )
    parser.add_config(SpeculativeConfig, without=SET_BY_THE_BENCH)
    return parser


class Benchmark:
    """Checks every flag and reads the prompts before any server starts."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.config = config = from_flags(RunConfig, args)
        self.workloads = workloads_from_flags(args)
        self.engine = _engine_config(config, args)
        self.speculative = _speculative_config(config, args)
        self.methods = split_methods(config.methods)
        self._parsed = {} if config.url else {name: Method.parse(name) for name in self.methods}
        for name, method in self._parsed.items():
            if method.policy and not (method.model or self.speculative.model):
                raise ConfigError(f"the method {name} needs --draft-model")
            if method.policy and config.target_ms and not config.drafter_ms:
                raise ConfigError(f"with --target-ms, the method {name} needs --drafter-ms")
            try:
                method.drafting(self.speculative).drafter_config()
            except ConfigError as error:
                raise ConfigError(f"the method {name}: {error}") from None
        self.loads = parse_loads(
            config.concurrency, config.request_rate, config.drafter_request_rate
        )
        self.bodies = {name: self._requests(each) for name, each in self.workloads.items()}
        self.folder = report.prepare_folder(config.output)

    @property
    def workload(self) -> Workload:
        """The first data set's."""
        return next(iter(self.workloads.values()))

    def rig(self) -> Rig:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are stopped
        from minispec.bench.room import make_room  # imports torch

        self._parsed = {
            name: method.placed(self.engine, self.speculative)
            for name, method in self._parsed.items()
        }
        engine, speculative, room_for = make_room(self.engine, self.speculative, self._parsed)
        return Rig(engine, speculative, self.folder, self.config.link_latency_ms / 1000, room_for)

    def contenders(self, rig: Rig) -> list[Contender]:
        config = self.config
        if config.url:
            endpoint = Endpoint(config.url, {"model": self.engine.model}, config.api_key)
            return [Contender("url", endpoint)]
        user_tokens = config.drafter_max_tokens if config.drafter_request_rate else None
        return [
            rig.contender(
                name,
                all_cores=config.equal_hardware and method.kind != "remote",
                user_tokens=user_tokens if method.kind == "remote" else None,
            )
            for name, method in self._parsed.items()
        ]

    def run(self, rig: Rig, contenders: Sequence[Contender]) -> list[report.Row]:
        print(f"Starting the servers; their logs are in {self.folder}", file=sys.stderr)
        rig.wait_until_healthy()
        rows = report.record(self._progress(contenders), self.folder, self.settings)
        from minispec.bench import plots

        plots.plot_results(rows, self.folder)
        for trace in self.folder.glob("trace-*.jsonl"):
            picture = self.folder / f"{trace.stem.replace('trace', 'timeline', 1)}.png"
            rounds = _last_stretch(read_trace(trace))
            plots.plot_timeline(rounds, *plots.formats(picture), simulated=rig.simulated)
        return rows

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "run": dataclasses.asdict(self.config) | {"api_key": None},
            "workload": dataclasses.asdict(self.workload),
            "workloads": {name: dataclasses.asdict(w) for name, w in self.workloads.items()},
            "engine": dataclasses.asdict(self.engine),
            "speculative": dataclasses.asdict(self.speculative),
        }

    def _progress(self, contenders: Sequence[Contender]) -> Iterator[list[report.Row]]:
        """All the rows so far, each time that one has gained a repeat."""
        config, earlier = self.config, list[report.Row]()
        load = self.loads, config.repeats, config.seconds
        each = sum(1 for bodies in self.bodies.values() for _ in turns(bodies, *load))
        progress = Progress(each * len(contenders))
        for name, workload in self.workloads.items():
            rows: list[report.Row] = []
            for rows in measure(
                contenders,
                self.bodies[name],
                *load,
                workload.seed,
                warm_up=not earlier,
                dataset=name,
                progress=progress,
            ):
                for row in rows:
                    self._complete(row)
                yield earlier + rows
            earlier += rows

    def _complete(self, row: report.Row) -> None:
        config = self.config
        row["synthetic_acceptance"] = config.synthetic_acceptance
        if config.target_price is not None:  # the paper's: revenue per device in 1,000 s
            revenue = config.target_price * row["output_tokens_per_s"]
            revenue += config.drafter_price * row["drafter_tokens_per_s"]
            row["benefit"] = revenue / 1000 / (sum(row["devices"].values()) or 1)

    def _requests(self, workload: Workload) -> list[Body]:
        forced: Body = {}
        if self.config.synthetic_acceptance is not None:
            forced["ignore_eos"] = True  # both models write one token, and the drafter errs
            if not self.engine.simulated:  # a simulated device prefers one token by itself
                forced["logit_bias"] = {"10": 100}
        return [body | forced for body in self.make_bodies(workload)]

    def make_bodies(self, workload: Workload) -> list[Body]:
        workload.conversations()  # a broken file is reported before the slow imports
        if self.config.url and not workload.needs_tokenizer:
            return workload.bodies(None)
        from minispec.engine.model.architecture import read_architecture
        from minispec.engine.model.files import ModelFiles
        from minispec.engine.text.tokenizer import Tokenizer

        files = ModelFiles.of(self.engine)
        tokenizer = Tokenizer.of(self.engine, files)
        if tokenizer.hf is None and not self.engine.simulated and workload.dataset != "random":
            raise ConfigError(f"{files.name} has no tokenizer, so it needs --dataset random")
        return workload.bodies(tokenizer, read_architecture(files).vocab_size)


def _engine_config(config: RunConfig, args: argparse.Namespace) -> EngineConfig:
    engine = from_flags(EngineConfig, argparse.Namespace(**vars(args) | {"seed": None}))
    if config.target_ms and engine.tensor_parallel_size > 1:
        raise ConfigError("--target-ms stands for all ranks; drop --tensor-parallel-size")
    return dataclasses.replace(engine, simulated_gpu=config.gpu, simulated_pass_ms=config.target_ms)


def _speculative_config(config: RunConfig, args: argparse.Namespace) -> SpeculativeConfig:
    speculative = from_flags(SpeculativeConfig, args)
    if config.drafter_ms and not speculative.model:
        raise ConfigError("--drafter-ms needs --draft-model, for its vocabulary")
    return dataclasses.replace(
        speculative,
        synthetic_acceptance=config.synthetic_acceptance,
        simulated_pass_ms=config.drafter_ms,
    )


def _last_stretch(rounds: list[TracedRound]) -> list[TracedRound]:
    """Up to 24 rounds that follow the last prompt."""
    start = max((index + 1 for index, each in enumerate(rounds[:-1]) if each.prefill), default=0)
    return rounds[start : start + 24]
