"""`python -m minispec.bench`, with real servers on tiny models."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from minispec import LLM, SamplingParams
from minispec.api.errors import ConfigError, MinispecError
from minispec.bench.__main__ import main
from minispec.bench.methods import METHODS
from minispec.bench.run import Benchmark, benchmark_parser
from minispec.bench.traces import read_trace
from tests.bench.test_text import cells_of
from tests.spec.heads.support import head_files, save_head
from tests.support.servers import Server, eventually

BENCH = [sys.executable, "-m", "minispec.bench"]
ROOT = Path(__file__).parents[2]
SIMULATED = str(ROOT / "tools" / "configs" / "simulated")
POLICY, PROPOSER = "tests.bench.ideas:TwoDrafts", "tests.bench.ideas:RightRightWrong"
COMPARED = ["plain", "ngram", "standalone", "ordinary", POLICY, PROPOSER]
DATASETS = ["builtin", "random"]


def finished(*arguments):
    done = subprocess.run([*BENCH, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done


def bench(*arguments):
    return finished(*arguments).stdout


def title_of(picture):
    with Image.open(picture) as image:
        return image.info.get("Title", "")


def checked(folder, *flags):
    """A benchmark of the simulated model, up to the point where its servers would start."""
    arguments = ["--model", SIMULATED, "--output", str(folder), *flags]
    return Benchmark(benchmark_parser().parse_args(arguments))


def test_every_method_then_plot_and_plan(target, drafter, tmp_path, tmp_path_factory, capsys):
    head = save_head(tmp_path_factory.mktemp("head"), *head_files(target, "eagle3"))
    methods = [*METHODS, f"{POLICY}@{head}", f"standalone@{head}"]
    (tmp_path / "results.json").write_text("an earlier run")
    flags = ["--model", target, "--draft-model", drafter, "--dtype=float32", "--ignore-eos"]
    flags += ["--num-prompts=2", "--max-tokens=40", "--concurrency=1,2", "--draft-timeout-ms=2000"]
    flags += ["--drafter-request-rate=2", "--link-latency-ms=10", "--target-price=2"]
    flags += ["--draft-threads=1"]  # which a head would refuse
    table = bench("run", *flags, "--methods", ",".join(methods), "--output", tmp_path)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert [(r["concurrency"], r["method"]) for r in runs] == [
        (c, m) for c in (1, 2) for m in methods
    ]
    for row in runs:
        assert (row["output_tokens"], row["same_as_plain"]) == (80, 1) and row["method"] in table
        assert row["decode_tokens_per_s"] > 0 and row["benefit"] > 0
    assert not any(row["simulated"] for row in runs) and "simulated" not in table.split("Saved")[0]
    released = json.loads((ROOT / "tests" / "fixtures" / "v1" / "results.json").read_text())
    assert runs[0].keys() >= released["runs"][0].keys(), "version 1 may gain keys, but lose none"
    [ordinary, _] = [row for row in runs if row["method"] == "ordinary"]
    assert ordinary["accepted_length"] > 1.5 and ordinary["drafter_tokens_per_s"] > 0
    assert ordinary["mode_shares"]["ordinary"] > 0.5 and 0 < ordinary["rollback_ratio"] < 1
    [of_head] = tmp_path.glob("trace-standalone@*.jsonl")
    assert {each.mode for each in read_trace(of_head)} == {"plain", "eagle3"}
    assert runs[-1]["drafted_by_position"][2] > 40, "its random drafts are verified, and fail"
    assert len(runs[-2]["drafted_by_position"]) == 2, "a user's policy, with the head"
    assert (tmp_path / "earlier-1" / "results.json").read_text() == "an earlier run"

    trace = tmp_path / "trace-ordinary.jsonl"
    rounds = read_trace(trace)
    assert max(each.wait_s for each in rounds) > 0.01, "the link's latency"
    prompts = [each.tokens for each in rounds if each.prefill]
    assert sum(prompts[3:]) >= sum(prompts[1:3]) - 16, "no prefix is carried over between runs"
    main(["plot", str(trace)])
    for name in ("throughput", "latency", "timeline-hybrid", "trace-ordinary"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "Simulated" not in title_of(tmp_path / f"{name}.png")
    main(["plan", f"--trace={trace}", "--methods=plain,hybrid", "--num-speculative-tokens=3"])
    assert "(best)" in capsys.readouterr().out


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """One run of baselines and a researcher's classes, on two data sets."""
    folder = tmp_path_factory.mktemp("simulated")
    flags = ["--model", SIMULATED, "--draft-model", SIMULATED, "--methods", ",".join(COMPARED)]
    flags += ["--target-ms=1:2,256:3", "--drafter-ms=0.5", "--synthetic-acceptance=0.5"]
    flags += ["--temperature=0.6", "--top-k=20", "--top-p=0.95", "--draft-timeout-ms=2000"]
    flags += ["--concurrency=32", "--num-prompts=32", "--max-tokens=48"]
    flags += ["--dataset=builtin,random:input-len=8:max-tokens=10"]
    done = finished("run", *flags, "--output", folder)
    results = json.loads((folder / "results.json").read_text())
    rows = {(row["dataset"], row["method"]): row for row in results["runs"]}
    return SimpleNamespace(folder=folder, results=results, rows=rows, **vars(done))


def test_a_simulated_run_is_labelled_wherever_it_shows(simulated, tmp_path):
    results = simulated.results
    assert results["version"] == 1 and results["settings"]["run"]["target_ms"] == "1:2,256:3"
    assert all(row["simulated"] and row["same_as_plain"] is None for row in results["runs"])
    for method in ("standalone", "ordinary"):
        assert simulated.rows["builtin", method]["accepted_length"] == pytest.approx(1.875, abs=0.3)
    assert simulated.stdout.count("| simulated |") == 3 * len(COMPARED)
    for name in ("throughput", "latency", "acceptance", "timeline-ordinary"):
        assert title_of(simulated.folder / f"{name}.png").startswith("Simulated device")
    for method in COMPARED[1:]:
        assert all(
            each.simulated for each in read_trace(simulated.folder / f"trace-{method}.jsonl")
        )

    away = tmp_path / "away-from-its-results.jsonl"
    away.write_bytes((simulated.folder / "trace-ordinary.jsonl").read_bytes())
    main(["plot", str(away)])
    assert title_of(away.with_suffix(".png")) == "Simulated device"


def test_a_researchers_classes_run_beside_the_baselines(simulated):
    policy, proposer = (simulated.rows["builtin", name] for name in (POLICY, PROPOSER))
    assert policy["mode_shares"]["two"] > 0.5 and policy["devices"].keys() == {"target", "drafter"}
    assert len(policy["drafted_by_position"]) == 2
    assert policy["accepted_length"] == pytest.approx(1.75, abs=0.2)
    assert proposer["devices"].keys() == {"target"}
    for name in (POLICY, PROPOSER):
        assert (simulated.folder / f"timeline-{name}.png").exists()


def test_acceptance_is_counted_by_position(simulated):
    # After the first of 10 tokens come three rounds of three. The last has room for two drafts.
    row = simulated.rows["random", PROPOSER]
    assert row["drafted_by_position"] == [3 * 32, 3 * 32, 2 * 32]
    assert row["accepted_by_position"] == [3 * 32, 3 * 32, 0]
    assert "| 1.00 1.00 0.00 " in simulated.stdout
    assert simulated.rows["random", "plain"]["drafted_by_position"] == []


def test_data_sets_stand_side_by_side(simulated):
    assert list(simulated.rows) == [(name, method) for name in DATASETS for method in COMPARED]
    assert [row["output_tokens"] for row in simulated.rows.values()] == [32 * 48] * 6 + [320] * 6
    tables = (simulated.folder / "results.md").read_text()
    assert tables in simulated.stdout
    lines = tables.split("\n\n")[1].splitlines()
    titles, _, *cells = ([cell.strip() for cell in line.split("|")] for line in lines)
    for method, line in zip(COMPARED, cells, strict=True):
        shown = dict(zip(titles, line, strict=True))
        assert (shown["concurrency"], shown["method"]) == ("32", method)
        for name in DATASETS:
            ours, plain = (
                simulated.rows[name, m]["output_tokens_per_s"] for m in (method, "plain")
            )
            assert shown[f"{name} tok/s"] == f"{ours:.2f}"
            assert shown[f"{name} speed-up"] == f"{ours / plain:.2f}×"


def test_each_finished_turn_gets_a_line_without_a_terminal(simulated):
    pattern = r"^\[(\d+)/12\] (\S+), (\w+), concurrency 32, run 1: (\d+) tokens in"
    assert re.findall(pattern, simulated.stderr, re.MULTILINE) == [
        (str(number), method, name, str(row["output_tokens"]))
        for number, ((name, method), row) in enumerate(simulated.rows.items(), 1)
    ]


@pytest.mark.parametrize("method", COMPARED[1:])
def test_a_trace_tells_requests_data_sets_and_the_warm_up_apart(simulated, method):
    tokens = Counter()
    for each in read_trace(simulated.folder / f"trace-{method}.jsonl"):
        for request_id, accepted in zip(each.request_ids, each.accepted, strict=True):
            tokens[each.warm_up, each.dataset, request_id] += accepted + 1
    kinds = Counter((warm_up, dataset, count) for (warm_up, dataset, _), count in tokens.items())
    assert kinds == {(True, None, 4): 1, (False, "builtin", 48): 32, (False, "random", 10): 32}


def test_a_class_that_raises_ends_the_run_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process keeps its handlers
    benchmark = checked(tmp_path, "--target-ms=1", "--methods=plain,tests.bench.ideas:Forgets")
    cause = r"ideas:Forgets: KeyError: 'missing' \(in propose, \S+ideas.py:\d+\)"
    with benchmark.rig() as rig, pytest.raises(MinispecError, match=cause):
        benchmark.run(rig, benchmark.contenders(rig))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("hybird", "'hybird' is not one of plain, .* or module:Class"),
        ("nowhere:Idea", "cannot import nowhere:Idea: ModuleNotFoundError"),
        ("tests.bench.ideas:Absent", "has no attribute 'Absent'"),
        ("tests.bench.ideas:Neither", "neither a policy"),
        ("tests.bench.ideas:Picky", "TypeError.*threshold"),
        (POLICY, "TwoDrafts needs --draft-model"),
        ("ngram@D", "ngram takes no draft model"),
        ("standalone@", "lacks a model"),
    ],
)
def test_a_mistake_in_the_methods_is_named_before_any_server_starts(tmp_path, methods, message):
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, f"--methods={methods}")


def test_data_sets_get_names_that_tell_them_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/test.txt", "b/test.txt", "x,y:k=v.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    flags = ["--dataset=a/test.txt, b/test.txt:num-prompts=3", "--dataset=x,y:k=v.txt"]
    workloads = checked(tmp_path, "--methods=plain", "--num-prompts=2", *flags).workloads
    assert {name: (each.dataset, each.num_prompts) for name, each in workloads.items()} == {
        "a/test.txt": ("a/test.txt", 2),
        "b/test.txt:num-prompts=3": ("b/test.txt", 3),
        "x,y:k=v": ("x,y:k=v.txt", 2),
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--dataset=builtin:ignore-eos,random", [True, False]),
        ("--dataset=builtin,random:ignore-eos:input-len=8", [False, True]),
        ("--dataset=builtin:max-tokens=2:no-ignore-eos,random --ignore-eos", [False, True]),
    ],
)
def test_a_data_set_can_have_a_flag_that_takes_no_value(tmp_path, flags, expected):
    workloads = checked(tmp_path, "--methods=plain", *flags.split()).workloads
    assert [workloads[name].ignore_eos for name in DATASETS] == expected


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("builtin,", "an empty name"),
        ("builtin,absent.jsonl", "cannot read absent.jsonl"),
        ("builtin:repeats=2", "--repeats=2 is no flag that a data set can have"),
        ("random:input-len=1", "--input-len must be greater than or equal to 2"),
    ],
)
def test_a_mistake_in_any_data_set_is_named(tmp_path, dataset, message):
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, "--methods=plain", f"--dataset={dataset}")


def test_only_dummy_weights_need_a_bias_to_write_one_token(tmp_path):
    flags = ["--methods=plain", "--synthetic-acceptance=0.8", "--num-prompts=1"]
    [dummy] = checked(tmp_path, *flags, "--load-format=dummy").bodies["builtin"]
    [simulated] = checked(tmp_path, *flags, "--target-ms=20").bodies["builtin"]
    assert dummy == simulated | {"logit_bias": {"10": 100}} and "logit_bias" not in simulated


def test_top_k_and_top_p_are_sent_only_if_given(tmp_path):
    flags = ["--methods=plain", "--num-prompts=1", "--temperature=0.6"]
    [bare] = checked(tmp_path, *flags).bodies["builtin"]
    [body] = checked(tmp_path, *flags, "--top-k=20", "--top-p=0.95").bodies["builtin"]
    assert bare.keys() == {"prompt", "max_tokens", "temperature"}
    assert (body["temperature"], body["top_k"], body["top_p"]) == (0.6, 20, 0.95)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target-ms=fast", "--target-ms must be positive"),
        ("--target-ms=", "--target-ms must be positive"),
        ("--target-ms=20 --drafter-ms=1:0", "--drafter-ms must be positive"),
        ("--drafter-ms=2 --draft-model=D", "--drafter-ms needs --target-ms"),
        ("--target-ms=20 --draft-model=D", "the method hybrid needs --drafter-ms"),
        ("--target-ms=20 --drafter-ms=2", "--drafter-ms needs --draft-model"),
        ("--target-ms=20 --tensor-parallel-size=2", "--target-ms stands for all ranks"),
        ("--target-ms=20 --url=http://127.0.0.1:1", "--target-ms cannot simulate"),
    ],
)
def test_a_mistake_in_a_simulation_names_its_flag(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        checked(tmp_path, *flags.split())


def test_the_engines_own_flag_cannot_simulate_a_run(tmp_path, capsys):
    with pytest.raises(SystemExit):
        checked(tmp_path, "--methods=plain", "--simulated-pass-ms=20")
    assert "unrecognized arguments: --simulated-pass-ms" in capsys.readouterr().err


def test_the_seed_is_the_workloads_alone(tmp_path):
    benchmark = checked(tmp_path, "--methods=plain", "--seed=-3")
    assert (benchmark.workload.seed, benchmark.engine.seed) == (-3, None)


def test_the_simulated_model_writes_printable_text():
    llm = LLM(SIMULATED, simulated_pass_ms="0.1")
    [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3))
    assert (result.outputs[0].token_ids, result.outputs[0].text) == ([10] * 3, "(((")
    assert llm.engine.runner.max_model_len == 32768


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


def test_any_file_name_reaches_the_tables_plots_and_traces(tmp_path):
    names = ["a|b", "price_$5_$10", "two\nlines", os.fsdecode(b"latin\xe9")]
    for name in names:
        (tmp_path / f"{name}.txt").write_text("Hello")
    flags = ["--model", SIMULATED, "--target-ms=1", "--methods=ngram", "--num-prompts=1"]
    flags += [f"--dataset={tmp_path / name}.txt" for name in names]
    finished("run", *flags, "--max-tokens=8", "--output", tmp_path)
    shown = ["a|b", "price_$5_$10", "two\\nlines", "latin\\udce9"]
    first, _ = (tmp_path / "results.md").read_text().split("\n\n")
    assert [line[0] for line in cells_of(first)] == ["data set", *shown]
    assert {each.dataset for each in read_trace(tmp_path / "trace-ngram.jsonl")} == {None, *shown}
    assert (tmp_path / "throughput.png").exists()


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
