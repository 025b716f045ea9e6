"""Scores as the tables and curves of docs/algorithms.md."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from doc_tables import markdown
from rlkit.experiment.training import find_algorithm
from rlkit.policy.registry import ANY_ACTION
from scores.catalogue import FROM_DATASETS, PAPERS, PUBLISHED, Row
from scores.results import read

CURVE_POINTS = 25


def description(algorithm: str) -> list[str]:
    """The cells that say what an algorithm declares, and the conformance suite checks."""
    cls = find_algorithm(algorithm)
    supports = cls.supports
    actions = "any" if supports.actions == ANY_ACTION else ", ".join(supports.actions)
    flags = ["yes" if flag else "no" for flag in (supports.masks, supports.memory, cls.has_actor)]
    return [PAPERS[algorithm], actions, *flags]


def _short(steps: int) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 1e6 else f"{steps / 1000:.0f}k"


def _keywords(row: Row) -> list[str]:
    return [f"`{key}={value}`" for key, value in row.keywords.items()]


def _line(row: Row, runs: dict[str, Any]) -> list[str]:
    scores = [each["score"] for each in runs.values()]
    steps = max((each.get("steps", row.steps) for each in runs.values()), default=row.steps)
    verdict = "not run"
    if scores:
        median = statistics.median(scores)
        short = row.target is not None and median < row.target
        verdict = f"**{median:z.0f}**" + (" (control)" if row.control else " (short)" * short)
        verdict += f" ({len(scores)} of {row.seeds} seeds)" * (len(scores) < row.seeds)
    label = ", ".join([f"`{row.algorithm}`", *_keywords(row)])
    cells = [label, *description(row.algorithm), row.env, _short(steps)]
    target = "" if row.target is None else f"{row.target:g}"
    seconds = [each["seconds"] for each in runs.values() if "seconds" in each]
    time = f"{statistics.median(seconds):,.0f}" if seconds else ""
    return [*cells, target, verdict, ", ".join(f"{score:z.0f}" for score in scores), time]


def table(rows: Sequence[Row], results: Path) -> str:
    """Every algorithm. The results of those that learn from a dataset are beside `results`."""
    head = ["Name", "Paper", "Actions", "Masks", "Memory", "Captured"]
    head += ["Task", "Steps", "Target", "Median score", "Each seed", "CPU seconds"]
    lines = [_line(row, read(row, results)["runs"]) for row in rows]
    for algorithm, dataset in FROM_DATASETS.items():
        result = read(Row(algorithm, dataset, 0, None), results.with_name("offline"))
        steps = result["settings"]["steps"] if result["settings"] else 0
        lines.append(_line(Row(algorithm, f"dataset {dataset}", steps, None, 3), result["runs"]))
    return markdown(head, lines)


def mujoco_table(rows: Sequence[Row], results: Path) -> str:
    """PPO beside the published figures, each measured in its source's way."""
    lines = []
    for row in (row for row in rows if row.algorithm == "ppo" and row.env in PUBLISHED):
        runs = read(row, results)["runs"].values()
        final, training, best = (
            _spread([each[key] for each in runs]) for key in ("score", "training", "best")
        )
        cleanrl, tianshou = ("{} ± {}".format(*pair) if pair else "" for pair in PUBLISHED[row.env])
        task = ", ".join([row.env.removeprefix("envpool:"), *_keywords(row)])
        lines.append([task, str(len(runs)), final, training, cleanrl, best, tianshou])
    head = ["Task", "Seeds", "Final evaluation", "Final training", "CleanRL's"]
    return markdown([*head, "Best evaluation", "Tianshou's"], lines)


def _spread(values: Sequence[float]) -> str:
    if not values:
        return "not run"
    return f"{statistics.mean(values):.0f} ± {statistics.pstdev(values):.0f}"


def curves(rows: Sequence[Row], results: Path) -> str:
    """An SVG with one panel for each row that has results, and one line for each seed."""
    panels = []
    for row in rows:
        lines = [each["curve"] for each in read(row, results)["runs"].values()]
        values = [y for line in (*lines, [row.target]) for y in line if y is not None]
        low, high = min(values, default=0), max(values, default=0)
        if low == high:
            continue
        left, top = len(panels) % 3 * 280 + 50, len(panels) // 3 * 170 + 30
        extras = [value for value in row.keywords.values() if isinstance(value, str)]
        title = ", ".join([row.algorithm, row.env, *extras])
        parts = [
            f'<g transform="translate({left},{top})">',
            '<rect width="210" height="110" fill="none" stroke="#999"/>',
            f'<text y="-8">{title}</text>',
            f'<g text-anchor="end"><text x="-4" y="8">{high:.0f}</text>',
            f'<text x="-4" y="110">{low:.0f}</text>',
            f'<text x="210" y="124">{_short(row.steps)} steps</text></g>',
        ]
        for line in lines:
            points = " ".join(
                f"{210 * x / CURVE_POINTS:.0f},{110 * (high - y) / (high - low):.0f}"
                for x, y in enumerate(line, 1)
                if y is not None
            )
            parts.append(f'<polyline points="{points}" fill="none" stroke="#2166ac99"/>')
        panels.append("".join(parts) + "</g>")
    size = f'width="840" height="{-(-len(panels) // 3) * 170}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *panels, "</svg>\n"])
