import json
import re
from pathlib import Path

import pytest

from minispec.api.errors import MinispecError
from minispec.bench import paper
from minispec.bench.__main__ import main
from minispec.bench.loads import Load
from minispec.bench.paper import command, runs
from minispec.bench.paper.cells import DATASETS, LEADS, PARTS, Cell, published
from minispec.bench.paper.runs import PaperConfig, Run, plan_runs
from minispec.bench.paper.tables import Tables
from minispec.bench.run import benchmark_parser

CONFIGS = Path(__file__).parents[2] / "tools" / "configs"
ALL = [cell for cells in PARTS.values() for cell in cells]


def row(tokens_per_s):
    figures = {"tokens_per_pass": 2.5, "accepted_length": 3.0, "drafter_tokens_per_s": 4000}
    return figures | {"output_tokens_per_s": tokens_per_s, "drafter_request_s": {"p50": 5.0}}


def line_of(text, *words):
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    [line] = [line for line in lines if set(words) <= set(line)]
    return line


@pytest.mark.parametrize(
    "part, cell, shown",
    [
        ("table1", Cell("qwen3-32b", "longbench", 64, "hybrid"), "(707, 2.28×)"),
        ("table4", Cell("r1-32b", "sharegpt", 1, "pearl"), "(114, 2.29×)"),
        ("table5", Cell("qwen3-32b", "gsm8k", 128, "standalone", 0.6), "(1,930, 0.88×)"),
    ],
)
def test_a_cell_stands_beside_the_papers_own_speed_up(part, cell, shown):
    rows = {cell: row(1500), cell._replace(method="plain"): row(1000)}
    line = line_of(Tables(rows, {}).speeds(PARTS[part]), cell.pair, str(cell.batch), cell.method)
    assert line[3 + DATASETS.index(cell.dataset)] == f"2.50, 1,500, 1.50× {shown}"


def test_the_papers_speeds_give_the_papers_benefits():
    """But for Qwen's drafter, whose users' speed it does not state."""
    speeds = {cell: published("tokens_per_s", cell) for cell in PARTS["table2"]}
    rows = {cell: row(speed) for cell, speed in speeds.items() if speed}
    text = Tables(rows, {}).benefits(PARTS["table2"])
    assert line_of(text, "qwen3-32b")[3] == "1.60 (1.60)"
    assert line_of(text, "r1-32b")[1:6] == [
        *("0.37 (0.37)", "note 1", "0.42 (0.42)", "0.44 (0.44)", "0.67 (0.67)")
    ]


def test_on_gpus_the_runs_follow_appendix_e():
    config = PaperConfig(**{name: f"{name}.jsonl" for name in (*DATASETS, *LEADS)})
    assert {cell.method for cell in ALL if config.why_not(cell, gpus=9)} == {"eagle3"}
    by_cell = {cell: run for run in plan_runs(config, ALL) for cell in run.cells}
    flags = {cell: vars(benchmark_parser().parse_args(run.flags)) for cell, run in by_cell.items()}
    assert all(each["max-tokens"] == 1024 and each["ignore-eos"] for each in flags.values())

    maths = Cell("r1-32b", "minerva", 64, "hybrid")
    assert (flags[maths]["few-shot"], flags[maths]["draft-device"]) == (5, "cuda:1")
    assert by_cell[maths].load(maths) == Load(64, 16)
    assert flags[maths._replace(method="standalone")]["draft-device"] is None

    busy = Cell("qwen3-235b", "sharegpt", 128, "hybrid", users=4)
    assert (flags[busy]["tensor-parallel-size"], flags[busy]["input-len"]) == (8, 4000)
    assert by_cell[busy].load(busy) == Load(128, 32, 4)
    assert by_cell[busy].method("hybrid") == "hybrid(context_keep_ratio=0.1)"
    assert by_cell[maths].method("hybrid") == "hybrid"


def test_the_simulated_models_are_the_published_shapes():
    for name, config in json.loads(
        Path(paper.__file__).with_name("models.json").read_text()
    ).items():
        file = CONFIGS / name.removeprefix("DeepSeek-") / "config.json"
        assert config == json.loads(file.read_text())


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--gsm8k=x.jsonl"], "Found 0 of the 2 GPUs needed"),
        (["--gpu=h200", "--parts=table6"], "'table6' is not one of table1"),
        (["--gpu=h200", "--mrcr=absent.jsonl"], "absent.jsonl"),
        (["--seconds=3"], "need --gpu"),
    ],
)
def test_what_cannot_run_is_refused_at_once(flags, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(MinispecError, match=re.escape(cause)):
        main(["paper", *flags, f"--output={tmp_path}"])
    assert not list(tmp_path.iterdir())


def test_a_failed_run_leaves_the_others_and_every_part_is_written(tmp_path, monkeypatch):
    measured = {}

    def measure(run, cells, progress):
        if cells[0].method == "standalone":
            raise MinispecError("no *room*")
        measured.update(dict.fromkeys(cells, row(1000)))

    monkeypatch.setattr(Run, "measure", measure)
    monkeypatch.setattr(Run, "stored", lambda run: measured)
    with pytest.raises(MinispecError, match=r"5 of \d+ runs failed"):
        command.make_paper(PaperConfig("h200", quick=True, output=str(tmp_path)))
    text = (tmp_path / "paper.md").read_text()
    assert text.startswith("# Simulated H200s") and r"Failed: no \*room\*" in text
    *parts, notes = text.split("\n## ")[1:]
    assert len(parts) == 7 and all(re.search(r"\| hybrid .*\| \d|\d\.\d\d \(", p) for p in parts)
    assert "Left out by --quick." in notes and "Not measured" not in notes
    for name in ("figure4.png", "figure4.pdf", "figure5.png", "figure5.pdf"):
        assert (tmp_path / name).stat().st_size > 1000


def test_it_measures_on_simulated_cards_and_resumes(tmp_path, monkeypatch, capsys):
    flags = ["paper", "--gpu=h200", "--parts=table4", "--pairs=qwen3-32b", "--seconds=0.3"]
    flags += ["--synthetic-acceptance=1", f"--output={tmp_path}"]
    monkeypatch.setattr(runs, "STAND_INS", {"gsm8k": ["--input-len=64"]})
    main([*flags, "--methods=plain"])
    before = line_of(capsys.readouterr().out, "16", "plain")

    main([*flags, "--methods=plain,hybrid"])
    out, err = capsys.readouterr()
    assert "2 cells to measure" in err and "[2/2] hybrid" in err
    assert line_of(out, "16", "plain") == before
    assert re.fullmatch(r"1\.00, [\d,]+ \(632\)", before[3]) and before[4] == "note 1 (629)"
    assert re.fullmatch(
        r"[\d.]+, [\d,]+, [\d.]+× \(1,261, 1.99×\)", line_of(out, "16", "hybrid")[3]
    )
    assert "1. Needs --math500 FILE." in out

    other = PaperConfig("h100", seconds=0.3, synthetic_acceptance=1, output=str(tmp_path))
    assert not Run(other, [Cell("qwen3-32b", "gsm8k", 16, "plain")]).stored()
