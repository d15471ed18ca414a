"""Measures the cells that can be made, and writes the tables and figures."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from minispec.api.errors import MinispecError
from minispec.bench import report
from minispec.bench.datasets import read_rows
from minispec.bench.measure import Progress
from minispec.bench.paper.cells import PARTS, Cell
from minispec.bench.paper.runs import PaperConfig, plan_runs
from minispec.bench.paper.tables import Tables
from minispec.bench.report import Row
from minispec.bench.text import markdown

SPEEDS = "tokens a pass, tokens/s and the speed-up"
LAYOUTS = {
    "table1": (Tables.speeds, f"Table 1: {SPEEDS}"),
    "table2": (Tables.benefits, "Table 2: dollars for a GPU in 1,000 s"),
    "table3": (Tables.lengths, "Table 3: tokens a pass, and the accepted length"),
    "table4": (Tables.speeds, f"Table 4, small batches: {SPEEDS}"),
    "table5": (Tables.speeds, f"Table 5, temperature 0.6: {SPEEDS}"),
    "figure4": (Tables.leads, "Figure 4: tokens/s, the speed-up, and the lead over any baseline"),
    "figure5": (Tables.traffic, "Figure 5: a drafter with users of its own"),
}


def make_paper(config: PaperConfig) -> None:
    pairs, methods = config.chosen("pairs"), config.chosen("methods")
    parts = {
        part: [cell for cell in PARTS[part] if cell.pair in pairs and cell.method in methods]
        for part in config.chosen("parts")
    }
    wanted, gpus = [cell for cells in parts.values() for cell in cells], _count_gpus(config)
    reasons = {cell: why for cell in wanted if (why := config.why_not(cell, gpus))}
    runs = plan_runs(config, (cell for cell in wanted if cell not in reasons))
    if not runs:
        why = " ".join(dict.fromkeys(reasons.values())) or "--parts has none of these."
        raise MinispecError(f"no cell can be made. {why}")
    for file in {getattr(config, run.cells[0].dataset) for run in runs} - {None}:
        read_rows(file)  # a bad file is reported now, and not after hours

    stored = {cell for run in runs for cell in run.stored()}
    left = {run: cells for run in runs if (cells := [c for c in run.cells if c not in stored])}
    count = sum(map(len, left.values()))
    print(f"{count} cells to measure, in {len(left)} runs", file=sys.stderr)
    progress, failures = Progress(count * config.repeats), []
    try:
        for run, cells in left.items():
            print(f"Starting the servers; their logs are in {run.folder}", file=sys.stderr)
            try:
                run.measure(cells, progress)
            except MinispecError as error:  # one model that does not fit leaves the others
                print(f"error: {error}", file=sys.stderr)
                reasons |= dict.fromkeys(cells, f"Failed: {error}")
                failures.append(error)
    finally:
        rows = {cell: row for run in runs for cell, row in run.stored().items()}
        _write(config, {part: cells for part, cells in parts.items() if cells}, rows, reasons)
    if failures:
        raise MinispecError(f"{len(failures)} of {len(left)} runs failed, first with {failures[0]}")


def _count_gpus(config: PaperConfig) -> int:
    if config.gpu:
        return 0
    import torch

    return torch.cuda.device_count()


def _write(
    config: PaperConfig,
    parts: Mapping[str, Sequence[Cell]],
    rows: Mapping[Cell, Row],
    reasons: Mapping[Cell, str],
) -> None:
    from minispec.bench import plots
    from minispec.bench.paper import figures

    folder, tables = Path(config.output), Tables(rows, reasons)
    label = f"Simulated {config.gpu.upper()}s, synthetic acceptance" if config.gpu else "On GPUs"
    load = f"{config.steady_s:g} s of a steady state" if config.steady_s else "Poisson arrivals"
    text = [f"# {label}", f"Each cell measures {load}. The paper's figures are in brackets."]
    for part, cells in parts.items():
        layout, title = LAYOUTS[part]
        text += [f"## {title}", layout(tables, cells)]
    if tables.notes:
        notes = (f"{number}. {markdown(note)}" for number, note in enumerate(tables.notes, 1))
        text += ["## Notes", "\n".join(notes)]
    with report.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "paper.md").write_text("\n\n".join(text) + "\n", encoding="utf-8")
    for part, draw in (("figure4", figures.figure4), ("figure5", figures.figure5)):
        if made := [cell for cell in parts.get(part, ()) if cell in rows]:
            plots.finish(draw(made, rows), label, *plots.formats(folder / part))
    print(*text, f"Saved in {folder}", sep="\n\n")
