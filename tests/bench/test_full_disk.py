"""What a disk that fills up may cost a trace, and a benchmark's results."""

import contextlib
import json
import resource
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from minispec import LLM, SamplingParams
from minispec.api.errors import ConfigError
from minispec.bench import report
from minispec.bench.__main__ import main
from minispec.bench.processes import Server
from minispec.bench.traces import read_trace
from minispec.spec.target.trace import Trace

RECORDED = Path(__file__).parents[1] / "fixtures" / "v1"
SIMULATED = str(Path(__file__).parents[2] / "tools" / "configs" / "simulated")
ROWS = json.loads((RECORDED / "results.json").read_text())["runs"]


@contextlib.contextmanager
def room_for(size):
    """As on a full disk, the kernel writes the bytes that fit, and then refuses."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_round(trace, tokens):
    step = SimpleNamespace(started_s=1, duration_s=1, prefill=False, num_tokens=tokens, outcomes=[])
    trace.round(step, mode="plain", wait_s=0, drafter_steps=[])


@pytest.mark.parametrize("room", [0, 5, 40])
@pytest.mark.parametrize("restart", [False, True], ids=["same run", "next run"])
def test_a_full_disk_costs_a_trace_only_the_lines_that_do_not_fit(tmp_path, caplog, room, restart):
    path = tmp_path / "trace.jsonl"
    trace = Trace(str(path))
    write_round(trace, 1)
    with room_for(path.stat().st_size + room):
        write_round(trace, 2)
        write_round(trace, 3)
    assert len(caplog.records) == 1
    if restart:
        trace.close()
        trace = Trace(str(path))
    write_round(trace, 4)
    trace.close()
    assert [each.tokens for each in read_trace(path)] == [1, 4]
    lines = path.read_text().splitlines()
    assert len(lines) == 2 + bool(room) and json.loads(lines[-1])["tokens"] == 4


def test_requests_are_answered_while_the_trace_cannot_be_written(tmp_path):
    drafts = {"method": "ngram", "trace": str(tmp_path / "trace.jsonl")}
    with LLM(SIMULATED, drafts, simulated_pass_ms="0.1") as llm, room_for(20):
        [result] = llm.generate("Hi", SamplingParams(max_tokens=9), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 9


def test_a_round_that_was_appended_to_a_cut_line_is_read(tmp_path):
    recorded, path = RECORDED / "trace-hybrid.jsonl", tmp_path / "trace.jsonl"
    first, second, third, *_ = recorded.read_bytes().splitlines(keepends=True)
    rounds = read_trace(recorded)[:3]
    for kept in range(1, len(second) - 1):
        for runs in (1, 2):
            path.write_bytes(first + second[:kept] * runs + third)
            assert read_trace(path) == rounds[::2]
    path.write_bytes(first + second[:-1] + third)
    assert read_trace(path) == rounds


@pytest.mark.parametrize("other", ["a line of a log", '{"prompt": "Hi"}', '{"version":1}'])
def test_a_line_that_is_no_round_is_still_refused(tmp_path, other):
    (path := tmp_path / "trace.jsonl").write_text(
        (RECORDED / "trace-hybrid.jsonl").read_text() + other + "\n"
    )
    with pytest.raises(ConfigError, match="line 19: not a trace"):
        read_trace(path)


def test_a_full_disk_is_found_before_any_server_starts(tmp_path):
    (tmp_path / "results.json").write_text("earlier")
    with room_for(100), pytest.raises(ConfigError, match="cannot write to .*: File too large"):
        main(["run", "--model", SIMULATED, "--methods=plain", "--output", str(tmp_path)])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "results.json": "earlier"
    }


def test_results_that_no_longer_fit_are_printed_and_the_saved_ones_stay(tmp_path, capsys):
    def progress():
        yield ROWS[:1]
        stack.enter_context(room_for(100))
        yield ROWS

    cause = "results.json: File too large; the results so far are on standard output"
    with pytest.raises(ConfigError, match=cause), contextlib.ExitStack() as stack:
        report.record(progress(), tmp_path, {})
    whole, table = capsys.readouterr().out.split("\n", 1)
    assert json.loads(whole)["runs"] == ROWS and "| hybrid" in table
    [saved] = tmp_path.iterdir()
    assert json.loads(saved.read_text())["runs"] == ROWS[:1]


def test_tables_and_logs_that_cannot_be_written_are_named(tmp_path, capsys):
    for name in ("results.md", "target.log"):
        (tmp_path / name).mkdir()
    with pytest.raises(ConfigError, match="results.md: Is a directory"):
        report.record([ROWS], tmp_path, {})
    assert json.loads((tmp_path / "results.json").read_text())["runs"] == ROWS
    assert "| hybrid" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="target.log: Is a directory"):
        Server([sys.executable, "-c", ""], tmp_path / "target.log")
