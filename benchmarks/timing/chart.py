"""An SVG of rlkit's speed over that of the fastest peer on the same envs, row by row."""

import math
from typing import Any

from timing.ratios import against
from timing.results import Figures
from timing.workloads import FASTEST, NAMES, ROWS, TENSOR, Workload

_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
_LEFT, _SPAN, _TOP, _LINE, _WIDTH = 140, 480, 58, 24, 760
_COLOUR = "#2166ac"


def _x(ratio: float) -> float:
    low, high = _TICKS[0], _TICKS[-1]
    return round(_LEFT + _SPAN * math.log(min(max(ratio, low), high) / low, high / low), 1)


def _row(workload: Workload, figures: Figures) -> str:
    got = against(workload, figures, FASTEST)
    start, end = sorted((_x(1), _x(got.middle)))
    parts = [
        f'<text x="{_LEFT - 10}" y="4" text-anchor="end">{workload.name}</text>',
        f'<path d="M{start} 0H{end}" stroke="{_COLOUR}" stroke-width="14"/>',
        f'<path d="M{_x(got.low)} -3v6m0 -3H{_x(got.high)}m0 -3v6" stroke="black" fill="none"/>',
    ]
    note = f"{got.middle:.3g} × {NAMES[got.rival]}"
    parts.append(f'<text x="{_LEFT + _SPAN + 16}" y="4">{note}</text>')
    return "".join(parts)


def chart(results: dict[str, Any]) -> str:
    shown = {row: each for row, each in (ROWS | TENSOR).items() if row != "collect/tensor"}
    timed = [(shown[row], results[row]["entrants"]) for row in shown if row in results]
    rows = [_row(*pair) for pair in timed if against(*pair, FASTEST)]
    bottom = _TOP + _LINE * len(rows)
    size = f'width="{_WIDTH}" height="{bottom + 24}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speed over the fastest Python peer</text>',
        '<text x="10" y="37">Bars are medians, and whiskers span the rounds. '
        "The scale is logarithmic.</text>",
    ]
    for tick in _TICKS:
        colour = "black" if tick == 1 else "#ddd"
        parts.append(
            f'<path d="M{_x(tick)} {_TOP - 10}V{bottom}" stroke="{colour}"/>'
            f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}×</text>'
        )
    for number, row in enumerate(rows):
        parts.append(f'<g transform="translate(0,{_TOP + 8 + number * _LINE})">{row}</g>')
    return "\n".join([*parts, "</svg>\n"])
