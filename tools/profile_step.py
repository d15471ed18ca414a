"""Time a model's forward pass by its number of tokens, and show each rank's memory."""

import statistics
import sys
import time

import psutil
import torch

from minispec.config import EngineConfig
from minispec.engine.batch import Batch
from minispec.engine.core import Engine
from minispec.flags import Parser, from_flags, run_command


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config(EngineConfig)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 2, 3, 4, 5, 8])
    parser.add_argument("--context", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--operators", action="store_true", help="also list where the time goes")
    parser.add_argument("--busy-core", type=int, help="also time it with this other core spinning")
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
    if args.busy_core is not None:
        spinner = psutil.Popen([sys.executable, "-c", "while True: pass"])
        try:
            spinner.cpu_affinity([args.busy_core])
            ratios = []
            for _ in range(3 * args.repeats):
                spinner.suspend()
                alone = seconds(args.tokens[-1])
                spinner.resume()
                ratios.append(seconds(args.tokens[-1]) / alone)
        finally:
            spinner.kill()
        print(f"beside a busy core: {statistics.median(ratios):.2f} times as long")
    if args.operators:
        with torch.profiler.profile() as profile:
            seconds(args.tokens[-1])
        print(profile.key_averages().table(sort_by="self_cpu_time_total", row_limit=8))
    engine.close()


if __name__ == "__main__":
    run_command(main)
