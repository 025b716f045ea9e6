"""The names that logs give to each field, and what their flags mean together."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.log import Log
from rlkit.spaces import Columns

_OBS = ("obs", "observation", "observations", "state", "states")
ALIASES = {
    "obs": _OBS,
    "obs_next": tuple(
        name for obs in _OBS for name in (f"next_{obs}", f"{obs}_next", f"new_{obs}", f"next{obs}")
    ),
    "act": ("action", "actions", "act", "acts"),
    "rew": ("reward", "rewards", "rew", "rews"),
    "terminated": (
        *("terminated", "terminateds", "terminal", "terminals", "termination", "terminations"),
    ),
    "truncated": ("truncated", "truncateds", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "episode": ("episode", "episode_id", "eps_id", "trajectory", "trajectory_id", "traj_id"),
    "step": ("step", "step_index", "step_id", "timestep", "t"),
}
FIELD_OF = {alias: field for field, aliases in ALIASES.items() for alias in aliases}
FLAGS = ("terminated", "truncated", "done")


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\xa0\ufeff\u200b#").lower())


def is_fallback(alias: str) -> bool:
    """Whether a name stands for its field only where no other does."""
    return "state" in alias or alias == "t"


def assign(names: Iterable[str]) -> dict[str, str]:
    """The name that stands for each field."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: is_fallback(plain_name(name))):
        field = FIELD_OF.get(plain_name(name))
        if field in found and not is_fallback(plain_name(name)):
            raise DatasetError(f"{found[field]!r} and {name!r} mean the same. Remove one.")
        if field is not None:
            found.setdefault(field, name)
    if "state" not in plain_name(found.get("obs", "state")):
        found = {f: name for f, name in found.items() if "state" not in plain_name(name)}
    return found


def require(found: Iterable[str], usual: dict[str, str], present: Iterable[str]) -> None:
    """Refuse a file without a needed field, under the name that is `usual` in its format."""
    fields = set(found)
    for field in ("obs", "act", "rew", "terminated"):
        if field not in fields and not (field == "terminated" and "done" in fields):
            other = " (or 'done')" if field == "terminated" else ""
            raise DatasetError(
                f"the column {usual[field]!r}{other} is missing. There are {list(present)!r:.400}."
            )


def resolve_done(columns: dict[str, Columns], log: Log) -> None:
    """Replace `done` by the two flags. Values that are no flags stay, to be found and named."""
    if "done" not in columns:
        return
    done: Any = columns.pop("done")
    for key in ("terminated", "truncated"):
        if key in columns and not (
            type(done) is type(columns[key]) is np.ndarray and done.shape == columns[key].shape
        ):
            raise DatasetError(f"{log.field(('done',))} and {log.field((key,))} differ in length.")
    if "terminated" not in columns:
        log.names["terminated"] = log.names["done"]
        timed_out = (done == 1) & (columns["truncated"] == 1) if "truncated" in columns else None
        columns["terminated"] = done if timed_out is None else np.where(timed_out, False, done)
    elif "truncated" not in columns:
        log.names["truncated"] = log.names["done"]
        columns["truncated"] = np.where((done == 1) & (columns["terminated"] == 1), False, done)
    else:
        is_cut = (done == 1) & (columns["terminated"] == 0)
        columns["truncated"] = np.where(is_cut, True, columns["truncated"])


def take_marks(columns: dict[str, Columns], log: Log, scope: Any) -> dict[str, Any]:
    """Remove the episode and step columns, and give them as the keywords of `Log.add`."""
    marks: dict[str, Any] = {}
    for field in ("episode", "step"):
        if field not in columns:
            continue
        values = columns.pop(field)
        if type(values) is not np.ndarray or values.shape != np.shape(columns["rew"])[:1]:
            raise DatasetError(
                f"{log.field((field,))} and {log.field(('rew',))} differ in length. Every column "
                "needs one row for each step."
            )
        if field == "episode":
            ids = values.tolist()
            if not all(type(id_) in (int, float, str, tuple) and id_ == id_ for id_ in ids):
                raise DatasetError(f"{log.field((field,))} must hold numbers or names.")
            numbers = {id_: log.episode((scope, id_)) for id_ in dict.fromkeys(ids)}
            marks["episodes"] = [numbers[id_] for id_ in ids]
        elif values.dtype.kind in "iu":
            marks["steps"] = values.astype(np.int64)
        else:  # Such as a time in seconds.
            info = columns.setdefault("info", {})
            info.setdefault(field, values)
    return marks
