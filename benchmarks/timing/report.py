"""Results as a Markdown table, with each target and whether it is met."""

from collections.abc import Iterable
from statistics import median
from typing import Any

from timing.measure import Figures
from timing.workloads import FASTEST, NAMES, PEERS, VARIANTS, WORKLOADS, Target, Workload

_LEGEND = (
    "Env steps per second, unless a unit is given. A ratio is rlkit's speed over the other's: the "
    "median of the rounds, then the lowest and the highest."
)
_APART = "† The two were timed in different runs, not in turns."


def table(results: dict[str, Any], rows: Iterable[str]) -> str:
    rows = [row for row in rows if row in results]
    header = ["Workload", "rlkit", *(NAMES[peer] for peer in PEERS), "First step", "Goal"]
    lines = [header, ["---", *["---:"] * (1 + len(PEERS)), "---", "---"]]
    for row in rows:
        workload, figures = WORKLOADS[row], results[row]["entrants"]
        for entrant in ("rlkit", *(variant for variant in VARIANTS if variant in figures)):
            is_variant = entrant in VARIANTS
            goal = () if is_variant else workload.goal
            lines.append(
                [
                    f"`{row}`" + (f", {NAMES[entrant]}" if is_variant else ""),
                    *(_speed(workload, figures, name) for name in (entrant, *PEERS)),
                    "; ".join(_verdict(workload, figures, entrant, t) for t in workload.first_step),
                    "; ".join(_verdict(workload, figures, entrant, t) for t in goal),
                ]
            )
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    machines = dict.fromkeys(_machine(results[row]["machine"]) for row in rows)
    versions = {
        f"{name} {version}"
        for row in rows
        for figures in results[row]["entrants"].values()
        for name, version in figures["versions"].items()
    }
    notes = [_LEGEND, *[_APART] * ("†" in text), *machines, ", ".join(sorted(versions)) + "."]
    notes += [
        f"`{row}`, {NAMES[entrant]}: {figures['note']}."
        for row in rows
        for entrant, figures in results[row]["entrants"].items()
        if figures["note"]
    ]
    return f"{text}\n\n" + "\n".join(f"- {note}" for note in notes)


def _rates(figures: Figures, entrant: str) -> list[float]:
    return [stretch["work"] / stretch["seconds"] for stretch in figures[entrant]["rounds"]]


def _speed(workload: Workload, figures: Figures, entrant: str) -> str:
    if entrant not in figures:
        return ""
    rate = median(_rates(figures, entrant))
    if workload.startup:
        return f"{1 / rate:.1f} s"
    return f"{rate:,.0f}" if workload.chunk else f"{1e6 / rate:,.1f} µs"


def _verdict(workload: Workload, figures: Figures, entrant: str, target: Target) -> str:
    wanted = f"{target.ratio:g} × {NAMES[target.against]}"
    rivals = [target.against]
    if target.against == FASTEST:
        rivals = [peer for peer in PEERS if peer in workload.others]
    if any(name not in figures for name in (entrant, *rivals)):
        return f"{wanted}: not measured"
    rival = max(rivals, key=lambda name: median(_rates(figures, name)))
    ours, theirs = _rates(figures, entrant), _rates(figures, rival)
    in_turns = figures[entrant]["taken"] == figures[rival]["taken"]
    if not in_turns:
        theirs = [median(theirs)] * len(ours)
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    middle = median(ratios)
    return (
        f"{wanted}: {'met' if middle >= target.ratio else '**missed**'}, "
        f"{middle:.3g} ({min(ratios):.3g}–{max(ratios):.3g}){'' if in_turns else '†'}"
    )


def _machine(machine: dict[str, Any]) -> str:
    return ("{cpu} ({0}), {cores} cores, {memory_gib} GiB, {system}, Python {python}.").format(
        ", ".join(machine["vectors"]), **machine
    )
