"""A user's names stay text in tables, plots and printed commands."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from minispec.bench import plots, report
from tools import demo

RESULTS = Path(__file__).parents[1] / "fixtures" / "v1" / "results.json"
NAMES = ["a|b", "price_$5_$10", "$x$", r"a\|b\$", "_mine:Idea_", "*a* `b` [c](d) <e> &amp; ~~f~~"]
SHOWN = {name: name for name in NAMES} | {"two\nlines\x1b": r"two\nlines\x1b"}


def cells_of(table):
    """Undoes Markdown's escapes, and fails at any markup that is left."""
    head, _, *body = table.split("\n")
    lines = [re.findall(r"((?:\\.|[^\\|])+)\|", line) for line in (head, *body) if line]
    assert len({len(line) for line in lines}) == 1
    assert not re.search(r"[*`\[<&~$]|\b_|_\b", re.sub(r"\\.", " ", table))
    return [[re.sub(r"\\(\W|_)", r"\1", cell.strip()) for cell in line] for line in lines]


def rows_named(names):
    row = json.loads(RESULTS.read_text())["runs"][1]
    row |= {"drafted_by_position": [4, 2], "accepted_by_position": [2, 1]}
    return [row | {"method": name, "dataset": name} for name in names]


def test_names_stay_text_in_cells_and_titles():
    _, *lines = cells_of(report.table(rows_named(SHOWN), report.COLUMNS))
    assert [line[0] for line in lines] == list(SHOWN.values())
    titles, *_ = cells_of(report.side_by_side(rows_named(SHOWN)))
    assert titles[2::2] == [f"{name} tok/s" for name in SHOWN.values()]
    assert "| spec_bench " in report.table(rows_named(["spec_bench"]), report.COLUMNS)


def test_names_stay_text_in_every_plot(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    plots.plot_results(rows_named(SHOWN), tmp_path)
    *bars, acceptance = dict.fromkeys(figures)
    for figure in bars:
        assert [axes.get_title() for axes in figure.axes[::2]] == list(SHOWN.values())
        ticks = [tick.get_text() for axes in figure.axes[::2] for tick in axes.get_yticklabels()]
        assert ticks == list(SHOWN.values())
    assert [text.get_text().strip() for text in acceptance.legends[0].texts] == list(SHOWN.values())
    named = [text for figure in figures for text in figure.findobj(Text) if "$" in text.get_text()]
    assert named and not any(text.get_parse_math() for text in named)


def test_the_demo_prints_a_command_that_a_shell_reads_back(monkeypatch, capsys):
    model = "my models/it's $HOME; v2"
    monkeypatch.setattr(sys, "argv", ["demo", "--target", model, "--drafter", model])
    monkeypatch.setattr(demo.signal, "signal", lambda *_: None)
    monkeypatch.setattr(demo, "Server", lambda command, log: sys.exit(command))
    with pytest.raises(SystemExit) as started:
        demo.main()
    assert shlex.split(capsys.readouterr().out) == ["$", "python", *started.value.code[1:]]
