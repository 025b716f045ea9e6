"""`rlkit.report`: run folders become a `Report`, which gives tables, figures and files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from typing import Any

from rlkit.atomic import replace_bytes
from rlkit.checks import check_path
from rlkit.reporting import figures, methods, page, runs, tables
from rlkit.run_files import RETURN, SUCCESS_RATE, broken_limits, split_score

_IMAGES = ("png", "pdf", "svg")
_UNEQUAL_BUDGETS = 1.1

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder]


class Report:
    """What `rlkit.report` returns. A notebook shows it as the page."""

    def __init__(self, found: list[methods.Method], notes: list[str]) -> None:
        self._methods = found
        self.notes = notes
        """What a reader must know, such as which runs were left out."""

    def table(self, name: str = "scores") -> list[dict[str, Any]]:
        """The rows of "scores", "comparisons", "runs", "curves" or "settings"."""
        return tables.TABLES[_one_of("table", name, tables.TABLES)](self._methods)

    def figure(self, name: str = "steps") -> Any:
        """A matplotlib figure, such as "steps" or "scores". docs/reports.md lists them."""
        _one_of("figure", name, figures.FIGURES)
        if (figure := figures.draw(name, self._methods, self._methods)) is None:
            raise ValueError(f"These runs have nothing to show in the figure {name!r}.")
        return figure

    def save(self, path: Folder, part: str | None = None) -> None:
        """Write the page (.html), or the figure (.png, .pdf, .svg) or table (.csv) `part`."""
        path = check_path("The report's path", path)
        kind, chosen = path.suffix[1:].lower(), () if part is None else (part,)
        if kind in _IMAGES:
            data = figures.encode(self.figure(*chosen), kind)
        elif kind == "csv":
            if not (rows := self.table(*chosen)):
                raise ValueError(f"These runs have no rows for the table {part!r}.")
            data = tables.as_csv(rows)
        elif kind != "html":
            raise ValueError(f"{path} must end in .html, .csv, .{', .'.join(_IMAGES)}.")
        elif part is not None:
            raise ValueError("part has no effect on a page, which has them all.")
        else:
            data = page.render(self._methods, self.notes).encode(errors="backslashreplace")
        replace_bytes(path, data)

    def __repr__(self) -> str:
        lines = []
        for env, members in tables.by_env(self._methods).items():
            kind, metric = members[0].score, members[0].metric
            lines.append(f"{env}: final {kind} {metric}, interquartile mean [95%]")
            width = max(len(method.name) for method in members)
            for row in tables.scores(members):
                count = f"{row['runs']} run{'s' * (row['runs'] > 1)}"
                if metric != SUCCESS_RATE and row.get(SUCCESS_RATE) is not None:
                    count += f", success rate {row[SUCCESS_RATE]:.0%}"
                for key in tables.limited_costs(members):
                    if (cost := row[tables.column_of(key)]) is not None:
                        count += f", {key} {tables.shown(cost)}"
                lines.append(f"  {row['method']:<{width}}  {_estimate(row, 'iqm')}  ({count})")
            for row in tables.comparisons(members) if len(members) <= 4 else ():
                chance = _estimate(row, "probability")
                lines.append(f"  P({row['method']} > {row['against']}) = {chance}")
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        # In a frame, so that the page's style stays out of the notebook's.
        source = escape(page.render(self._methods, self.notes))
        style = "width:100%;height:700px;border:0"
        return f'<iframe sandbox srcdoc="{source}" style="{style}"></iframe>'


def report(
    folders: Folders | Mapping[str, Folders], out: Folder | None = None, *, score: str | None = None
) -> Report:
    """Compare the runs in or under some folders.

    Args:
        folders: One, several, or a dict from a method's name to its folders.
        out: A file to write, as by `Report.save`.
        score: What to compare: "return" or a metric such as "success_rate"; by default the runs'
            own `score`. It comes from the final evaluation, on envs where every run has one, and
            else from training. "evaluation" and "training" insist on one of the two.

    Raises:
        FileNotFoundError: If a folder holds no run.
        ValueError: If no run can be read, or some lack the score.
    """
    named = folders.items() if isinstance(folders, Mapping) else [(None, folders)]
    found, notes = _read(named)
    kind, metric = (score, None) if score in runs.KINDS else (None, score)
    if metric is not None:
        logged = (name for run in found for each in run.metrics.values() for name in each)
        _one_of("score", split_score(str(metric))[1], dict.fromkeys([*runs.KINDS, RETURN, *logged]))
    grouped = methods.group(found)
    for env, members in tables.by_env(grouped).items():
        notes += _set_scores(env, members, kind, metric)
    result = Report(grouped, notes)
    if out is not None:
        result.save(out)
    return result


def _set_scores(
    env: str, members: list[methods.Method], wanted_kind: str | None, wanted_metric: str | None
) -> Iterator[str]:
    """Choose what the methods on one env are compared by, and yield the notes on that."""
    everyone = [run for method in members for run in method.runs]
    own = sorted({run.own_score for run in everyone})
    metric = wanted_metric or (own[0] if len(own) == 1 else RETURN)
    if wanted_metric is None and len(own) > 1:
        yield (
            f"The runs on {env} went by different scores ({', '.join(own)}), so they are "
            "compared by return. `score` chooses another."
        )
    kind = _choose_score(everyone, wanted_kind, metric)
    unevaluated = [run for run in everyone if run.score("evaluation") is None]
    if wanted_kind is None and 0 < len(unevaluated) < len(everyone):
        yield (
            f"The scores on {env} are training {metric}s, because the log of "
            f"{unevaluated[0].path} has no evaluation of its final weights."
        )
    for method in members:
        method.score, method.metric = kind, metric
        broken = [broken_limits(run.metrics[kind], run.cost_limits) for run in method.runs]
        if keys := sorted({key for each in broken for key in each}):
            yield (
                f"{method.name} on {env} ended over its limit on {' and '.join(keys)} in "
                f"{sum(map(bool, broken))} of {len(broken)} runs. Scores take no account of that."
            )
        seeds = [run.seed for run in method.runs if run.seed is not None]
        if len(set(map(str, seeds))) < len(seeds):
            yield f"{method.name} on {env} repeats a seed, so its interval is too narrow."
    steps = [run.steps for run in everyone]
    if max(steps) > _UNEQUAL_BUDGETS * min(steps):
        yield (
            f"The runs on {env} ended after {min(steps):,} to {max(steps):,} steps, so their "
            "final scores had unequal budgets."
        )


def _read(named: Iterable[tuple[str | None, Folders]]) -> tuple[list[runs.Run], list[str]]:
    found, notes = [], []
    distinct: dict[tuple[str | None, Path], Path] = {}
    for name, given in named:
        for source in [given] if isinstance(given, str | os.PathLike) else given:
            if not (folders := list(runs.find(check_path("A folder", source)))):
                raise FileNotFoundError(f"There is no run in or under {source}: no progress.jsonl.")
            distinct |= {(name, folder.resolve()): folder for folder in folders}
    for (name, _), folder in distinct.items():
        try:
            found.append(run := runs.read(folder))
            run.method = run.method if name is None else str(name)
        except runs.LeftOut as why:
            notes.append(f"{runs.shown(folder)} was left out: {why}.")
    if not found:
        raise ValueError(" ".join(["There is no run to report on.", *notes[:3]]))
    return found, notes


def _choose_score(everyone: list[runs.Run], wanted: str | None, metric: str) -> str:
    """One kind for all, since the two are not comparable."""
    lacks = []
    for kind in runs.KINDS if wanted is None else (wanted,):
        if not (without := [run for run in everyone if run.score(kind, metric) is None]):
            return kind
        lacks.append(f"{without[0].path} has no final {kind} {metric}")
    raise ValueError(
        f"The runs cannot be compared: {' and '.join(lacks)}. A sweep and `rlkit train` evaluate "
        "each run at its end. In Python, call trainer.evaluate(log=True)."
    )


def _one_of(what: str, name: str, known: Iterable[str]) -> str:
    if name not in known:
        raise ValueError(f"There is no {what} {name!r}; there are {', '.join(known)}.")
    return name


def _estimate(row: dict[str, Any], key: str) -> str:
    ends = f" [{tables.shown(row['low'])}, {tables.shown(row['high'])}]"
    return tables.shown(row[key]) + ("" if row["low"] is None else ends)
