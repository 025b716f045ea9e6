"""Draws a report's figures, leaving matplotlib's global state alone."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlkit.extras import require
from rlkit.reporting import tables
from rlkit.reporting.methods import AXES, Method
from rlkit.reporting.runs import LOGGED

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", ":", "-.")
_STYLE = {
    "text.parse_math": False,  # names are text, dollar signs included
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "rlkit",
}

Styles = dict[str, dict[str, str]]


def draw(name: str, methods: Sequence[Method], everyone: Sequence[Method]) -> Any:
    """None if there is nothing to show. A method has one colour throughout a report."""
    names = dict.fromkeys(method.name for method in everyone)
    styles = {
        each: {"color": _COLOURS[i % len(_COLOURS)], "ls": _DASHES[i // len(_COLOURS) % 4]}
        for i, each in enumerate(names)
    }
    with _matplotlib().rc_context(_STYLE):
        return FIGURES[name](methods, styles)


def encode(figure: Any, kind: str) -> bytes:
    data = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with _matplotlib().rc_context(_STYLE), warnings.catch_warnings():
        if kind == "svg":  # whose text the reader's own fonts draw
            warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(data, format=kind, dpi=200, metadata=undated)
    return data.getvalue()


def _learning(axis: str, kind: str | None, methods: Sequence[Method], styles: Styles) -> Any:
    panels = []
    for env, members in tables.by_env(methods).items():
        trains = all("training" in run.curves for method in members for run in method.runs)
        name = kind or ("training" if trains else "evaluation")
        lengths = [len(run.curves.get(name, ())) for method in members for run in method.runs]
        if max(lengths) > (1 if kind else 0) and (kind is None or trains):
            panels.append((env, f"{name} return", name, members))
    return _curves(panels, axis, styles, (4.8, 3.4))


def _logged(key: str, methods: Sequence[Method], styles: Styles) -> Any:
    panels = []
    for env, members in (envs := tables.by_env(methods)).items():
        for name in dict.fromkeys(name for method in members for name in method.runs[0].curves):
            if name.startswith((f"{key}/", "evaluation/") if key == "metrics" else f"{key}/"):
                title = name.removeprefix(f"{key}/")
                panels.append((f"{env}: {title}" if len(envs) > 1 else title, "", name, members))
    return _curves(panels, "steps", styles, (3.2, 2.2))


def _curves(panels: Sequence[Any], axis: str, styles: Styles, size: tuple[float, float]) -> Any:
    if not panels:
        return None
    shown = dict.fromkeys(method.name for *_, members in panels for method in members)
    width = size[0] * min(len(panels), 3)
    longest = max(len(line) for name in shown for line in _text(name).split("\n"))
    columns = max(1, min(len(shown), int(width / (0.6 + 0.075 * longest))))
    lines = max(_text(name).count("\n") + 1 for name in shown)
    figure = _grid(len(panels), size, 0.2 * lines * math.ceil(len(shown) / columns))
    for axes, (title, label, name, members) in zip(figure.axes, panels, strict=True):
        for method in members:
            _plot(axes, method, name, axis, styles[method.name], shows_runs=bool(label))
        offline = {run.is_offline for method in members for run in method.runs}
        steps = "env steps" if offline == {False} else "steps (gradient steps while offline)"
        axes.set(title=_text(title), xlabel="seconds of training", ylabel=label, xlim=(0, None))
        if axis == "steps":
            axes.set_xlabel(steps)
            axes.xaxis.set_major_formatter(_matplotlib("ticker").EngFormatter(sep=""))
    handles = [_matplotlib("lines").Line2D([], [], **styles[name]) for name in shown]
    place = {"loc": "outside lower center", "ncols": columns, "frameon": False}
    legend = figure.legend(handles, ["name"] * len(shown), **place)
    for text, name in zip(legend.get_texts(), shown, strict=True):
        text.set_text(_text(name))  # only now, since a legend drops a name that starts with _
    return figure


def _plot(axes: Any, method: Method, name: str, axis: str, style: Any, shows_runs: bool) -> None:
    curve = method.curve(name, axis)
    if curve is None or (shows_runs and len(method.runs) > 1):
        for points in (run.curves[name] for run in method.runs if name in run.curves):
            x, y = points[:: 1 + len(points) // 400, [AXES.index(axis), 2]].T
            axes.plot(x, y, lw=0.5, alpha=0.35, marker="." if len(x) == 1 else None, **style)
    if curve is not None:
        x, middle, low, high = curve
        axes.plot(x, middle, lw=1.8, marker="." if len(x) < 6 else None, **style)
        if low is not None:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.18, lw=0)


def _scores(methods: Sequence[Method], styles: Styles) -> Any:
    figure = _intervals(tables.scores(methods), "iqm", "{method}", styles)
    for axes, members in zip(figure.axes, tables.by_env(methods).values(), strict=True):
        for y, method in enumerate(members):
            colour = styles[method.name]["color"]
            axes.plot(method.scores, [y] * len(method.runs), "o", ms=3, color=colour)
        axes.set_xlabel(f"final {members[0].score} {_text(members[0].metric)}")
    return figure


def _comparisons(methods: Sequence[Method], styles: Styles) -> Any:
    if not (rows := tables.comparisons(methods)):
        return None
    figure = _intervals(rows, "probability", "{method} > {against}", styles)
    for axes in figure.axes:
        axes.axvline(0.5, color="#888888", lw=0.8, ls="--")
        axes.set(xlabel="probability of improvement", xlim=(-0.03, 1.03))
    return figure


def _intervals(table: tables.Rows, key: str, label: str, styles: Styles) -> Any:
    """A panel for each env, in which each row's value under `key` is a mark in its interval."""
    envs = {row["env"]: [each for each in table if each["env"] == row["env"]] for row in table}
    figure = _grid(len(envs), (4.8, 1.1 + 0.36 * max(map(len, envs.values()))))
    for axes, (env, rows) in zip(figure.axes, envs.items(), strict=True):
        for y, row in enumerate(rows):
            if row["low"] is not None:
                shade = {"color": styles[row["method"]]["color"], "alpha": 0.3, "lw": 0}
                axes.fill_betweenx([y - 0.25, y + 0.25], row["low"], row["high"], **shade)
            axes.plot([row[key]] * 2, [y - 0.3, y + 0.3], color="black", lw=1.5)
        axes.set_yticks(range(len(rows)), [_text(label.format_map(row), 28) for row in rows])
        axes.set(title=_text(env), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(False, axis="y")
    return figure


def _grid(count: int, size: tuple[float, float], legend: float = 0.0) -> Any:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    inches = (size[0] * columns, size[1] * rows + legend)
    figure = _matplotlib("figure").Figure(inches, layout="constrained")
    for place in range(count):
        figure.add_subplot(rows, columns, place + 1)
    return figure


def _text(name: str, width: int = 48) -> str:
    """SVG can hold no control character."""
    printable = re.sub("[\x00-\x1f\ud800-\udfff]", "\ufffd", name)
    return textwrap.fill(printable, width, max_lines=3, placeholder="...")


def _matplotlib(part: str = "") -> Any:
    return require(f"matplotlib.{part}".rstrip("."), "plot", "Drawing a figure")


FIGURES: dict[str, Callable[[Sequence[Method], Styles], Any]] = {
    "steps": partial(_learning, "steps", None),
    "seconds": partial(_learning, "seconds", None),
    "evaluation": partial(_learning, "steps", "evaluation"),
    "scores": _scores,
    "comparisons": _comparisons,
    **{key: partial(_logged, key) for key in LOGGED},
}
