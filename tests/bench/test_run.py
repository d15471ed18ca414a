"""`python -m minispec.bench`, with real servers on tiny models."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from minispec.bench.run import METHODS
from minispec.bench.traces import read_trace
from tests.support.servers import Server, eventually

BENCH = [sys.executable, "-m", "minispec.bench"]


def bench(*arguments):
    done = subprocess.run([*BENCH, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_method_then_plot_and_plan(target, drafter, tmp_path):
    (tmp_path / "results.json").write_text("an earlier run")
    flags = ["--model", target, "--draft-model", drafter, "--dtype=float32", "--ignore-eos"]
    flags += ["--num-prompts=2", "--max-tokens=40", "--concurrency=1,2", "--draft-timeout-ms=2000"]
    flags += ["--drafter-request-rate=2", "--link-latency-ms=10", "--target-price=2"]
    table = bench("run", *flags, "--methods", ",".join(METHODS), "--output", tmp_path)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [(r["concurrency"], r["method"]) for r in runs] == [
        (c, m) for c in (1, 2) for m in METHODS
    ]
    for row in runs:
        assert (row["output_tokens"], row["same_as_plain"]) == (80, 1) and row["method"] in table
        assert row["decode_tokens_per_s"] > 0 and row["benefit"] > 0
    [ordinary, _] = [row for row in runs if row["method"] == "ordinary"]
    assert ordinary["accepted_length"] > 1.5 and ordinary["drafter_tokens_per_s"] > 0
    assert ordinary["mode_shares"]["ordinary"] > 0.5 and 0 < ordinary["rollback_ratio"] < 1
    assert (tmp_path / "earlier-1" / "results.json").read_text() == "an earlier run"

    trace = tmp_path / "trace-ordinary.jsonl"
    rounds = read_trace(trace)
    assert max(each.wait_s for each in rounds) > 0.01, "the link's latency"
    prompts = [each.tokens for each in rounds if each.prefill]
    assert sum(prompts[3:]) >= sum(prompts[1:3]) - 16, "no prefix is carried over between runs"
    bench("plot", trace)
    for name in ("throughput", "latency", "timeline-hybrid", "trace-ordinary"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "(best)" in bench("plan", "--trace", trace, "--methods=plain,hybrid")


def test_an_interrupted_run_keeps_its_rows_and_stops_its_servers(target, tmp_path):
    flags = ["--model", target, "--draft-model", target, "--load-format=dummy", "--dataset=random"]
    flags += ["--synthetic-acceptance=0.5", "--methods=standalone", "--num-prompts=2"]
    with subprocess.Popen([*BENCH, "run", *flags, "--repeats=9999", "--output", tmp_path]) as run:
        try:
            eventually(lambda: (tmp_path / "results.json").exists() or run.poll())
            servers = psutil.Process(run.pid).children()
        finally:
            run.send_signal(signal.SIGTERM)
    assert servers and not any(server.is_running() for server in servers)
    [row] = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert row["synthetic_acceptance"] == 0.5
    assert row["accepted_length"] == pytest.approx(1.875, abs=0.4)


def test_another_server_with_poisson_arrivals(target, tmp_path):
    with Server("target", target, "--served-model-name=theirs", "--api-key=k") as server:
        flags = [
            "--model=theirs",
            "--api-key=k",
            "--request-rate=50",
            "--max-tokens=5",
            "--ignore-eos",
        ]
        bench("run", "--url", f"{server.url}/v1", *flags, "--output", tmp_path)
        assert server.metric("vllm:generation_tokens_total") == 4 + 8 * 5
    results = json.loads((tmp_path / "results.json").read_text())
    assert (
        results["runs"][0]["output_tokens"] == 40 and results["settings"]["run"]["api_key"] is None
    )
