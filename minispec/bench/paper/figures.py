"""The paper's Figures 4 and 5."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from minispec.bench.paper.cells import BASELINES, LEADS, METHODS, Cell
from minispec.bench.plots import WIDTH_INCHES
from minispec.bench.report import Row

PUBLISHED = {"color": "black", "linestyle": "--", "linewidth": 1}


def figure4(cells: Sequence[Cell], rows: Mapping[Cell, Row]) -> Figure:
    datasets = list(dict.fromkeys(cell.dataset for cell in cells))
    figure = Figure((WIDTH_INCHES, 3.6), layout="constrained")
    [panels] = figure.subplots(1, len(datasets), squeeze=False)
    for axes, dataset in zip(panels, datasets, strict=True):
        speeds = {c.method: rows[c]["output_tokens_per_s"] for c in cells if c.dataset == dataset}
        colours = [f"C{METHODS.index(method)}" for method in speeds]
        axes.bar_label(axes.bar(list(speeds), list(speeds.values()), color=colours), fmt="{:,.0f}")
        if best := max(speeds.get(method, 0) for method in BASELINES):
            label = "the best baseline, plus SPECTRE's lead in the paper"
            axes.axhline(best * (1 + LEADS[dataset]), label=label, **PUBLISHED)
        axes.set(title=dataset, ylabel="Tokens/s")
        axes.tick_params("x", labelrotation=30)
        axes.margins(y=0.12)
    return figure


def figure5(cells: Sequence[Cell], rows: Mapping[Cell, Row]) -> Figure:
    pairs = list(dict.fromkeys(cell.pair for cell in cells))
    figure = Figure((WIDTH_INCHES, 0.8 + 2.8 * len(pairs)), layout="constrained")
    panels = figure.subplots(len(pairs), 2, squeeze=False)
    for (target, drafter), pair in zip(panels, pairs, strict=True):
        for index, method in enumerate(METHODS):
            own = {c.users: rows[c] for c in cells if (c.pair, c.method) == (pair, method)}
            for axes, key in ((target, "output_tokens_per_s"), (drafter, "drafter_tokens_per_s")):
                if speeds := [row[key] for row in own.values()]:
                    axes.plot(list(own), speeds, "o-", color=f"C{index}", label=method)
            if method == "hybrid" and 0 in own:
                floor = 0.98 * own[0]["output_tokens_per_s"]
                target.axhline(floor, label="98% of hybrid, as the paper keeps", **PUBLISHED)
        for axes, whose in ((target, "The target's"), (drafter, "The drafter's users'")):
            axes.set(title=pair, xlabel="The users' requests/s", ylabel=f"{whose} tokens/s")
            axes.set_ylim(bottom=0)
    return figure
