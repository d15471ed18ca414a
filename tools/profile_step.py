"""Time a model's forward pass by its number of tokens, and show each rank's memory."""

import statistics
import time
from unittest import mock

import psutil
import torch

from minispec import SamplingParams
from minispec.cli.flags import Parser, from_flags, run_command
from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine


def outside_ms(engine: Engine, streams: int, context: int) -> float:
    """A decoding step's median time outside the forward pass."""
    inside, forward, times = [], engine.runner.forward, []

    def timed(batch: Batch) -> torch.Tensor:
        started, logits = time.perf_counter(), forward(batch)
        inside.append(time.perf_counter() - started)
        return logits

    for index in range(streams):
        params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
        engine.add_request(str(index), [10] * context, params)
    with mock.patch.object(engine.runner, "forward", timed):
        while engine.has_unfinished_requests():
            started, _ = time.perf_counter(), engine.step()
            times.append(time.perf_counter() - started - inside[-1])
    return statistics.median(times) * 1e3


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config(EngineConfig)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 3, 4, 5, 8])
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--operators", action="store_true", help="also list where the time goes")
    parser.add_argument("--streams", type=int, help="also time the rest of their steps")
    args = parser.parse_args()
    engine = Engine(from_flags(EngineConfig, args))
    blocks = engine.pool.allocate(-(-(args.context + max(args.tokens)) // engine.pool.block_size))

    def seconds(count: int) -> float:
        batch, started = Batch(), time.perf_counter()
        batch.add([10] * count, args.context, blocks, count)
        engine.runner.forward(batch).argmax(-1).tolist()
        return time.perf_counter() - started

    runs = [[seconds(count) for count in args.tokens] for _ in range(args.repeats)]
    for count, times in zip(args.tokens, zip(*runs, strict=True), strict=True):
        print(f"{count} tokens: {statistics.median(times) * 1e3:.1f} ms")
    for rank, process in enumerate([psutil.Process(), *psutil.Process().children()]):
        print(f"rank {rank}: {process.memory_info().rss / 1e9:.2f} GB resident")
    if args.streams:
        print(f"outside the pass: {outside_ms(engine, args.streams, args.context):.1f} ms a step")
    if args.operators:
        with torch.profiler.profile() as profile:
            seconds(args.tokens[-1])
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=8))
    engine.close()


if __name__ == "__main__":
    run_command(main)
