"""Shows a run's progress: a bar in a terminal or notebook, and a line now and then in a pipe."""

import sys
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from rlkit.run_files import SUCCESS_RATE, score_of
from rlkit.trainer.logging.record import Result, Totals

_SECONDS_BETWEEN_LINES = 10.0
_MOST_POLICIES = 4
"""The returns of more would not fit on the line."""
_STYLE: dict[str, Any] = {"unit": " steps", "unit_scale": True}


class Progress:
    def __init__(self, totals: Totals, steps: int | None) -> None:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # its watchdog thread would outlive the run

        self._format = partial(tqdm.format_meter, ascii=True, initial=totals.steps, **_STYLE)
        self._totals, self._steps = totals, steps
        self._started = self._printed = perf_counter()
        self._unprinted: Result | None = None
        self._bar = None
        # By the stream's own type: a script that merely imports ipykernel may write to a file.
        if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
            style = {"dynamic_ncols": True, "miniters": 1, **_STYLE}
            self._bar = Bar(total=steps, initial=totals.steps, **style)

    def show(self, result: Result) -> None:
        self._done = self._totals.steps
        # The last iteration may overshoot, and tqdm drops the bar past its total.
        self._steps = self._steps and max(self._steps, self._done)
        if self._bar is None:
            self._unprinted = result
            if perf_counter() - self._printed >= _SECONDS_BETWEEN_LINES:
                self._print()
        else:
            self._bar.total = self._steps
            self._bar.set_postfix_str(_returns(result), refresh=False)
            self._bar.update(self._done - self._bar.n)

    def close(self) -> None:
        self._print()
        if self._bar is not None:
            self._bar.close()

    def _print(self) -> None:
        if (result := self._unprinted) is not None:
            self._unprinted, self._printed = None, perf_counter()
            seconds = self._printed - self._started
            say(self._format(self._done, self._steps, seconds, postfix=_returns(result)))


def say(line: str) -> None:
    """Print to standard error. A terminal or pipe that has closed is no reason to lose a run."""
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _is_mean(name: str) -> bool:
    return name.startswith("policy/") and name.endswith("/return")


def _returns(result: Result) -> str:
    score = None if result["evaluation"] is None else score_of(result["evaluation"], None)
    shown = {"return": result["return_mean"], "eval": score}
    shown["success"] = result["metrics"].get(SUCCESS_RATE)
    by_policy = {n.removesuffix("/return"): x for n, x in result["metrics"].items() if _is_mean(n)}
    shown |= by_policy if 1 < len(by_policy) <= _MOST_POLICIES else {}
    shown |= {key: result["metrics"].get(key) for key in result.get("cost_limits", ())}
    known = ((name, x) for name, x in shown.items() if x is not None)
    return ", ".join(f"{name}={x:.0f}" if abs(x) >= 100 else f"{name}={x:.3g}" for name, x in known)
