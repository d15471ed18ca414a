"""The pictures: a benchmark's speeds, latencies and acceptance, and a trace's timeline."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minispec.api.errors import ConfigError
from minispec.bench.report import Row, load_of
from minispec.bench.text import printable
from minispec.bench.timeline import Timeline
from minispec.bench.traces import TracedRound

COLOURS = {
    "reading a prompt": "#bbbbbb",
    "all drafts accepted": "#0072b2",
    "a draft rejected": "#d55e00",
    "no drafts": "#56b4e9",
    "waiting for drafts": "#f0e442",
    "a draft step": "#009e73",
}
SIMULATED = "Simulated device"
WIDTH_INCHES = 9
MARKERS = "osD^v<>PX*"
TARGET_LANE, DRAFTER_LANE = (0.65, 0.7), (-0.35, 0.7)  # bottom and height
LABEL_POINTS = 8
NAME_LETTERS = 34  # in a line of a name
LEGEND_LETTERS = 104  # that fit across a figure
LETTERS_ACROSS = 85  # of a label, that fit side by side on a timeline

Bar = tuple[float, float, float]  # its value, and the ends of its whiskers


@rc_context({"text.parse_math": False, "text.usetex": False})  # a name may hold $ or \
def plot_results(rows: Sequence[Row], folder: Path) -> None:
    speeds: dict[str, Callable[[Row], Bar]] = {
        "All streams (tokens/s)": lambda row: _with_range(row, "output_tokens_per_s"),
        "One stream, decoding (tokens/s)": lambda row: _with_range(row, "decode_tokens_per_s"),
    }
    if any(row.get("tokens_per_pass") for row in rows):
        speeds = {"Tokens a pass": lambda row: (row["tokens_per_pass"] or 0,) * 3, **speeds}
    latencies: dict[str, Callable[[Row], Bar]] = {
        "Time to first token (s)": lambda row: _with_tail(row["time_to_first_token_s"]),
        "Time per token (s)": lambda row: _with_tail(row["time_per_token_s"]),
    }
    _plot_bars(rows, speeds, "Median, and range of the repeats", folder / "throughput.png")
    if any(row["time_to_first_token_s"] for row in rows):  # a steady state has no whole answers
        _plot_bars(rows, latencies, "Median, and 99th percentile", folder / "latency.png")
    if drafting := [row for row in rows if row.get("drafted_by_position")]:
        _plot_acceptance(drafting, folder / "acceptance.png")


def _with_range(row: Row, name: str) -> Bar:
    return row[name], min(row[f"{name}_repeats"]), max(row[f"{name}_repeats"])


def _with_tail(times: dict[str, float] | None) -> Bar:
    return (times["p50"], times["p50"], times["p99"]) if times else (0, 0, 0)


def _label(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _wrapped(name: str) -> str:
    return textwrap.fill(printable(name), NAME_LETTERS)


def _legend_label(name: str) -> str:
    """Matplotlib leaves a label that starts with an underscore out of the legend."""
    return re.sub("^_", " _", _wrapped(name))


def _grouped(rows: Sequence[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(str(load_of(row)) if key == "load" else row.get(key), []).append(row)
    return groups


def _plot_bars(
    rows: Sequence[Row], panels: dict[str, Callable[[Row], Bar]], title: str, path: Path
) -> None:
    """A line of panels for each data set."""
    datasets = _grouped(rows, "dataset")
    size = (WIDTH_INCHES, 0.8 + 0.8 * len(datasets) + 0.3 * len(rows))
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(datasets), len(panels), sharey="row", squeeze=False)
    for line, (dataset, own) in zip(grid, datasets.items(), strict=True):
        for axes, (label, read) in zip(line, panels.items(), strict=True):
            _draw_bars(axes, own, read)
            axes.set(xlabel=label, title=_wrapped(dataset or "") if len(datasets) > 1 else "")
    _finish_results(figure, rows, title, path)


def _draw_bars(axes: Axes, rows: list[Row], read: Callable[[Row], Bar]) -> None:
    methods, levels = list(_grouped(rows, "method")), _grouped(rows, "load")
    height = 0.8 / len(levels)
    for index, (level, own) in enumerate(levels.items()):
        places = [methods.index(row["method"]) + (index + 0.5) * height - 0.4 for row in own]
        values = [read(row) for row in own]
        errors = [
            [max(0, value - low) for value, low, _ in values],
            [max(0, high - value) for value, _, high in values],
        ]
        bars = axes.barh(places, [v for v, *_ in values], height, xerr=errors, label=level)
        axes.bar_label(bars, fmt=_label, padding=3)
    axes.set(yticks=range(len(methods)), yticklabels=[_wrapped(method) for method in methods])
    axes.set_ylim(len(methods) - 0.5, -0.5)
    axes.margins(x=0.15)


def _plot_acceptance(rows: Sequence[Row], path: Path) -> None:
    """A line of panels for each data set and load. A position is a depth, in a tree."""
    methods = list(_grouped(rows, "method"))
    lines = {
        ", ".join(filter(None, (dataset and _wrapped(dataset), _wrapped(level)))): own
        for dataset, of_dataset in _grouped(rows, "dataset").items()
        for level, own in _grouped(of_dataset, "load").items()
    }
    figure = Figure((WIDTH_INCHES, 1.2 + 2.4 * len(lines)), layout="constrained")
    grid = figure.subplots(len(lines), 2, sharey=True, squeeze=False)
    for (reached, stood), (title, own) in zip(grid, lines.items(), strict=True):
        for row in own:
            drafted, accepted = row["drafted_by_position"], row["accepted_by_position"]
            positions, index = range(1, len(drafted) + 1), methods.index(row["method"])
            style: dict[str, Any] = {"color": f"C{index}", "label": _legend_label(row["method"])}
            style["marker"] = MARKERS[index % len(MARKERS)]
            passes = drafted[0] / (row.get("drafted_share") or 1)
            reached.plot(positions, [count / passes for count in drafted], **style)
            stood.plot(positions, [a / d for a, d in zip(accepted, drafted, strict=True)], **style)
        for axes, label in ((reached, "Drafted, of passes"), (stood, "Accepted, of drafted")):
            axes.set(title=title, xlabel="Position", ylabel=label, ylim=(-0.05, 1.05))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _finish_results(figure, rows, "Acceptance by position", path)


def _finish_results(figure: Figure, rows: Sequence[Row], title: str, path: Path) -> None:
    if any(row.get("simulated") for row in rows):
        title = f"{SIMULATED}. {title}"
    if rows[0].get("synthetic_acceptance") is not None:
        title += " (synthetic acceptance)"
    finish(figure, title, *formats(path))


def formats(path: Path) -> tuple[Path, Path]:
    """One to look at, and one for a paper."""
    return path.with_suffix(".png"), path.with_suffix(".pdf")


def plot_timeline(
    rounds: Sequence[TracedRound], *paths: str | Path, simulated: bool = False
) -> None:
    """`simulated` is for a trace from before they said so themselves."""
    figure = _timeline_figure(rounds)
    labels = [SIMULATED] if simulated or any(each.simulated for each in rounds) else []
    labels += ["With warm-up"] if any(each.warm_up for each in rounds) else []
    finish(figure, ". ".join(labels), *paths)


def _timeline_figure(rounds: Sequence[TracedRound]) -> Figure:
    timeline = Timeline(rounds)
    figure = Figure((WIDTH_INCHES, 4.4), layout="constrained")
    lanes, below = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    _draw_lanes(lanes, timeline)
    _draw_labels(lanes, timeline)
    if any(each.rollback_ratio is not None for each in rounds):
        _draw_ratios(below, timeline)
    else:
        _draw_gains(below, timeline)
    below.set_xlim(0, timeline.width or None)
    below.set_xlabel("Time (s), with the hatched parts shortened" if timeline.cuts else "Time (s)")
    return figure


def _draw_lanes(axes: Axes, timeline: Timeline) -> None:
    spans: dict[str, list[tuple[float, float]]] = {kind: [] for kind in COLOURS}
    for each in timeline.rounds:
        spans[_kind(each)].append(timeline.span(each.start_s, each.verify_s))
        spans["waiting for drafts"].append(timeline.span(each.start_s - each.wait_s, each.wait_s))
        for end_s, took_s in each.drafter_steps:
            spans["a draft step"].append(timeline.span(end_s - took_s, took_s))
    edges = 0.3 if len(timeline.rounds) <= LETTERS_ACROSS else 0  # they would hide thin bars
    for kind, bars in spans.items():
        if bars := [bar for bar in bars if bar[1] > 0]:
            lane = DRAFTER_LANE if kind == "a draft step" else TARGET_LANE
            axes.broken_barh(bars, lane, fc=COLOURS[kind], ec="white", lw=edges, label=kind)
    for cut in timeline.cuts:
        end = cut.start + cut.width
        axes.axvspan(cut.start, end, fill=False, hatch="//", edgecolor="#999999", lw=0)
    axes.set(yticks=[0, 1], yticklabels=["drafter", "target\n(+ tokens)"])
    axes.set_ylim(-0.45 if spans["a draft step"] else 0.55, 1.62)


def _draw_labels(axes: Axes, timeline: Timeline) -> None:
    """Each pass's tokens above it, and each cut's real length, where there is room."""
    letter = timeline.width / LETTERS_ACROSS
    style: dict[str, Any] = {"ha": "center", "va": "center", "size": LABEL_POINTS}
    free_from = 0.0
    for each in timeline.rounds:
        start, width = timeline.span(each.start_s, each.verify_s)
        text, middle = f"+{each.gained}", start + width / 2
        half = len(text) * letter / 2
        if each.gained and free_from <= middle - half and middle + half <= timeline.width:
            axes.text(middle, 1.48, text, **style)
            free_from = middle + half
    for cut in timeline.cuts:
        if cut.width >= 2 * letter:
            text = f"{'idle ' if cut.idle else ''}{_label(cut.real_s)} s"
            box = {"facecolor": "white", "linewidth": 0, "pad": 1}
            axes.text(
                cut.start + cut.width / 2,
                sum(axes.get_ylim()) / 2,
                text,
                rotation=90,
                bbox=box,
                **style,
            )


def _draw_ratios(axes: Axes, timeline: Timeline) -> None:
    ratios = [each.rollback_ratio for each in timeline.rounds]
    _draw_steps(axes, timeline, ratios, label="rollback ratio r", color="black")
    if not any(each.mode == "auto" for each in timeline.rounds):  # auto has no use for it
        # An infinite threshold is written as null. From 1 on, all mean the same.
        limits = [min(1, r if (r := e.critical_ratio) is not None else 1) for e in timeline.rounds]
        _draw_steps(axes, timeline, limits, label="threshold r*, up to 1", color="#cc79a7", ls="--")
    axes.set(ylabel="Share of\nrequests", ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])


def _draw_gains(axes: Axes, timeline: Timeline) -> None:
    """For drafts from the target's own process, which have no rollback ratio."""
    rounds = timeline.rounds
    gains = [each.gained / len(each.accepted) if each.accepted else None for each in rounds]
    most = [1 + sum(each.depth) / len(each.depth) if each.depth else None for each in rounds]
    _draw_steps(axes, timeline, gains, label="committed", color="black")
    _draw_steps(axes, timeline, most, label="if all drafts had stood", color="#cc79a7", ls="--")
    axes.set_ylabel("Tokens for\neach request")
    axes.set_ylim(0, 0.5 + max(filter(None, most), default=1))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _draw_steps(
    axes: Axes, timeline: Timeline, values: Sequence[float | None], **style: Any
) -> None:
    edges = [timeline.place(each.start_s - each.wait_s) for each in timeline.rounds]
    heights = [math.nan if value is None else value for value in values]
    axes.step([*edges, timeline.width], [*heights, heights[-1]], where="post", **style)


def _kind(each: TracedRound) -> str:
    if each.prefill:
        return "reading a prompt"
    if not any(each.drafted):
        return "no drafts"
    return "all drafts accepted" if each.accepted == each.depth else "a draft rejected"


@rc_context({"pdf.fonttype": 42})  # publishers refuse Type 3 fonts
def finish(figure: Figure, title: str, *paths: str | Path) -> None:
    """Add the title and one legend for all panels, in as many columns as fit, and save."""
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        drawn, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, drawn, strict=True))
    letters = max((len(line) for label in handles for line in label.split("\n")), default=0)
    columns = max(1, LEGEND_LETTERS // (letters + 6))  # a key and a gap are as wide as six
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=columns)
    if title:
        figure.suptitle(title)
    for path in paths:
        metadata = {"Title": title} if Path(path).suffix == ".png" else None  # JPEG takes none
        try:
            figure.savefig(path, dpi=120, metadata=metadata)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write {path}: {error}") from None
        figure.set_layout_engine("none")  # it is laid out now, which is most of the work
