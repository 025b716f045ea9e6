"""A report's numbers as rows, and rows as CSV."""

import csv
import io
from collections.abc import Sequence
from itertools import combinations, product
from statistics import fmean, median
from typing import Any

from rlkit.reporting import statistics
from rlkit.reporting.methods import AXES, Method, as_text
from rlkit.reporting.runs import KINDS
from rlkit.run_files import RETURN, SUCCESS_RATE, broken_limits

Rows = list[dict[str, Any]]
ALL_ENVS = "all envs"
_OWN_COLUMNS = {"env", "method", "runs", "seed", "score", "metric", "steps", "seconds", "folder"}
_OWN_COLUMNS |= {"iqm", "low", "high", "mean", "min", "max"}


def by_env(methods: Sequence[Method]) -> dict[str, list[Method]]:
    return {m.env: [other for other in methods if other.env == m.env] for m in methods}


def scores(methods: Sequence[Method]) -> Rows:
    names_metric = any(method.metric != RETURN for method in methods)
    costs = limited_costs(methods)
    succeeds = any(_success_rate(method) is not None for method in methods)
    return [
        {
            "env": method.env,
            "method": method.name,
            "runs": len(method.runs),
            "score": method.score,
            **({"metric": method.metric} if names_metric else {}),
            **_named("iqm", statistics.interquartile_mean(method.scores)),
            "mean": fmean(method.scores),
            "min": min(method.scores),
            "max": max(method.scores),
            **({SUCCESS_RATE: _success_rate(method)} if succeeds else {}),
            **{column_of(key): _mean_cost(method, key) for key in costs},
            **({"runs_within_limits": _runs_within_limits(method)} if costs else {}),
            "steps": round(median(run.steps for run in method.runs)),
            "seconds": median(run.seconds for run in method.runs),
        }
        for method in methods
    ]


def column_of(metric: str) -> str:
    """A key of the info may be named like one of the tables' own columns."""
    return f"info.{metric}" if metric in _OWN_COLUMNS else metric


def _success_rate(method: Method) -> float | None:
    """If any run reports success, one that never does counts as 0."""
    rates = [run.score(method.score, SUCCESS_RATE) for run in method.runs]
    return None if set(rates) == {None} else fmean(rate or 0.0 for rate in rates)


def limited_costs(methods: Sequence[Method]) -> list[str]:
    """The keys on which any run had a limit."""
    return sorted({key for method in methods for run in method.runs for key in run.cost_limits})


def _mean_cost(method: Method, key: str) -> float | None:
    costs = [run.metrics[method.score].get(key) for run in method.runs]
    known = [cost for cost in costs if cost is not None]
    return fmean(known) if len(known) == len(costs) else None


def _runs_within_limits(method: Method) -> int | None:
    if not any(run.cost_limits for run in method.runs):
        return None
    return sum(not broken_limits(x.metrics[method.score], x.cost_limits) for x in method.runs)


def comparisons(methods: Sequence[Method]) -> Rows:
    """Each pair once: the other way round, the probability is 1 minus this one."""
    order = list(dict.fromkeys(method.name for method in methods))
    rows = []
    met: dict[tuple[str, str], list[Any]] = {}
    for env, members in by_env(methods).items():
        for one, other in combinations(sorted(members, key=lambda m: order.index(m.name)), 2):
            rows.append((env, one.name, other.name, [(one.scores, other.scores)]))
            met.setdefault((one.name, other.name), []).append((one.scores, other.scores))
    envs = len(by_env(methods))
    rows += [(ALL_ENVS, *names, pairs) for names, pairs in met.items() if len(pairs) == envs > 1]
    return [
        {"env": env, "method": one, "against": other}
        | _named("probability", statistics.mean_improvement(pairs))
        for env, one, other, pairs in rows
    ]


def runs(methods: Sequence[Method]) -> Rows:
    pairs = [(method, run) for method in methods for run in method.runs]
    names = dict.fromkeys(name for method in methods for name in (method.metric, SUCCESS_RATE))
    names |= dict.fromkeys(limited_costs(methods))
    known = [n for n in names if any(run.score(m.score, n) is not None for m, run in pairs)]
    return [
        {"env": method.env, "method": method.name, "seed": run.seed}
        | {f"{kind}_return": run.score(kind) for kind in KINDS}
        | {"steps": run.steps, "seconds": run.seconds}
        | {column_of(name): run.score(method.score, name) for name in known if name != RETURN}
        | {"folder": str(run.path)}
        for method, run in pairs
    ]


def curves(methods: Sequence[Method]) -> Rows:
    rows = []
    for method in methods:
        for name, axis in product(method.runs[0].curves, AXES):
            if (curve := method.curve(name, axis)) is not None:
                head = {"env": method.env, "method": method.name, "curve": name, "axis": axis}
                columns = [[None] * len(curve[0]) if c is None else c.tolist() for c in curve]
                for x, *estimate in zip(*columns, strict=True):
                    rows.append(head | {"x": x} | _named("iqm", estimate))
    return rows


def settings(methods: Sequence[Method]) -> Rows:
    return [
        {"env": method.env, "method": method.name, "setting": key}
        | {"value": value if type(value) in (int, float) else as_text(value)}
        for method in methods
        for key, value in method.runs[0].settings.items()
    ]


TABLES = {each.__name__: each for each in (scores, comparisons, runs, curves, settings)}


def shown(cell: Any) -> str:
    """For people to read: with three digits or more."""
    if isinstance(cell, float):
        return f"{cell:,.1f}" if abs(cell) >= 10 else f"{cell:#.3g}"
    return "-" if cell is None else f"{cell:,}" if type(cell) is int else str(cell)


def as_csv(rows: Rows) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([rows[0].keys(), *(map(_inert, row.values()) for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def _named(name: str, estimate: Sequence[float | None]) -> dict[str, Any]:
    return dict(zip((name, "low", "high"), estimate, strict=True))
