"""The pictures: a benchmark's speeds and latencies, and a trace's timeline."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from minispec.bench.traces import Round
from minispec.errors import ConfigError

COLOURS = {
    "reading a prompt": "#bbbbbb",
    "all drafts accepted": "#0072b2",
    "a draft rejected": "#d55e00",
    "no drafts": "#56b4e9",
    "waiting for drafts": "#f0e442",
    "a draft step": "#009e73",
}
SIMULATED = "Simulated device"


def plot_results(rows: Sequence[dict[str, Any]], folder: Path) -> None:
    speeds = {
        "Output of all streams (tokens/s)": lambda row: _with_range(row, "output_tokens_per_s"),
        "Decoding of one stream (tokens/s)": lambda row: _with_range(row, "decode_tokens_per_s"),
    }
    latencies = {
        "Time to first token (s)": lambda row: _with_tail(row["time_to_first_token_s"]),
        "Time per token (s)": lambda row: _with_tail(row["time_per_token_s"]),
    }
    _bars(rows, speeds, "Median, and range of the repeats", folder / "throughput.png")
    _bars(rows, latencies, "Median, and 99th percentile", folder / "latency.png")


def _with_range(row: dict[str, Any], name: str) -> tuple[float, float, float]:
    return row[name], min(row[f"{name}_repeats"]), max(row[f"{name}_repeats"])


def _with_tail(times: dict[str, float] | None) -> tuple[float, float, float]:
    return (times["p50"], times["p50"], times["p99"]) if times else (0, 0, 0)


def _label(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _bars(rows: Sequence[dict[str, Any]], panels: dict[str, Any], title: str, path: Path) -> None:
    methods = list(dict.fromkeys(row["method"] for row in rows))
    levels = list(dict.fromkeys(row["concurrency"] for row in rows))
    figure = Figure((9, 1.6 + 0.3 * len(rows)), layout="constrained")
    height = 0.8 / len(levels)
    for axes, (label, read) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for index, level in enumerate(levels):
            own = [row for row in rows if row["concurrency"] == level]
            places = [methods.index(row["method"]) + (index + 0.5) * height - 0.4 for row in own]
            values = [read(row) for row in own]
            errors = [
                [max(0, v - low) for v, low, _ in values],
                [max(0, high - v) for v, _, high in values],
            ]
            name = f"concurrency {level or 'not capped'}"
            bars = axes.barh(places, [v for v, *_ in values], height, xerr=errors, label=name)
            axes.bar_label(bars, fmt=_label, padding=3)
        axes.set(xlabel=label, yticks=range(len(methods)), yticklabels=methods)
        axes.set_ylim(len(methods) - 0.5, -0.5)
        axes.margins(x=0.15)
    if any(row.get("simulated") for row in rows):
        title = f"{SIMULATED}. {title}"
    if rows[0].get("synthetic_acceptance") is not None:
        title += " (synthetic acceptance)"
    figure.suptitle(title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, path, title)


def plot_timeline(rounds: Sequence[Round], path: str | Path, simulated: bool = False) -> None:
    origin = rounds[0].start_s - rounds[0].wait_s
    spans: dict[str, list[tuple[float, float]]] = {kind: [] for kind in COLOURS}
    figure = Figure((9, 4), layout="constrained")
    lanes, ratios = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    for each in rounds:
        start = each.start_s - origin
        spans[_kind(each)].append((start, each.verify_s))
        spans["waiting for drafts"].append((start - each.wait_s, each.wait_s))
        spans["a draft step"] += [(end - origin - took, took) for end, took in each.drafter_steps]
        if len(rounds) <= 30 and each.accepted:
            gained = f"+{sum(each.accepted) + len(each.accepted)}"
            lanes.text(
                start + each.verify_s / 2, 1, gained, ha="center", va="center", color="white"
            )
    for kind, bars in spans.items():
        if bars := [bar for bar in bars if bar[1] > 0]:
            lane = (-0.35 if kind == "a draft step" else 0.65, 0.7)
            lanes.broken_barh(
                bars, lane, color=COLOURS[kind], edgecolor="white", lw=0.3, label=kind
            )
    title = SIMULATED if simulated else ""
    lanes.set(title=title, yticks=[0, 1], yticklabels=["drafter", "target\n(+ tokens)"])
    figure.legend(loc="outside upper center", ncols=6, frameon=False)

    times = [each.start_s - each.wait_s - origin for each in rounds]
    for name, label, style in (
        ("rollback_ratio", "rollback ratio r", {"color": "black"}),
        ("critical_ratio", "threshold r*", {"color": "#cc79a7", "linestyle": "--"}),
    ):
        values = [math.nan if (v := getattr(each, name)) is None else v for each in rounds]
        if name == "critical_ratio" and any(each.mode == "auto" for each in rounds):
            continue  # auto neither measures nor uses it
        ratios.step(times, values, where="post", label=label, **style)
    ratios.set(xlabel="Time (s)", ylabel="Share of requests", ylim=(-0.05, 1.4), yticks=[0, 0.5, 1])
    ratios.set_xlim(0, rounds[-1].start_s + rounds[-1].verify_s - origin)
    ratios.legend(loc="upper right", ncols=2, frameon=False, borderaxespad=0)
    _save(figure, path, title)


def _save(figure: Figure, path: str | Path, title: str) -> None:
    metadata = {"Title": title} if Path(path).suffix == ".png" else None  # JPEG takes none
    try:
        figure.savefig(path, dpi=120, metadata=metadata)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from None


def _kind(each: Round) -> str:
    if each.prefill:
        return "reading a prompt"
    if not any(each.drafted):
        return "no drafts"
    return "all drafts accepted" if each.accepted == each.drafted else "a draft rejected"
