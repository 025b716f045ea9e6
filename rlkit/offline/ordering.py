"""Put logged rows in the order in which they happened, episode by episode."""

import functools
import re
from collections.abc import Callable

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.formats.names import plain_name
from rlkit.offline.log import Log, Trait
from rlkit.offline.rows import observation_pairs
from rlkit.spaces import Columns

_SAMPLE_ROWS, _SAMPLE_VALUES = 2048, 2**20
_CLOCK = re.compile(
    r"(\w+_)?(timestamp|datetime|date)|(wall_?)?time(_(s|ms|ns|utc))?|created_at|ts|step"
)
# Unlike a `time` or an `expiry_date`, these never count down.
_WHEN_LOGGED = re.compile(r"timestamp|datetime|date|wall_?time|time_utc|created_at|ts")
_SORTABLE_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d.*|\d\d:\d\d.*")


def in_time(log: Log, columns: dict[str, Columns], marks: dict[str, Columns]) -> np.ndarray | None:
    """The rows of each episode together and oldest first, or None if they are so already.

    If there is an order, `marks` gains the `age` of each row: its place in the log, run forwards.
    """
    episode, is_exact = marks["episode"], log.has("exact")
    is_mixed = bool((episode[1:] < episode[:-1]).any())
    if is_exact.all() and not is_mixed:
        return None
    order, direction = np.arange(len(episode)), _Direction(log, columns, marks)
    for file, span in log.spans():
        if not is_exact[span].any() and direction.is_reversed(file.name, span):
            order[span], is_mixed = order[span][::-1].copy(), True
    age = order.copy()  # A reversal is its own inverse.
    if is_mixed:
        _, firsts, numbers = np.unique(episode[order], return_index=True, return_inverse=True)
        order = order[np.argsort(firsts[numbers], kind="stable")]
    if "step" in marks:
        sortable = log.has("step") & log.has("episode") & ~is_exact
        _sort_by_step(order, episode, marks["step"], sortable, direction.ends)
    if not (order[1:] < order[:-1]).any():
        return None
    marks["age"] = age
    return order


def _sort_by_step(
    order: np.ndarray, episode: np.ndarray, step: np.ndarray, sortable: np.ndarray, ends: np.ndarray
) -> None:
    """An id under which a step comes twice, or after an end, stands for several episodes."""
    ids, steps = episode[order], step[order]
    is_inside = ids[1:] == ids[:-1]
    starts = np.flatnonzero(np.append(True, ~is_inside))
    stops = np.append(starts[1:], len(order))
    falls = np.flatnonzero(is_inside & (steps[1:] < steps[:-1]))
    for group in np.unique(np.searchsorted(starts, falls, "right") - 1):
        span = slice(starts[group], stops[group])
        rows = order[span][np.argsort(steps[span], kind="stable")]
        if sortable[rows].all() and np.diff(step[rows]).all() and not ends[rows[:-1]].any():
            order[span] = rows


class _Direction:
    """Tells which way a file's rows run. Each `_by_` test is > 0 for backwards, 0 if unsure."""

    def __init__(self, log: Log, columns: dict[str, Columns], marks: dict[str, Columns]) -> None:
        self.log, self.columns, self.marks = log, columns, marks
        self.ends = columns["terminated"] | columns["truncated"]
        self.rows_with = functools.cache(log.has)

    def is_reversed(self, name: str, span: slice) -> bool:
        if self.log.options.newest_first is not None:
            return self.log.options.newest_first
        self.span, self.episode = span, self.marks["episode"][span]
        self.falling = ""  # a column that falls, and may be a clock or a countdown
        rows = np.argsort(self.episode, kind="stable")
        is_pair = self.episode[rows[1:]] == self.episode[rows[:-1]]
        # The rows of one episode id that are neighbours in the file.
        self.upper, self.lower = rows[:-1][is_pair] + span.start, rows[1:][is_pair] + span.start
        for sign in (self._by_observations, self._by_steps, self._by_episodes, self._by_clock):
            if found := sign():
                return found > 0
        if doubt := self._doubt():
            raise DatasetError(
                f"{name}: {doubt}, as if the newest row came first. Pass newest_first=True "
                "(--newest-first) if it does, or False if not."
            )
        return False

    def _has(self, trait: Trait) -> bool:
        return bool(self.rows_with(trait)[self.span].all())

    def _votes(self, leads_to: Callable[[np.ndarray, np.ndarray], np.ndarray], most: int) -> int:
        """How many more rows lead to the one above them than to the one below."""
        upper, lower = self.upper[:most], self.lower[:most]
        up = leads_to(lower, upper) & ~self.ends[lower]
        down = leads_to(upper, lower) & ~self.ends[upper]
        return int(up.sum() - down.sum())

    def _by_observations(self) -> int:
        if not self._has("obs_next"):
            return 0
        parts = [pair for pair in observation_pairs(self.columns) if not pair[1].dtype.hasobject]

        def leads_to(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
            same = np.full(len(rows), bool(parts))
            for obs, after in parts:
                equal = np.isclose(after[rows], obs[others])
                same &= equal.all(tuple(range(1, equal.ndim)))
            return same

        size = sum(after[:1].size for _, after in parts) or 1
        most = min(_SAMPLE_ROWS, _SAMPLE_VALUES // size + 2)
        votes = self._votes(leads_to, most)
        # In shuffled rows, a few lead either way by chance.
        return votes if votes < 0 or 4 * votes > min(most, len(self.upper)) else 0

    def _by_steps(self) -> int:
        if not self._has("step"):
            return 0
        step = self.marks["step"]
        counts_down = (step[self.lower] == step[self.upper] - 1) & ~self.ends[self.upper]
        is_one_count = len(np.unique(step[self.span])) == len(self.episode)
        if self.ends[self.lower[counts_down]].any() and not is_one_count:
            return -1  # They are the steps that are left until the end.
        return self._votes(lambda rows, others: step[others] == step[rows] + 1, len(self.upper))

    def _by_clock(self) -> int:
        info = self.columns.get("info")
        for name, values in info.items() if type(info) is dict else ():
            if not _CLOCK.fullmatch(plain_name(name)) or np.ndim(values) != 1:
                continue
            times = values[self.span]
            is_text = times.dtype.hasobject and all(
                type(each) is str and _SORTABLE_TIME.fullmatch(each) for each in times
            )
            if not is_text and times.dtype.kind not in "iuf":
                continue
            # A clock that starts anew in each episode counts only within them.
            upper, lower = self.upper - self.span.start, self.lower - self.span.start
            falls, rises = times[lower] < times[upper], times[lower] > times[upper]
            if rises.sum() > falls.sum() and not (falls & ~self.ends[self.upper]).any():
                return -1
            # A date that falls only from one episode to the next says nothing of their steps.
            ticks = (falls & ~self.ends[self.upper] & ~self.ends[self.lower]).any()
            ticks |= falls.any() and self.ends[self.span][0]
            if ticks and falls.sum() > rises.sum() and not (rises & ~self.ends[self.lower]).any():
                # The time that is left falls too, but then the last row is an end.
                first, last = self.ends[self.span][[0, -1]]
                if last and not first:
                    return 0
                # A countdown would start anew right after an end, and nowhere else.
                runs_on = self.ends[self.span][1:-1].any() and (times[1:] <= times[:-1]).all()
                is_clock = _WHEN_LOGGED.fullmatch(plain_name(name))
                restarts = (times[1:] > times[:-1]) & ~self.ends[self.span][:-1]
                if (first and not last) or is_clock or (runs_on and not is_text) or restarts.any():
                    return 1
                self.falling = name
        return 0

    def _by_episodes(self) -> int:
        """Under an id, the end is flagged in the last row."""
        if not self._has("episode"):
            return 0
        return int(self.ends[self.upper].any()) - int(self.ends[self.lower].any())

    def _doubt(self) -> str:
        if self.falling:
            return f"its column {self.falling} falls"
        ends = self.ends[self.span]
        ids = [self.log.episode_ids[n] for n in np.unique(self.episode)] if len(self.upper) else []
        if not ends.any() and len(ids) > 1 and all(str(each).isdecimal() for each in ids):
            numbers = np.array([float(str(each)) for each in ids])
            return "its episodes are numbered downwards" * bool((np.diff(numbers) == -1).all())
        lone_ends = (ends[1:] & ends[:-1]).sum()
        if len(ends) > 2 and ends[0] and not ends[-1] and 4 * lone_ends < ends.sum():
            return "its first row ends an episode and its last row does not"
        return ""
