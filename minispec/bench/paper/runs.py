"""Turns cells into flags of `bench run`, and measures those that are not on disk yet."""

import contextlib
import hashlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from minispec.api.errors import ConfigError
from minispec.api.options import option
from minispec.bench import report
from minispec.bench.loads import Load
from minispec.bench.measure import Progress, measure
from minispec.bench.paper.cells import MATHS, METHODS, OURS, PAIRS, PARTS, Cell, is_quick
from minispec.bench.report import Row
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.config.base import Config
from minispec.config.engine import GPUS

ANSWER_TOKENS = 1024
ARRIVALS = {1: 1, 16: 4, 32: 8, 64: 16, 128: 32}  # in requests a second, by batch
REQUESTS = {1: 8, 16: 64, 32: 128, 64: 256, 128: 512}
QUICK_S = 6.0
USERS_S = 10.0  # the least stretch in which the drafter's users get whole answers
STAND_INS = {"gsm8k": ["--input-len=870", "--shared-prefix-len=800"], "sharegpt": []}


@dataclass(frozen=True)
class PaperConfig(Config):
    """What to make."""

    gpu: str | None = option(None, "use simulated cards, in place of GPUs", choices=GPUS)
    quick: bool = option(False, "Qwen on GSM8K and ShareGPT only, in short runs")
    parts: str = option(",".join(PARTS), "a comma-separated list")
    pairs: str = option(",".join(PAIRS), "a comma-separated list")
    methods: str = option(",".join(METHODS), "a comma-separated list")
    repeats: int = option(1, "runs of each cell; speeds are their median", ge=1)
    seconds: float | None = option(
        None, f"with --gpu: measure this long in a steady state (with --quick: {QUICK_S:g})", gt=0
    )
    synthetic_acceptance: float | None = option(
        None, "with --gpu: each draft is right at this rate (default: as in Table 3)", ge=0, le=1
    )
    models: str | None = option(None, "a folder that has the models by name, in place of the hub")
    output: str = option("paper-results", "the folder for results; a second run resumes from it")
    gsm8k: str | None = option(None, "a data set's file", metavar="FILE")
    math500: str | None = option(None, "likewise", metavar="FILE")
    minerva: str | None = option(None, "likewise", metavar="FILE")
    sharegpt: str | None = option(None, "likewise", metavar="FILE")
    longbench: str | None = option(None, "likewise", metavar="FILE")
    longbench_v2: str | None = option(None, "likewise", metavar="FILE")
    mrcr: str | None = option(None, "likewise", metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, known in (("parts", PARTS), ("pairs", PAIRS), ("methods", METHODS)):
            for name in self.chosen(flag):
                if name not in known:
                    raise ConfigError(f"--{flag}: {name!r} is not one of {', '.join(known)}")
        if not self.gpu and (self.seconds or self.synthetic_acceptance is not None):
            raise ConfigError("--seconds and --synthetic-acceptance need --gpu")

    def chosen(self, flag: str) -> list[str]:
        return list(dict.fromkeys(name.strip() for name in getattr(self, flag).split(",")))

    @property
    def steady_s(self) -> float | None:
        return self.seconds or (QUICK_S if self.quick and self.gpu else None)

    def why_not(self, cell: Cell, gpus: int) -> str | None:
        pair = PAIRS[cell.pair]
        needed = pair.ranks + bool(cell.users or not (cell.method == "plain" or _is_local(cell)))
        if cell.method == "eagle3" and not pair.head:
            return "The paper had no EAGLE-3 head for this model."
        if cell.method == "eagle3" and self.gpu:
            return "A head reads hidden states, and a simulated card has none."
        if self.quick and not is_quick(cell):
            return "Left out by --quick."
        if not (getattr(self, cell.dataset) or (self.gpu and cell.dataset in STAND_INS)):
            return f"Needs --{cell.dataset.replace('_', '-')} FILE."
        if not self.gpu and gpus < needed:
            return f"Found {gpus} of the {needed} GPUs needed; --gpu simulates them."
        return None


class Run:
    """The cells that one target and one drafter can measure."""

    def __init__(self, config: PaperConfig, cells: Sequence[Cell]) -> None:
        self.config, self.cells, self._first = config, cells, cells[0]
        self.pair = PAIRS[self._first.pair]
        self.seconds = config.steady_s
        if self.seconds and self._first.users:
            self.seconds = max(self.seconds, USERS_S)
        self.flags = [*self._model_flags(), *self._workload_flags()]
        # Other settings get another folder, so that they never pass for each other's results.
        settings = [_key(self._first), self.flags, self.seconds, config.repeats, config.quick]
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
        name = f"{self._first.pair}-{self._first.dataset}-{digest}"
        self.folder = Path(config.output, "runs", name)

    def stored(self) -> dict[Cell, Row]:
        rows = []
        for path in sorted(self.folder.rglob(report.RESULTS)):
            try:
                rows += json.loads(path.read_bytes())["runs"]
            except (OSError, ValueError, KeyError) as error:
                raise ConfigError(f"cannot resume from {path}: {error}") from None
        return {self._cell(r): r for r in rows if self._is_whole(r)}

    def measure(self, cells: Sequence[Cell], progress: Progress) -> None:
        methods = dict.fromkeys(cell.method for cell in cells)
        own = [f"--methods={','.join(map(self.method, methods))}", f"--output={self.folder}"]
        own.append(f"--num-prompts={max(REQUESTS[cell.batch] for cell in cells)}")
        self._write_configs()
        benchmark = Benchmark(benchmark_parser().parse_args([*self.flags, *own]))
        [bodies] = benchmark.bodies.values()
        users = ANSWER_TOKENS if self._first.users else None
        with benchmark.rig() as rig:
            contenders = {m: rig.contender(self.method(m), m, user_tokens=users) for m in methods}
            rig.wait_until_healthy()

            def growing() -> Iterator[list[Row]]:
                done: list[Row] = []
                for load, group in itertools.groupby(cells, self.load):
                    entrants = [contenders[cell.method] for cell in group]
                    turn = bodies[: self._requests(load)], [load], self.config.repeats, self.seconds
                    for rows in measure(entrants, *turn, warm_up=not done, progress=progress):
                        yield done + rows
                    done += rows

            with contextlib.redirect_stdout(sys.stderr):
                report.record(growing(), benchmark.folder, benchmark.settings)

    def _is_whole(self, row: Row) -> bool:
        return len(row["output_tokens_per_s_repeats"]) == self.config.repeats

    def _cell(self, row: Row) -> Cell:
        users = row["drafter_request_rate"] or 0
        return self._first._replace(batch=row["concurrency"], method=row["method"], users=users)

    def load(self, cell: Cell) -> Load:
        return Load(cell.batch, None if self.seconds else ARRIVALS[cell.batch], cell.users or None)

    def _requests(self, load: Load) -> int | None:
        """A steady state takes as many as it needs."""
        assert load.concurrency
        return None if self.seconds else REQUESTS[load.concurrency] // (1 + 3 * self.config.quick)

    def method(self, name: str) -> str:
        if name == "eagle3":
            return f"standalone@{self._place(self.pair.head or '')}"
        return f"{name}(context_keep_ratio=0.1)" if name in OURS and self.pair.ranks > 1 else name

    def _place(self, model: str) -> str:
        folder = self.config.models or (self.config.gpu and Path(self.config.output, "models"))
        return str(Path(folder, model.partition("/")[2])) if folder else model

    def _write_configs(self) -> None:
        """A simulated card needs no more of a model, and so no hub."""
        if self.config.gpu and not self.config.models:
            configs = json.loads(Path(__file__).with_name("models.json").read_bytes())
            for model in (self.pair.target, self.pair.drafter):
                folder = Path(self._place(model))
                with report.writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    (folder / "config.json").write_text(json.dumps(configs[folder.name]))

    def _model_flags(self) -> list[str]:
        config, pair = self.config, self.pair
        flags = [f"--model={self._place(pair.target)}", f"--tensor-parallel-size={pair.ranks}"]
        flags.append(f"--draft-model={self._place(pair.drafter)}")
        if config.gpu:
            given = config.synthetic_acceptance
            acceptance = pair.acceptance if given is None else given
            return [*flags, f"--gpu={config.gpu}", f"--synthetic-acceptance={acceptance}"]
        return flags if _is_local(self._first) else [*flags, f"--draft-device=cuda:{pair.ranks}"]

    def _workload_flags(self) -> list[str]:
        dataset, temperature = self._first.dataset, self._first.temperature
        flags = [f"--max-tokens={ANSWER_TOKENS}", "--ignore-eos", f"--temperature={temperature}"]
        flags += ["--top-k=20", "--top-p=0.95"] if temperature else []
        flags.append("--input-len=4000" if dataset == "sharegpt" else "--max-input-len=32768")
        if file := getattr(self.config, dataset):
            return [*flags, f"--dataset={file}", f"--few-shot={5 * (dataset in MATHS)}"]
        return [*flags, "--dataset=random", *STAND_INS[dataset]]


def plan_runs(config: PaperConfig, cells: Iterable[Cell]) -> list[Run]:
    groups: dict[tuple[object, ...], list[Cell]] = {}
    for cell in dict.fromkeys(cells):
        groups.setdefault(_key(cell), []).append(cell)
    return [Run(config, sorted(group, key=_order)) for group in groups.values()]


def _is_local(cell: Cell) -> bool:
    return cell.method in ("eagle3", "standalone")


def _key(cell: Cell) -> tuple[object, ...]:
    """A draft model beside the target shrinks its pool, and a GPU holds only one drafter."""
    compressed = cell.method in OURS and PAIRS[cell.pair].ranks > 1
    return cell.pair, cell.dataset, cell.temperature, bool(cell.users), _is_local(cell), compressed


def _order(cell: Cell) -> tuple[float, ...]:
    return cell.batch, cell.users, METHODS.index(cell.method)
