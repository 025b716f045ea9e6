"""The names that logs give to each field, and what their flags mean together."""

import functools
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from rlkit.errors import DatasetError
from rlkit.offline.log import ActionOrigin, Log
from rlkit.offline.rows import put
from rlkit.spaces import Columns

_OBS = ("obs", "observation", "observations", "state", "states")
_TERMINATED = ("terminated", "terminal", "termination")
ALIASES = {
    "obs": _OBS,
    "obs_next": tuple(
        name for obs in _OBS for name in (f"next_{obs}", f"{obs}_next", f"new_{obs}", f"next{obs}")
    ),
    "act": ("action", "actions", "act", "acts"),
    "rew": ("reward", "rewards", "rew", "rews"),
    "terminated": (*_TERMINATED, *(f"{name}s" for name in _TERMINATED)),
    "truncated": ("truncated", "truncateds", "truncation", "truncations", "timeout", "timeouts"),
    "done": ("done", "dones"),
    "episode": ("episode", "episode_id", "eps_id", "trajectory", "trajectory_id", "traj_id"),
    "step": ("step", "step_index", "step_id", "timestep", "t"),
}
FIELD_OF = {alias: field for field, aliases in ALIASES.items() for alias in aliases}
FLAGS = ("terminated", "truncated", "done")
INFO = ("info", "infos")
OTHERS = "others"
"""Where a reader puts the columns that are no field, and that its file does not call `info`."""
_MASKS = ("action_mask", "action_masks", "mask")
MASK_OF = dict.fromkeys(_MASKS, "mask") | {
    name: "mask_next" for mask in _MASKS for name in (f"next_{mask}", f"{mask}_next")
}
PADDING = " \t\xa0\ufeff\u200b#"
TIMED_OUT = "TimeLimit.truncated"
ACTORS = ("env_id", "env_index", "env_idx", "agent_id", "agent_index")
_OF_A_POLICY = {"action_prob", "action_logp", "action_dist_inputs"}


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(PADDING).lower())


def by_field(*usual: str) -> dict[str, str]:
    """A format's own names for the fields of a transition."""
    return dict(zip(("obs", "obs_next", "act", "rew", *FLAGS[:2]), usual, strict=True))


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


def note_rllib(keys: Iterable[str], log: Log) -> None:
    """RLlib's policies normalise their actions by default, but people write its layout too."""
    if log.file.origin is not ActionOrigin.POLICY:
        is_sampled = not _OF_A_POLICY.isdisjoint(keys)
        log.file.origin = ActionOrigin.POLICY if is_sampled else ActionOrigin.EITHER


def standardize(columns: dict[str, Columns], log: Log, scope: Hashable) -> dict[str, Any]:
    """Leaves only the columns of a buffer, and returns the keywords for `Log.add`.

    Episode ids are the same episode only within one `scope`, such as a file.
    """
    marks = _take_marks(columns, log, scope) if "rew" in columns else {}
    _place_others(columns)
    _resolve_done(columns, log)
    return marks


def _resolve_done(columns: dict[str, Columns], log: Log) -> None:
    """Replace `done` by the two flags. Values that are no flags stay, to be found and named."""
    if "truncated" not in columns and TIMED_OUT in columns["info"]:
        log.file.names["truncated"] = TIMED_OUT
        flags = columns["truncated"] = columns["info"][TIMED_OUT]
        if type(flags) is np.ndarray and flags.dtype.hasobject and flags.ndim == 1:
            known = [False if flag is None else flag for flag in flags]
            if all(type(flag) is bool for flag in known):
                columns["truncated"] = np.array(known)
    if "done" not in columns:
        return
    done: Any = columns.pop("done")
    for key in ("terminated", "truncated"):
        if key in columns and not (
            type(done) is type(columns[key]) is np.ndarray and done.shape == columns[key].shape
        ):
            raise DatasetError(f"{log.field(('done',))} and {log.field((key,))} differ in length.")
    if "terminated" not in columns:
        log.file.names["terminated"] = log.file.names["done"]
        timed_out = (done == 1) & (columns["truncated"] == 1) if "truncated" in columns else None
        columns["terminated"] = done if timed_out is None else np.where(timed_out, False, done)
    elif "truncated" not in columns:
        log.file.names["truncated"] = log.file.names["done"]
        columns["truncated"] = np.where((done == 1) & (columns["terminated"] == 1), False, done)
    else:
        is_cut = (done == 1) & (columns["terminated"] == 0)
        columns["truncated"] = np.where(is_cut, True, columns["truncated"])


def _place_others(columns: dict[str, Columns]) -> None:
    """Move the `OTHERS` into `info`; but not masks, which there would be those of the next step."""
    info = columns.setdefault("info", {})
    for name, values in columns.pop(OTHERS, {}).items():
        field = MASK_OF.get(plain_name(name))
        # A single number named `mask` says, in many logs, that the episode goes on.
        is_flags = type(values) is np.ndarray and values.ndim == 2 and values.shape[1] > 1
        if field and (is_flags or "action" in name.lower()):
            put(columns, (field,), values)
        else:
            put(info, (f"{name}_column" if field or name in info else name,), values)


def _take_marks(columns: dict[str, Columns], log: Log, scope: Hashable) -> dict[str, Any]:
    """Remove the episode and step columns. Each env and agent in a log has its own episodes."""
    marks: dict[str, Any] = {}
    others = columns.setdefault(OTHERS, {})
    actors = sorted(name for name in others if plain_name(name) in ACTORS)
    keys = [list(map(str, _ids(others[name], columns, repr(name), log))) for name in actors]
    if "episode" in columns:
        keys.append(_ids(columns.pop("episode"), columns, log.field(("episode",)), log))
    if keys:
        ids = list(zip(*keys, strict=True))
        numbers = {id_: log.episode(scope, id_) for id_ in dict.fromkeys(ids)}
        marks["episodes"] = list(map(numbers.__getitem__, ids))
    if "step" in columns:
        steps = _one_each(columns.pop("step"), columns, log.field(("step",)), log)
        is_count = steps.dtype.kind in "iu"
        if not is_count:  # Such as a time in seconds.
            others["step"] = steps
            is_named_so = plain_name(log.field(("step",)).strip("'")).startswith("step")
            is_count = is_named_so and are_whole(steps)
        if is_count:
            marks["steps"] = steps.astype(np.int64)
    return marks


def are_whole(values: np.ndarray) -> bool:
    """Whether these are whole numbers that were written as floats."""
    return bool(values.dtype.kind == "f" and (abs(values) < 2**53).all() and not (values % 1).any())


def _one_each(values: object, columns: dict[str, Columns], name: str, log: Log) -> np.ndarray:
    count = np.shape(columns["rew"])[:1]
    if type(values) is not np.ndarray or not count or values.shape not in (count, (*count, 1)):
        raise DatasetError(
            f"{name} and {log.field(('rew',))} differ in length. Every column needs one row for "
            "each step."
        )
    return values.reshape(count)


def _ids(values: object, columns: dict[str, Columns], name: str, log: Log) -> list[Any]:
    ids = _one_each(values, columns, name, log).tolist()
    if not set(map(type, ids)) <= {int, float, str, bytes} or any(id_ != id_ for id_ in set(ids)):
        raise DatasetError(f"{name} must hold numbers or names.")
    return ids
