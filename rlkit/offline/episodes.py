"""Turn rows as they were logged into whole episodes, each step with its next observation."""

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline import ordering
from rlkit.offline.log import Log, Trait, error_at
from rlkit.offline.rows import blocks, observation_pairs, select
from rlkit.spaces import Columns, tree_map


def assemble(log: Log, columns: dict[str, Columns]) -> None:
    """Gather each episode's rows, mark every end, and fill in `obs_next`."""
    marks = log.marks.finish()
    rows = _Steps(log, columns, marks)
    if (order := ordering.in_time(log, columns, marks)) is not None:
        rows.reorder(order)
    truncates = bool(columns["truncated"].any())
    _undo_autoreset(rows)
    _mark_ends(rows)
    _apply_time_limit(rows, truncates)
    if "age" in marks:  # Episodes go in the order in which they began.
        starts, lengths = spans(rows.ends())
        rows.reorder(np.argsort(np.repeat(marks["age"][starts], lengths), kind="stable"))
    lacks = ~rows.has("obs_next") | (marks.get("lacks_next", False) & ~columns["terminated"])
    if lacks.any():
        _derive_next(rows, lacks)


def spans(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each episode."""
    stops = np.flatnonzero(ends) + 1
    lengths = np.diff(stops, prepend=0)
    return stops - lengths, lengths


class _Steps:
    """Columns that may be reordered, and still know the place of each row in its file."""

    def __init__(self, log: Log, columns: dict[str, Columns], marks: dict[str, Columns]) -> None:
        self.log, self.columns, self.marks = log, columns, marks
        marks["row"] = np.arange(log.rows.count, dtype=np.min_scalar_type(log.rows.count))

    def reorder(self, order: np.ndarray) -> None:
        select(self.columns, order)
        select(self.marks, order)

    def has(self, trait: Trait) -> np.ndarray:
        return self.log.has(trait)[self.marks["row"]]

    def ends(self) -> np.ndarray:
        return self.columns["terminated"] | self.columns["truncated"]

    def place(self, row: int) -> str:
        return self.log.place(int(self.marks["row"][row]))

    def note(self, rows: np.ndarray, text: str) -> None:
        """Warn of the marked rows, at the first of them."""
        if count := np.count_nonzero(rows):
            others = f" (and {count - 1:,} more)" if count > 1 else ""
            self.log.note(f"{self.place(int(rows.argmax()))}{others}: {text}")


def _undo_autoreset(rows: _Steps) -> None:
    """Learn no step across a reset, where every episode seems to run into the next.

    An env that resets itself returns the first observation as `obs_next`, either at the end or in
    an idle step after it. If the env truly goes on from there, only a row an episode is lost.
    """
    columns, ends = rows.columns, rows.ends() & rows.has("obs_next") & ~rows.has("exact")
    ends[-1] = False
    last = np.flatnonzero(ends)
    is_idle = not columns["rew"][last + 1].any()
    bootstraps = columns["truncated"][last].any() or rows.log.options.time_limit is not None
    bootstraps |= rows.log.options.env_time_limit in spans(rows.ends())[1].tolist()
    if len(last) < 2 or not (is_idle or bootstraps):
        return
    moves = False
    for obs, after in observation_pairs(columns):
        if after.dtype.kind == "f":
            if not all(np.array_equal(after[row], obs[row + 1]) for row in last):
                return
            moves |= not any(np.array_equal(after[row], obs[row]) for row in last)
    if not moves:
        return
    lost = "the step after it, which pays nothing," if is_idle else "that observation"
    rows.note(
        ends,
        "the episode ends, but its next observation is the first of the following one, as when an "
        f"env has reset itself. So {lost} is left out. To keep all, log the true final "
        "observation, and no step from it to the reset.",
    )
    # Where rewards are rare, a step that pays nothing need not be an idle one.
    if not is_idle or 2 * np.count_nonzero(columns["rew"]) < columns["rew"].size - len(last):
        rows.marks["lacks_next"] = ends
    if is_idle:
        rows.reorder(np.delete(np.arange(len(ends)), last[~rows.ends()[last + 1]] + 1))


def _mark_ends(rows: _Steps) -> None:
    episode, truncated = rows.marks["episode"], rows.columns["truncated"]
    last = np.append(episode[1:] != episode[:-1], True)
    truncated |= last & ~rows.ends()
    goes_on = ~rows.ends() & ~rows.has("exact")
    if not goes_on.any():
        return
    has_next = rows.has("obs_next")
    jumps = goes_on & has_next & _jumps(rows.columns)
    starts = [file.start for file in rows.log.files]
    files = np.searchsorted(starts, np.asarray(rows.marks["row"]), "right") - 1
    closes_file = files != np.roll(files, -1)
    cuts = jumps.copy()
    if "step" in rows.marks:
        step, has_step = rows.marks["step"], rows.has("step")
        gaps = goes_on & has_step & np.roll(has_step, -1)
        gaps[:-1] &= step[1:] != step[:-1] + 1
        gap = np.flatnonzero(gaps)
        firsts = np.ones(len(starts), np.int64)  # Each file counts its steps from 0 or from 1.
        np.minimum.at(firsts, files[has_step], step[has_step])
        restarts = step[gap + 1] <= np.minimum(step[gap], firsts[files[gap + 1]])
        if len(lost := gap[~restarts & ~has_next[gap]]):
            raise error_at(
                rows.place(lost[0] + 1),
                f"step {step[lost[0] + 1]} follows step {step[lost[0]]}, so rows are missing or "
                "out of order. Mend that, or pass columns={'step': None} if these are not steps.",
            )
        truncated[gap[restarts]] = True
        is_told = (rows.has("truncated") | rows.has("episode")) & ~closes_file
        cuts &= ~truncated & ~(is_told & has_step & ~gaps)
    truncated |= cuts
    text = "the next observation is not that of the following step, though no end is marked. "
    rows.note(cuts & ~closes_file, text + "The episode is taken as truncated there.")
    rows.note(jumps & ~truncated, text + "The steps are numbered in order, so the episode goes on.")


def _jumps(columns: dict[str, Columns]) -> np.ndarray:
    """Where `obs_next` differs from the following `obs` by more than rounding."""
    jumps = np.zeros(len(columns["rew"]), bool)
    for obs, after in observation_pairs(columns):
        if after.dtype.hasobject:
            continue
        following = obs[1:]
        for span in blocks(following):
            differs = after[span] != following[span]
            if after.dtype.kind == "f":
                differs[differs] = ~np.isclose(after[span][differs], following[span][differs])
            jumps[span] |= differs.any(tuple(range(1, differs.ndim)))
    return jumps


def _apply_time_limit(rows: _Steps, truncates: bool) -> None:
    terminated, truncated = rows.columns["terminated"], rows.columns["truncated"]
    limit, is_vague = rows.log.options.time_limit, ~rows.has("truncated")
    starts, lengths = spans(rows.ends())
    longest = (starts + lengths - 1)[lengths == lengths.max()]
    suspects = np.zeros(len(terminated), bool)
    suspects[longest] = terminated[longest] & is_vague[longest]
    if suspects.any() and lengths.max() == rows.log.options.env_time_limit:
        limit = rows.log.met_time_limit = rows.log.options.env_time_limit
    if limit is not None:
        at_limit = (np.arange(1, len(terminated) + 1) - np.repeat(starts, lengths)) % limit == 0
        # Flags that are never set were filled in, as RLlib does for its old files.
        terminated &= ~(at_limit & (is_vague | (not truncates)))
        truncated |= at_limit & ~terminated
    elif suspects.sum() > 1 and lengths.max() > 1:
        rows.note(
            suspects,
            f"the longest episodes all end after {lengths.max()} steps, and the data does not tell "
            f"time limits from terminations. If that is a limit, pass time_limit={lengths.max()} "
            "to read_dataset.",
        )


def _derive_next(rows: _Steps, lacks: np.ndarray) -> None:
    columns, ends = rows.columns, rows.ends()
    if "obs_next" not in columns:
        columns["obs_next"] = tree_map(np.empty_like, columns["obs"])
    columns["obs_next"] = tree_map(
        lambda a, b: a.astype(np.result_type(a, b), copy=False), columns["obs_next"], columns["obs"]
    )
    for obs, after in observation_pairs(columns):
        for span in blocks(obs):
            own = np.flatnonzero(lacks[span]) + span.start
            # Nothing bootstraps from a terminal observation, so the one before stands in for it.
            after[own] = obs[own + ~ends[own]]
    unknown = lacks & ends & ~columns["terminated"]
    if unknown.all():
        raise DatasetError(
            f"{rows.place(0)}: no step has a next observation, nor a step after it in its episode."
        )
    if unknown.any():
        rows.note(
            unknown,
            "the episode is cut off here, and the data lacks its next observation. So this row "
            "serves only as the final observation; its action and reward are left out.",
        )
        columns["truncated"][:-1] |= unknown[1:] & ~ends[:-1]
        select(columns, ~unknown)
