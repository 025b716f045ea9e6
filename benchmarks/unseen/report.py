"""Scores as Markdown tables, one for each split."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from doc_tables import markdown
from scores.results import read
from unseen.catalogue import LIBRARIES, SPLITS, Row
from unseen.scoring import score

OFF_POLICY = ("dqn", "sac")


class Cell(NamedTuple):
    """A row's medians over its seeds."""

    score: float
    cpu_seconds: float
    seeds: int


def cell_of(row: Row, results: Path, reference: dict[str, float]) -> Cell | None:
    if not (runs := read(row, results)["runs"].values()):
        return None
    middle = statistics.median(run["return"] for run in runs)
    seconds = statistics.median(run["cpu_seconds"] for run in runs)
    return Cell(score(middle, reference), seconds, len(runs))


def _heading(row: Row) -> str:
    """DQN and SAC share a column, since each task fits one of them."""
    algorithm = "DQN or SAC" if row.algorithm in OFF_POLICY else row.algorithm.upper()
    return f"{algorithm}: {LIBRARIES[row.library]}"


def _summary(cells: Sequence[Cell | None]) -> list[str]:
    done = [cell for cell in cells if cell]
    partial = f" ({len(done)} of {len(cells)} tasks)" * (len(done) < len(cells))
    scores = [cell.score for cell in done]
    return [
        f"**{statistics.median(scores):.2f}**{partial}",
        f"**{min(scores):.2f}**{partial}",
        f"{statistics.median(cell.cpu_seconds for cell in done):.0f}",
        " to ".join(map(str, sorted({f(cell.seeds for cell in done) for f in (min, max)}))),
    ]


def _text(column: dict[str, Cell | None], task: str) -> str:
    if task not in column:
        return ""
    return "not run" if column[task] is None else f"{column[task].score:.2f}"


def table(rows: Sequence[Row], results: Path, references: dict[str, dict[str, float]]) -> str:
    """Each task's median score over seeds. A column in which nothing was run is left out."""
    tables = []
    for split in SPLITS:
        chosen = [row for row in rows if row.task.split == split]
        columns: dict[str, dict[str, Cell | None]] = {}
        for row in chosen:
            cell = cell_of(row, results, references[row.task.name])
            columns.setdefault(_heading(row), {})[row.task.name] = cell
        columns = {head: cells for head, cells in columns.items() if any(cells.values())}
        if not columns:
            continue
        tasks = dict.fromkeys(row.task.name for row in chosen)
        lines = [[task, *(_text(cells, task) for cells in columns.values())] for task in tasks]
        labels = ["**Median**", "**Minimum**", "CPU seconds of a run", "Seeds"]
        summaries = [_summary(list(cells.values())) for cells in columns.values()]
        lines += map(list, zip(labels, *summaries, strict=True))
        tables.append(markdown([f"{split.capitalize()} task", *columns], lines))
    return "\n\n".join(tables) or f"{results} has no results for these rows."
