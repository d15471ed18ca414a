"""Writes a benchmark's rows as `results.json` and as a table."""

import contextlib
import datetime
import importlib.metadata
import itertools
import json
import operator
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from minispec.api.errors import ConfigError
from minispec.bench.loads import Load
from minispec.bench.text import markdown

VERSION = 1
RESULTS = "results.json"
TABLES = "results.md"
PICTURES = ("timeline-*", "throughput", "latency", "acceptance")
PROBE_BYTES = 2**16  # about as much as the results of a large run

Row = dict[str, Any]


def record(progress: Iterable[list[Row]], folder: Path, settings: dict[str, Any]) -> list[Row]:
    """Save the rows each time that they grow, so that an interrupted run keeps what it finished."""
    path, rows = folder / RESULTS, []
    head = {"version": VERSION, "settings": settings, "environment": environment()}
    try:
        for rows in progress:
            _save_or_print({**head, "runs": rows}, path)
    except BaseException:
        if rows:
            with contextlib.suppress(ConfigError):  # it would hide why the run ended
                _show_tables(rows, folder)
        raise
    _show_tables(rows, folder)
    _print(f"\nSaved in {path}")
    return rows


def _save_or_print(results: dict[str, Any], path: Path) -> None:
    try:
        _save(json.dumps(results, indent=1), path)
    except ConfigError as error:
        _print(json.dumps(results))
        raise ConfigError(f"{error}; the results so far are on standard output") from None


def _show_tables(rows: Sequence[Row], folder: Path) -> None:
    text = table(rows, COLUMNS)
    if len({row.get("dataset") for row in rows}) > 1:
        text = table(rows, {"data set": operator.itemgetter("dataset"), **COLUMNS})
        text += f"\n\n{side_by_side(rows)}"
    if any(row.get("categories") for row in rows):
        text += f"\n\n{by_category(rows)}"
    try:
        _save(text + "\n", folder / TABLES)
    finally:
        _print(text)


def _save(text: str, path: Path) -> None:
    """A failure leaves the file as it was."""
    with writing(path), _partial(path) as partial:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)


def _print(text: str) -> None:
    with writing("standard output"):
        print(text, flush=True)


@contextlib.contextmanager
def _partial(path: Path) -> Iterator[Path]:
    partial = path.with_suffix(".part")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(destination: str | Path) -> Iterator[None]:
    """Turns a failure to write into one line with its cause."""
    try:
        yield
    except BrokenPipeError:  # the reader has seen enough
        raise
    except OSError as error:
        raise ConfigError(f"cannot write to {destination}: {error.strerror or error}") from None


def is_simulated(folder: Path) -> bool:
    """Whether the folder holds the results of a simulated run. Older traces do not say so."""
    try:
        return any(row["simulated"] for row in json.loads((folder / RESULTS).read_bytes())["runs"])
    except (OSError, ValueError, KeyError, TypeError):  # no results, or none with that key
        return False


def prepare_folder(name: str) -> Path:
    """Check that it takes results, and move the earlier ones to a numbered subfolder."""
    folder = Path(name).absolute()
    with writing(name):
        folder.mkdir(parents=True, exist_ok=True)
        with _partial(folder / RESULTS) as probe:
            probe.write_bytes(bytes(PROBE_BYTES))
        patterns = (
            RESULTS,
            TABLES,
            "trace-*.jsonl",
            *(f"{name}.{suffix}" for name in PICTURES for suffix in ("png", "pdf")),
        )
        if earlier := [path for pattern in patterns for path in folder.glob(pattern)]:
            names = (folder / f"earlier-{number}" for number in itertools.count(1))
            (archive := next(name for name in names if not name.exists())).mkdir()
            for path in earlier:
                path.rename(archive / path.name)
            print(f"Moved the earlier results to {archive}", file=sys.stderr)
    return folder.resolve()


def environment() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu = dict(re.findall(r"^(model name|cpu family|model|cpu MHz)\s*: (.*)$", cpuinfo, re.M))
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {name: installed.get(name) for name in ("minispec", "torch", "transformers")}
        | {"python": platform.python_version()},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu or {"model name": platform.processor()},
        "cores": psutil.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
    }


def _spread(row: Row) -> str:
    values = row["decode_tokens_per_s_repeats"]
    return f"{min(values):.2f}–{max(values):.2f}"


def _seconds(row: Row, name: str, *percentiles: str) -> str | None:
    return " / ".join(f"{row[name][p]:.3g}" for p in percentiles) if row[name] else None


def _accepted_by_position(row: Row) -> str | None:
    pairs = zip(
        row.get("accepted_by_position", ()), row.get("drafted_by_position", ()), strict=True
    )
    return " ".join(f"{accepted / drafted:.2f}" for accepted, drafted in pairs) or None


def _rate(row: Row, name: str) -> str | None:
    return f"{row[name]:g}" if row.get(name) else None


# What tells the rows of one data set apart, and how they were made.
HEADS: dict[str, Callable[[Row], Any]] = {
    "concurrency": lambda row: row["concurrency"],
    "requests/s": lambda row: _rate(row, "request_rate"),
    "drafter requests/s": lambda row: _rate(row, "drafter_request_rate"),
    "method": lambda row: row["method"],
    "passes": lambda row: "simulated" if row.get("simulated") else None,
    "synthetic acceptance": lambda row: row.get("synthetic_acceptance"),
}
COLUMNS: dict[str, Callable[[Row], Any]] = {
    **{title: HEADS[title] for title in ("method", "passes")},
    **HEADS,
    "devices": lambda row: "+".join(map(str, row["devices"].values())) or None,
    "tokens a pass": lambda row: row.get("tokens_per_pass"),
    "drafted share": lambda row: row.get("drafted_share"),
    "output tok/s": lambda row: row["output_tokens_per_s"],
    "decode tok/s": lambda row: row["decode_tokens_per_s"],
    "range": _spread,
    "speed-up (output)": lambda row: row["output_speedup"],
    "speed-up (decode)": lambda row: row["decode_speedup"],
    "first token s": lambda row: _seconds(row, "time_to_first_token_s", "p50"),
    "s/token p50 / p99": lambda row: _seconds(row, "time_per_token_s", "p50", "p99"),
    "accepted length": lambda row: row["accepted_length"],
    "accepted by position": _accepted_by_position,
    "rollbacks": lambda row: row["rollback_ratio"],
    "drafter tok/s": lambda row: row["drafter_tokens_per_s"] or None,
    "drafter request s p50 / max": lambda row: _seconds(row, "drafter_request_s", "p50", "max"),
    "benefit": lambda row: f"{row['benefit']:.3g}" if "benefit" in row else None,
    "same text": lambda row: (
        row["same_as_plain"] is not None and f"{row['same_as_plain']:.0%}" or None
    ),
}


def load_of(row: Row) -> Load:
    return Load(*map(row.get, Load._fields))


def side_by_side(rows: Sequence[Row]) -> str:
    """As the paper's Table 1: a line for each load and method, and columns for each data set."""
    lines: dict[tuple[Load, str], Row] = {}
    for row in rows:  # an interrupted run leaves the last data set with gaps
        head = {title: read(row) for title, read in HEADS.items()}
        line = lines.setdefault((load_of(row), row["method"]), head)
        line[f"{row['dataset']} tokens a pass"] = row.get("tokens_per_pass")
        line[f"{row['dataset']} tok/s"] = row["output_tokens_per_s"]
        line[f"{row['dataset']} speed-up"] = times(row["output_speedup"])
    return ragged_table(list(lines.values()))


def by_category(rows: Sequence[Row]) -> str:
    """A line for each category of each row."""
    several = len({row.get("dataset") for row in rows}) > 1
    lines = [
        {"data set": row["dataset"] if several else None, "category": category}
        | {title: read(row) for title, read in HEADS.items()}
        | {"tokens a pass": own["tokens_per_pass"], "drafted share": own["drafted_share"]}
        | {"decode tok/s": own["decode_tokens_per_s"], "speed-up": times(own["decode_speedup"])}
        for row in rows
        for category, own in row["categories"].items()
    ]
    places = {key: i for i, key in enumerate(dict.fromkeys(map(_place, lines)))}
    return table(sorted(lines, key=lambda line: places[_place(line)]))


_place = operator.itemgetter("data set", "category")


def times(speedup: float | None) -> str | None:
    return None if speedup is None else f"{speedup:.2f}×"


def ragged_table(lines: Sequence[Row]) -> str:
    """With a column for each key that any line has."""
    titles = dict.fromkeys(title for line in lines for title in line)
    return table([titles | line for line in lines])


def table(rows: Sequence[Row], columns: dict[str, Callable[[Row], Any]] | None = None) -> str:
    """Markdown, without the columns that are empty throughout. By default, one for each key."""
    columns = columns or {key: operator.itemgetter(key) for key in rows[0]}
    lines: list[list[str]] = [[] for _ in range(len(rows) + 2)]
    for title, read in columns.items():
        values = [read(row) for row in rows]
        if any(value is not None for value in values):
            head, *cells = map(_cell, (title, *values))
            width = max(map(len, (head, *cells)))
            for line, cell in zip(lines, (head, "-" * width, *cells), strict=True):
                line.append(cell.ljust(width))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    return "" if value is None else markdown(str(value))
