"""What the paper measured, as its appendix E describes it, and what it published."""

import csv
import functools
import itertools
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    target: str
    drafter: str
    head: str | None  # EAGLE-3
    ranks: int
    prices: tuple[float, float]  # in dollars, of a million tokens of each model
    users: int  # of the drafter in Table 2, in requests a second
    acceptance: float  # for simulated cards; it gives about Table 3's length for Standalone


PAIRS = {
    "qwen3-32b": Pair(
        "Qwen/Qwen3-32B", "Qwen/Qwen3-0.6B", "AngelSlim/Qwen3-32B_eagle3", 1, (3, 0.45), 8, 0.84
    ),
    "r1-32b": Pair(
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B",
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
        None,
        1,
        (0.9, 0),
        8,
        0.91,
    ),
    "qwen3-235b": Pair(
        "Qwen/Qwen3-235B-A22B",
        "Qwen/Qwen3-0.6B",
        "lmsys/Qwen3-235B-A22B-EAGLE3",
        8,
        (3, 0.45),
        4,
        0.84,
    ),
}
ONE_GPU, EIGHT_GPUS = ("qwen3-32b", "r1-32b"), ("qwen3-235b",)
MATHS = ("gsm8k", "math500", "minerva")
DATASETS = (*MATHS, "sharegpt", "longbench")
LEADS = {"longbench_v2": 0.19, "mrcr": 0.12, "sharegpt": 0.14}  # SPECTRE's, in Figure 4
BASELINES = ("plain", "eagle3", "pearl", "minedraft", "standalone")
OURS = ("hybrid", "auto")  # the paper's SPECTRE, and minispec's default
METHODS = (*BASELINES, *OURS)
BUT_MINEDRAFT = tuple(method for method in METHODS if method != "minedraft")
SMALL, LARGE = (1, 16), (32, 64, 128)  # batches
USERS = (0, 1, 2, 4, 8)  # in Figure 5, the requests a second of the drafter's own


class Cell(NamedTuple):
    """One measurement."""

    pair: str
    dataset: str
    batch: int
    method: str
    temperature: float = 0
    users: float = 0


def grid(*choices: tuple[object, ...]) -> list[Cell]:
    return list(map(Cell._make, itertools.product(*choices)))


def table2_cells(pair: str, method: str) -> tuple[Cell, Cell | None]:
    """Those that give the target's speed and the drafter's. PEARL's drafter has no users."""
    quiet = Cell(pair, "sharegpt", 128, method)
    busy = quiet._replace(users=PAIRS[pair].users)
    if method in OURS:
        return busy, busy
    return quiet, None if method == "pearl" else busy._replace(method="plain")


PARTS = {
    "table1": grid(ONE_GPU, DATASETS, LARGE, METHODS, (0,), (0,)),
    "table2": [
        cell
        for pair, method in itertools.product(PAIRS, BUT_MINEDRAFT)
        for cell in table2_cells(pair, method)
        if cell
    ],
    "table3": grid(ONE_GPU, DATASETS, LARGE, BUT_MINEDRAFT, (0,), (0,)),
    "table4": grid(ONE_GPU, DATASETS, SMALL, METHODS, (0,), (0,)),
    "table5": grid(ONE_GPU, DATASETS, SMALL + LARGE, BUT_MINEDRAFT, (0.6,), (0,)),
    "figure4": grid(EIGHT_GPUS, tuple(LEADS), (128,), BUT_MINEDRAFT, (0,), (0,)),
    "figure5": grid(ONE_GPU, ("sharegpt",), (128,), ("plain", *OURS), (0,), USERS),
}


def is_quick(cell: Cell) -> bool:
    """Quick mode has some cells of every part."""
    return (
        cell.pair != "r1-32b"
        and cell.dataset in ("gsm8k", "sharegpt")
        and cell.users in (0, PAIRS[cell.pair].users)
        and (not cell.temperature or cell.batch in (1, 32, 128))
    )


def published(figure: str, cell: Cell) -> float | None:
    """`figure` is tokens_per_s, benefit, or accepted_length, which is a mean over batches."""
    batch = "" if figure == "accepted_length" else str(cell.batch)
    line = _published().get((figure, cell.pair, f"{cell.temperature:g}", batch, cell.method), {})
    return float(line[cell.dataset]) if line.get(cell.dataset) else None


@functools.cache
def _published() -> dict[tuple[str, ...], dict[str, str]]:
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        return {tuple(line.values())[:5]: line for line in csv.DictReader(file)}
