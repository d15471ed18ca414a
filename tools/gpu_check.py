"""Check the CUDA path on this machine, offline and with the Python that runs this file.

Each stage runs in processes of its own, so a failure or a hang costs only that stage.
With --device cpu the same stages run at tiny sizes, with the kernels in Triton's interpreter.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# A stage's jobs on a GPU. On a CPU one process does them all, as starting one takes longest.
JOBS = {
    "kernel": ["bfloat16", "float16", "float32"],
    "parity": ["llama", "qwen2", "qwen3", "qwen3_moe", "quantized", "heads"],
    "bandwidth": ["attention", "products"],
    "speed": ["small", "large", "fp8", "heads", "transformers"],
}
TIMED = ("bandwidth", "speed")  # their jobs need the GPU to themselves


def run_jobs(stage: str, jobs: list[str], args: argparse.Namespace) -> list[dict[str, str]]:
    """The rows that one process reports, and one more if it does not end well."""
    name = "-".join([stage, *jobs]) if len(jobs) == 1 else stage
    rows_file, log_file = args.output / f"{name}.jsonl", args.output / f"{name}.log"
    rows_file.write_text("")
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    env["TRITON_INTERPRET"] = str(int(args.device == "cpu"))
    command = [sys.executable, "-u", "-m", f"tools.gpu_stages.{stage}", args.device, rows_file]
    with log_file.open("w") as log:
        process = subprocess.Popen(
            [*command, *jobs], cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        )
        try:
            failure = process.wait(args.timeout_s) and f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            failure = f"no end within {args.timeout_s:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    rows = [json.loads(line) for line in rows_file.read_text().splitlines()]
    if failure:
        last_line = ["", *log_file.read_text(errors="replace").splitlines()][-1]
        rows.append({"check": name, "verdict": "FAILED", "result": f"{failure}: {last_line:.100}"})
    return [{"stage": stage, **row} for row in rows]


def run_stage(stage: str, wanted: list[str], args: argparse.Namespace) -> list[dict[str, str]]:
    groups = [wanted] if args.device == "cpu" else [[job] for job in wanted]
    with ThreadPoolExecutor(1 if stage in TIMED else len(groups)) as pool:
        found = pool.map(lambda jobs: run_jobs(stage, jobs, args), groups)
        return [row for rows in found for row in rows]


def parse_stages(text: str) -> dict[str, list[str]]:
    chosen: dict[str, list[str]] = {}
    for name in text.split(","):
        stage, _, job = name.partition(":")
        if stage not in JOBS or job not in ("", *JOBS[stage]):
            raise argparse.ArgumentTypeError(f"{name!r} is no stage or job of {JOBS}")
        chosen.setdefault(stage, []).extend([job] if job else JOBS[stage])
    return {stage: list(dict.fromkeys(jobs)) for stage, jobs in chosen.items()}


def table(rows: list[dict[str, str]]) -> str:
    columns = ("stage", "check", "verdict", "result")
    cells = [columns, *([row[column] for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument(
        "--stages",
        type=parse_stages,
        default=JOBS,
        help=f"a comma-separated list of {', '.join(JOBS)}, or of jobs like speed:large",
    )
    parser.add_argument("--timeout-s", type=float, default=300, help="for each job")
    parser.add_argument("--output", type=Path, help="for the logs (default: a temporary folder)")
    args = parser.parse_args()
    args.output = (args.output or Path(tempfile.mkdtemp(prefix="gpu-check-"))).resolve()
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for stage, jobs in args.stages.items():
        started = time.monotonic()
        rows += (own := run_stage(stage, jobs, args))
        verdicts = Counter(row["verdict"] for row in own if row["verdict"])
        print(f"{stage}: {time.monotonic() - started:.0f} s, {dict(verdicts)}", flush=True)
    print(f"\n{table(rows)}\n\nThe logs are in {args.output}")
    sys.exit(any(row["verdict"] in ("FAILED", "MISSED") for row in rows))


if __name__ == "__main__":
    main()
