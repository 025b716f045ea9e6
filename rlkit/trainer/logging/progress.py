"""Shows a run's progress: a bar in a terminal or notebook, and a line now and then in a pipe."""

import sys
from contextlib import suppress
from time import perf_counter
from typing import Any

from rlkit.run_files import SUCCESS_RATE, position, score_of
from rlkit.trainer.logging.record import Result, Totals

_SECONDS_BETWEEN_LINES = 10.0
_STYLE: dict[str, Any] = {"unit": " steps", "unit_scale": True}


class Progress:
    def __init__(self, totals: Totals, steps: int | None) -> None:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # its watchdog thread would outlive the run

        self._format = tqdm.format_meter
        self._by_agent = totals.counts_agents
        self._first, self._steps = totals.steps, steps
        self._started = self._printed = perf_counter()
        self._unprinted: Result | None = None
        self._bar = None
        # By the stream's own type: a script that merely imports ipykernel may write to a file.
        if sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"):
            self._bar = Bar(
                total=steps, initial=totals.steps, dynamic_ncols=True, miniters=1, **_STYLE
            )

    def show(self, result: Result) -> None:
        if self._bar is None:
            self._unprinted = result
            if perf_counter() - self._printed >= _SECONDS_BETWEEN_LINES:
                self._print()
        else:
            self._bar.total = self._total(result)
            self._bar.set_postfix_str(_returns(result), refresh=False)
            self._bar.update(self._done(result) - self._bar.n)

    def _done(self, result: Result) -> int:
        if self._by_agent:
            return result.get("offline_steps", 0) + result["agent_steps"]
        return position(result)

    def close(self) -> None:
        if self._bar is None:
            self._print()
        else:
            self._bar.close()

    def _total(self, result: Result) -> int | None:
        # The last iteration may overshoot, and tqdm drops the bar past its total.
        return None if self._steps is None else max(self._steps, self._done(result))

    def _print(self) -> None:
        result, self._unprinted = self._unprinted, None
        if result is not None:
            self._printed = perf_counter()
            line = self._format(
                self._done(result),
                self._total(result),
                self._printed - self._started,
                ascii=True,
                postfix=_returns(result),
                initial=self._first,
                **_STYLE,
            )
            say(line)


def say(line: str) -> None:
    """Print to standard error. A terminal or pipe that has closed is no reason to lose a run."""
    with suppress(OSError):
        print(line, file=sys.stderr, flush=True)


def _returns(result: Result) -> str:
    evaluation = result["evaluation"]
    shown = {
        "return": result["return_mean"],
        "eval": None if evaluation is None else score_of(evaluation, None),
        "success": result["metrics"].get(SUCCESS_RATE),
    }
    return ", ".join(
        f"{name}={value:.0f}" if abs(value) >= 100 else f"{name}={value:.3g}"
        for name, value in shown.items()
        if value is not None
    )
