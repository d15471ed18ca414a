"""The paper's tables in Markdown, with each measured figure beside the published one."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from minispec.bench.paper.cells import (
    BASELINES,
    BUT_MINEDRAFT,
    LARGE,
    LEADS,
    OURS,
    PAIRS,
    Cell,
    published,
    table2_cells,
)
from minispec.bench.report import Row, ragged_table


class Tables:
    """Each of its parts takes the cells that were asked for."""

    def __init__(self, rows: Mapping[Cell, Row], reasons: Mapping[Cell, str]) -> None:
        self.rows, self._reasons = rows, reasons
        self.notes: list[str] = []  # why cells are missing, in the order of their numbers

    def speed(self, cell: Cell) -> float | None:
        return self.rows[cell]["output_tokens_per_s"] if cell in self.rows else None

    def speeds(self, cells: Sequence[Cell]) -> str:
        """Tables 1, 4 and 5."""

        def text(cell: Cell) -> str:
            ours = self._missing([cell])
            if not ours:
                gain = self.rows[cell]["tokens_per_pass"] or 1
                ours = f"{gain:.2f}, {_with_speedup(self.speed, cell)}"
            return _beside(ours, _with_speedup(lambda c: published("tokens_per_s", c), cell))

        return _by_dataset(cells, text)

    def benefits(self, cells: Sequence[Cell]) -> str:
        lines = []
        for name in dict.fromkeys(cell.pair for cell in cells):
            pair, line = PAIRS[name], {"pair": name}
            for method in BUT_MINEDRAFT:
                target, drafter = table2_cells(name, method)
                if not (ours := self._missing(filter(None, (target, drafter)))):
                    revenue = pair.prices[0] * self.rows[target]["output_tokens_per_s"]
                    if drafter:
                        revenue += pair.prices[1] * self.rows[drafter]["drafter_tokens_per_s"]
                    ours = f"{revenue / 1000 / (pair.ranks + 1):.2f}"
                line[method] = _beside(ours, _decimals(published("benefit", target)))
            lines.append(line)
        return ragged_table(lines)

    def lengths(self, cells: Sequence[Cell]) -> str:
        def text(cell: Cell) -> str:
            batches = [cell._replace(batch=batch) for batch in LARGE]
            ours = self._missing(batches) or ", ".join(
                f"{statistics.mean(self.rows[each][key] or 1 for each in batches):.2f}"
                for key in ("tokens_per_pass", "accepted_length")
            )
            return _beside(ours, _decimals(published("accepted_length", cell)))

        return _by_dataset([cell for cell in cells if cell.batch == LARGE[0]], text, batch=False)

    def leads(self, cells: Sequence[Cell]) -> str:
        """Figure 4, of which the paper gives only SPECTRE's lead in numbers."""

        def text(cell: Cell) -> str:
            ours = self._missing([cell]) or _with_speedup(self.speed, cell) or ""
            best = max(self.speed(cell._replace(method=method)) or 0 for method in BASELINES)
            if cell.method in OURS and best and (speed := self.speed(cell)):
                ours += f", {speed / best - 1:+.0%}"
            return _beside(ours, f"{LEADS[cell.dataset]:+.0%}" if cell.method == "hybrid" else None)

        return _by_dataset(cells, text, batch=False)

    def traffic(self, cells: Sequence[Cell]) -> str:
        """Figure 5."""
        lines = []
        for cell in cells:
            line: Row = {"pair": cell.pair, "method": cell.method, "users' requests/s": cell.users}
            line["target tokens/s"] = self._missing([cell]) or f"{self.speed(cell):,.0f}"
            if cell.users and (row := self.rows.get(cell)):
                if quiet := self.speed(cell._replace(users=0)):
                    share = f"{row['output_tokens_per_s'] / quiet:.1%}"
                    line["kept"] = _beside(share, "over 98%" if cell.method == "hybrid" else None)
                line["users' tokens/s"] = f"{row['drafter_tokens_per_s']:,.0f}"
                line["a user's request, s"] = (row["drafter_request_s"] or {}).get("p50")
            lines.append(line)
        return ragged_table(lines)

    def _missing(self, cells: Iterable[Cell]) -> str | None:
        """The number of the note that says why."""
        for cell in cells:
            if cell not in self.rows:
                reason = self._reasons.get(cell, "Not measured.")
                if reason not in self.notes:
                    self.notes.append(reason)
                return f"note {self.notes.index(reason) + 1}"
        return None


def _by_dataset(cells: Sequence[Cell], text: Callable[[Cell], str], batch: bool = True) -> str:
    lines: dict[Cell, Row] = {}
    for _, of_pair in itertools.groupby(cells, lambda cell: cell.pair):
        for cell in sorted(of_pair, key=lambda cell: cell.batch):
            head = {"pair": cell.pair, "batch": cell.batch if batch else None}
            line = lines.setdefault(cell._replace(dataset=""), head | {"method": cell.method})
            line[cell.dataset] = text(cell)
    return ragged_table(list(lines.values()))


def _with_speedup(speed: Callable[[Cell], float | None], cell: Cell) -> str | None:
    own, plain = speed(cell), speed(cell._replace(method="plain"))
    if own is None:
        return None
    return f"{own:,.0f}, {own / plain:.2f}×" if plain and cell.method != "plain" else f"{own:,.0f}"


def _decimals(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f}"


def _beside(ours: str, theirs: str | None) -> str:
    return f"{ours} ({theirs})" if theirs else ours
