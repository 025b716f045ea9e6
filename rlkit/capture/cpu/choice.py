"""`ThreadChoice`: keeps a step on one thread while more would not make it faster."""

import math
from collections.abc import Callable
from time import perf_counter

REST_SECONDS = (0.01, 1.28)
"""How long it then stays on one: at first the shorter time, and twice as long at each failure."""
REST_CALLS = 2
LEAST_GAIN = 0.05
ALLOWANCE_SECONDS = 0.002
"""What threads may lose at first, by starting with cold caches."""
MAX_CREDIT_SECONDS = 0.02
REVIEW_AFTER = 200
"""A time on one thread is trusted for so many times as long as it takes to measure."""


class ThreadChoice:
    """Times the runs of one step. Its results are the same either way, so the clock may decide.

    Threads lose when other programs have taken the cores, since a stage then waits for a thread
    that has been put aside. They can also lose on a small step, if cores are far apart.

    Args:
        wanted: Gives the most threads that the step may use now.
        use: Sets the number of threads for the run that follows.
    """

    def __init__(self, wanted: Callable[[], int], use: Callable[[int], None]) -> None:
        self._wanted, self._use = wanted, use
        self._start: float | None = None
        self._rest, self._review_at = REST_SECONDS[0], 0.0
        self._credit = 0.0
        """The seconds that threads have saved of late."""
        self._take_rest()

    def _take_rest(self) -> None:
        self.is_resting, self._rested, self._calls = True, 0.0, 0
        self._alone = math.inf
        """The best time on one thread. A worse one shows busy cores, which threads do not mend."""

    def before_run(self) -> None:
        threads = self._wanted()
        self._use(1 if self.is_resting else threads)
        self._start = perf_counter() if threads > 1 else None

    def after_run(self) -> None:
        if self._start is None:
            return
        now = perf_counter()
        if self.is_resting:
            self._ran_alone(now - self._start, now)
            return
        self._credit += (1 - LEAST_GAIN) * self._alone - (now - self._start)
        if self._credit > (most := MAX_CREDIT_SECONDS + self._alone):
            self._credit, self._rest = most, REST_SECONDS[0]
        if self._credit < 0:
            self._rest = min(2 * self._rest, REST_SECONDS[1])
        if self._credit < 0 or now > self._review_at:
            self._take_rest()

    def _ran_alone(self, seconds: float, now: float) -> None:
        self._rested, self._calls = self._rested + seconds, self._calls + 1
        self._alone = min(self._alone, seconds)
        if self._rested >= self._rest and self._calls >= REST_CALLS:
            self.is_resting = False
            self._credit = max(self._credit, ALLOWANCE_SECONDS + self._alone / 4)
            self._review_at = now + REVIEW_AFTER * max(REST_SECONDS[0], REST_CALLS * self._alone)
