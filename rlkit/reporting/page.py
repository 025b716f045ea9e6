"""A report as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from html import escape
from typing import Any

from rlkit.reporting import figures, tables
from rlkit.reporting.methods import Method, as_text, differing
from rlkit.reporting.runs import INTERVALS, LOGGED

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1000px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { border-bottom: 1px solid #ccc; margin-top: 1.8em }
.figures { display: flex; flex-wrap: wrap; gap: 1em; align-items: flex-start }
img { max-width: 100% }
.table { overflow-x: auto; margin: .8em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .8em; border-bottom: 1px solid #e4e4e4; text-align: left }
.number { text-align: right; white-space: nowrap }
.legend { color: #555; font-size: 90% }
.notes { background: #fff6e0; padding: .6em 2em }
summary { cursor: pointer; margin: .5em 0 }
</style>"""
_SCORES = {
    "evaluation": "the mean {} in the evaluation of its final weights",
    "training": "the mean {} of its last 100 training episodes",
}
_HEADINGS = {"iqm": "IQM", "low": "95% low", "high": "95% high"}
_MOST_PAIRS_DRAWN = 15


def render(methods: Sequence[Method], notes: Sequence[str]) -> str:
    envs = tables.by_env(methods)
    count = sum(len(method.runs) for method in methods)
    parts = [
        _HEAD,
        f"<title>{escape(', '.join(envs))}: rlkit report</title>",
        f"<h1>Report on {count} run{'s' * (count > 1)}</h1>",
        _legend(
            "Lines and black marks are the interquartile mean (IQM) over seeds; shading is its 95% "
            "bootstrap interval, given three runs or more. Thin lines and dots are single runs. "
            "With fewer than about ten runs, such intervals tend to be too narrow."
        ),
    ]
    if notes:
        parts += ['<ul class="notes">', *(f"<li>{escape(note)}</li>" for note in notes), "</ul>"]
    if overall := [row for row in tables.comparisons(methods) if row["env"] == tables.ALL_ENVS]:
        legend = _legend("The mean probability of improvement.")
        parts += ["<h2>All envs</h2>", legend, _table(overall)]
    for env, members in envs.items():
        parts += [f"<h2>{escape(env)}</h2>", *_section(members, methods)]
    return "\n".join([*parts, "</html>\n"])


def _section(members: Sequence[Method], everyone: Sequence[Method]) -> list[str]:
    def images(*names: str) -> str:
        tags = [_image(n, drawn) for n in names if (drawn := figures.draw(n, members, everyone))]
        return f'<div class="figures">{"".join(tags)}</div>' if tags else ""

    pairs = tables.comparisons(members)
    score = _SCORES[members[0].score].format(members[0].metric)
    means = f"Training returns are means of the episodes that ended in each {INTERVALS}th of a run."
    parts = [
        "<h3>Learning curves</h3>",
        _legend(means),
        images("steps", "seconds", "evaluation"),
        "<h3>Final scores</h3>",
        _legend(f"A run's score is {score}. Steps and seconds are medians."),
        images("scores", *["comparisons"] * (len(pairs) <= _MOST_PAIRS_DRAWN)),
        _table(tables.scores(members), "score", "metric"),
    ]
    if pairs:
        said = "The probability that a run of the method beats a run of the other; ties count half."
        parts += [_legend(said), _table(pairs)]
    parts += [f"<h3>{key.title()}</h3>\n{drawn}" for key in LOGGED if (drawn := images(key))]
    parts.append("<h3>Settings</h3>")
    firsts = [method.runs[0] for method in members]
    if keys := differing(firsts):
        rows = [[key, *(as_text(run.settings.get(key, "")) for run in firsts)] for key in keys]
        parts.append(_grid(["differs", *(method.name for method in members)], rows))
    shared = [[key, as_text(value)] for key, value in firsts[0].settings.items() if key not in keys]
    return [
        *parts,
        "<details><summary>Shared settings</summary>",
        f"{_grid(['setting', 'value'], shared)}</details>",
        f"<details><summary>Runs</summary>{_table(tables.runs(members))}</details>",
    ]


def _image(name: str, figure: Any) -> str:
    data = base64.b64encode(figures.encode(figure, "svg")).decode()
    return f'<img alt="Figure: {name}" src="data:image/svg+xml;base64,{data}">'


def _legend(text: str) -> str:
    return f'<p class="legend">{escape(text)}</p>'


def _table(rows: tables.Rows, *hidden: str) -> str:
    keys = [key for key in rows[0] if key not in ("env", *hidden)]
    cells = [[str(row[key]) if key == "seed" else row[key] for key in keys] for row in rows]
    return _grid([_HEADINGS.get(key, key.replace("_", " ")) for key in keys], cells)


def _grid(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    is_text = (all(isinstance(row[i], str) for row in rows) for i in range(len(headings)))
    sides = ["" if each else ' class="number"' for each in is_text]

    def line(tag: str, cells: Sequence[Any]) -> str:
        pairs = zip(sides, map(tables.shown, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{side}>{escape(text)}</{tag}>' for side, text in pairs)}</tr>"

    body = "\n".join([line("th", headings), *(line("td", row) for row in rows)])
    return f'<div class="table"><table>{body}</table></div>'
