"""From the figures of a row to rates, and to ratios with their spread."""

from statistics import median
from typing import NamedTuple

from timing.results import Figures
from timing.workloads import FASTEST, PEERS, Workload


class Ratio(NamedTuple):
    middle: float
    low: float
    high: float
    rival: str
    in_turns: bool

    def __str__(self) -> str:
        return f"{self.middle:.3g} ({self.low:.3g}–{self.high:.3g}){'' if self.in_turns else '†'}"


def _rates(figures: Figures, entrant: str) -> list[float]:
    return [stretch["work"] / stretch["seconds"] for stretch in figures[entrant]["rounds"]]


def rate(figures: Figures, entrant: str) -> float:
    return median(_rates(figures, entrant))


def ratio(figures: Figures, entrant: str, *rivals: str) -> Ratio | None:
    """The entrant's speed over the fastest rival's, or None if any of them was not timed."""
    if any(name not in figures for name in (entrant, *rivals)):
        return None
    rival = max(rivals, key=lambda name: rate(figures, name))
    ours, theirs = _rates(figures, entrant), _rates(figures, rival)
    in_turns = figures[entrant]["taken"] == figures[rival]["taken"]
    if not in_turns:
        theirs = [median(theirs)] * len(ours)
    each = [a / b for a, b in zip(ours, theirs, strict=True)]
    return Ratio(median(each), min(each), max(each), rival, in_turns)


def against(
    workload: Workload, figures: Figures, name: str, entrant: str = "rlkit"
) -> Ratio | None:
    """`name` is an entrant, or `FASTEST`."""
    peers = [peer for peer in (*PEERS, "rejax") if peer in workload.others]
    return ratio(figures, entrant, *(peers if name == FASTEST else [name]))
