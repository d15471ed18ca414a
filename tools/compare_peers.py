"""Measure minispec and llama.cpp in turns, on the same weights and cores.

llama.cpp needs a native build of `llama-server`, and GGUF files from its `convert_hf_to_gguf.py`:
F16 for the target, and Q8_0 to match an int8 drafter. Three copies of the target are in memory
at most.
"""

from minispec.api.errors import ConfigError
from minispec.bench.client import Endpoint
from minispec.bench.methods import split_methods
from minispec.bench.rig import Contender, Rig
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.cli.flags import run_command

PEERS = ("llama.cpp", "llama.cpp-draft")
GREEDY = {"cache_prompt": False, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}


def peer(rig: Rig, name: str, args, slots: int, all_cores: bool) -> Contender:
    threads = rig.threads + (rig.draft_threads if all_cores else 0)
    cores = rig.target_cores + (rig.draft_cores if all_cores else [])
    drafts = name.endswith("draft")
    if not (args.llama_server and args.gguf) or (drafts and not args.draft_gguf):
        raise ConfigError(f"{name} needs --llama-server, --gguf and, to draft, --draft-gguf")
    command = [args.llama_server, "-m", args.gguf, "--load-mode", "none", "--cache-ram", "0"]
    command += ["-t", threads, "-np", slots, "-c", slots * args.llama_context]
    if drafts:
        command += ["-md", args.draft_gguf, "-td", threads, "--spec-type", "draft-simple"]
        command += ["--spec-draft-n-max", args.llama_drafts]
        command += ["--spec-draft-p-min", args.llama_p_min]
    server = rig.start(name, list(map(str, command)), cores)
    return Contender(name, Endpoint(server.url, dict(GREEDY)), {"target": threads})


def add_peer_flags(parser) -> None:
    parser.add_argument("--llama-server", help="the binary")
    parser.add_argument("--gguf", help="the target's weights for llama.cpp")
    parser.add_argument("--draft-gguf", help="the drafter's")
    parser.add_argument("--llama-drafts", type=int, default=3, help="at most, in a round")
    parser.add_argument("--llama-p-min", type=float, default=0, help="a less sure draft ends them")
    parser.add_argument("--llama-context", type=int, default=4096, help="tokens for each stream")


def main() -> None:
    parser = benchmark_parser(description=__doc__)
    parser.add_argument("--peers", default="llama.cpp", help=f"one or both of {', '.join(PEERS)}")
    add_peer_flags(parser)
    args = parser.parse_args()
    names = split_methods(args.peers)
    if not set(names) <= set(PEERS):
        parser.error(f"--peers takes one or both of {', '.join(PEERS)}")
    benchmark = Benchmark(args)
    with benchmark.rig() as rig:
        slots = max(load.concurrency or benchmark.workload.num_prompts for load in benchmark.loads)
        peers = [peer(rig, name, args, slots, benchmark.config.equal_hardware) for name in names]
        benchmark.run(rig, benchmark.contenders(rig) + peers)


if __name__ == "__main__":
    run_command(main)
