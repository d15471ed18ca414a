"""Start a target and a drafter, and stream answers without and with the drafter's help."""

import contextlib
import json
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from minispec.bench.processes import Server
from minispec.bench.workloads import BUILT_IN
from minispec.cli.flags import Parser, run_command
from minispec.engine.model.linear import has_packed_kernels


def stream(target: Server, question: str, speculative: bool, max_tokens: int) -> dict:
    body = {
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": max_tokens,
        "speculative": speculative,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times = []
    with target.http.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.is_error:
            sys.exit(f"error: {json.loads(response.read())['error']['message']}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    sys.exit(f"error: {chunk['error']['message']}")
                for choice in chunk["choices"]:
                    times.append(time.perf_counter())
                    print(choice["delta"]["content"], end="", flush=True)
    tokens = chunk["usage"]["completion_tokens"] - 1
    return {"tokens": tokens, "seconds": times[-1] - times[0], **chunk["speculation"]}


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--drafter", required=True)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="minispec-")))

        def start(role: str, model: str, *flags: str) -> Server:
            command = [sys.executable, "-m", f"minispec.{role}", "--model", model, *flags]
            print("$ python", shlex.join(command[1:]), flush=True)
            return stack.enter_context(contextlib.closing(Server(command, folder / f"{role}.log")))

        address, flags = f"ipc://{folder}/link", []
        if torch.cuda.is_available():
            flags = ["--gpu-memory-utilization", "0.4"]
        target = start("target", args.target, "--draft-listen", address, *flags)
        if not flags and has_packed_kernels():
            flags = ["--quantization", "int8"]
        drafter = start("draft", args.drafter, "--target", address, *flags)
        print("Loading the models; the first run downloads them.", flush=True)
        for server in (drafter, target):
            server.wait_until_healthy()
        target.wait_until_healthy(drafters=1)

        totals = {False: Counter(), True: Counter()}
        for question in BUILT_IN[:2]:
            print(f"\n> {question}")
            for speculative, total in totals.items():
                print(f"\n--- {'with' if speculative else 'without'} the drafter")
                total.update(stream(target, question, speculative, args.max_tokens))
                print()
        plain, helped = (total["tokens"] / max(total["seconds"], 1e-9) for total in totals.values())
        length = 1 + totals[True]["accepted"] / max(1, totals[True]["rounds"])
        print(f"\nwithout the drafter  {plain:.1f} tokens/s")
        print(f"with the drafter     {helped:.1f} tokens/s ({helped / max(plain, 1e-9):.2f}×)")
        print(f"accepted length      {length:.2f} tokens a round")


if __name__ == "__main__":
    run_command(main)
