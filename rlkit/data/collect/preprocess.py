"""Passing resets and steps through a user's `preprocess_fn`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.data.batch.conversion import from_columns
from rlkit.data.batch.core import Batch
from rlkit.data.collect.function_state import FunctionState
from rlkit.data.collect.rows import check_length, read_columns
from rlkit.env.backends.padding import PaddedEnv
from rlkit.env.state import fingerprint
from rlkit.env.step_buffer import Step
from rlkit.spaces import Columns, put_rows, take, tree_map

PreprocessFn = Callable[..., Any]

_INPUTS = {"obs": "observations", "obs_next": "observations", "rew": "rewards"}
_RESULTS = ("obs_next", "rew", "terminated", "truncated", "info")  # Fields 1 to 5 of a Step.


class Preprocessor:
    """A `preprocess_fn`, or None, and which inputs of a policy it has changed so far.

    Attributes:
        padded: The env, if it pads. While there is a function, that is done after it.
    """

    def __init__(self, function: PreprocessFn | None) -> None:
        self.padded: PaddedEnv | None = None
        self.use(function)
        self.has_changed: set[str] = set()

    def use(self, function: PreprocessFn | None) -> None:
        self.function, self.state = function, FunctionState(function)
        if self.padded is not None:
            self.padded.is_deferred = function is not None

    def kept(self) -> dict[str, Any]:
        """What it keeps, unless it only watches and so has no say in a policy's inputs."""
        return self.state.read() if self.has_changed else {}

    def saved(self) -> dict[str, Any]:
        """Its part of a collector's saved state."""
        kept = self.kept()
        return {"preprocess_fn": [kept, sorted(self.has_changed)]} if kept else {}

    def load(self, tree: dict[str, Any]) -> None:
        if "preprocess_fn" in tree and self.function is not None:
            kept, changed = tree["preprocess_fn"]
            self.state.write(kept)
            self.has_changed.update(changed)

    def edit_reset(
        self, envs: np.ndarray, obs: Columns, info: dict[str, Columns]
    ) -> tuple[Columns, dict[str, Columns]]:
        edited = self._edit_first(envs, obs, info)
        return edited if self.padded is None else self.padded.pad(envs, *edited)

    def _edit_first(
        self, envs: np.ndarray, obs: Columns, info: dict[str, Columns]
    ) -> tuple[Columns, dict[str, Columns]]:
        changes = self._call(envs, {"obs": obs, "info": info})
        return changes.get("obs", obs), changes.get("info", info)

    def edit_step(self, step: Step, rows: dict[str, Columns]) -> tuple[Step, dict[str, Columns]]:
        """The edited step, and `rows` (what was decided before it) with the function's other keys.

        Rows that are not real hold first observations, so the function sees those as resets.
        """
        merged: dict[str, Columns] = rows | dict(zip(_RESULTS, step[1:], strict=False))
        if step.real is None:
            merged = self._edit_transitions(step.ids, merged)
            keeps_info = merged["info"] is step.info
        else:
            size = len(step.ids)
            real, fresh = np.flatnonzero(step.real), np.flatnonzero(~step.real)
            first = take(merged, fresh)
            obs, info = self._edit_first(step.ids[fresh], first["obs_next"], first["info"])
            if len(real):
                edited = self._edit_transitions(step.ids[real], given := take(merged, real))
                keeps_info = edited["info"] is given["info"]
                merged = put_rows(None, real, edited, size)
                merged["obs_next"] = put_rows(merged["obs_next"], fresh, obs, size)
                merged["info"] = put_rows(merged["info"], fresh, info, size)
            else:
                merged.update(obs_next=obs, info=info)
                keeps_info = False
        if self.padded is not None:
            seen = self.padded.pad(step.ids, merged["obs_next"], merged["info"])
            merged["obs_next"], merged["info"] = seen
        step = step if keeps_info else step._replace(gaps=None)  # It may have filled them.
        return Step._make([step.ids, *map(merged.pop, _RESULTS), *step[6:]]), merged

    def _edit_transitions(self, envs: np.ndarray, rows: dict[str, Columns]) -> dict[str, Columns]:
        done = rows["terminated"] | rows["truncated"]
        shown = {key: rows.get(key, {}) for key in ("obs_next", "rew", "info", "policy", "act")}
        changes = self._call(envs, {"done": done, **shown})
        changes.pop("env_id", None)
        rows = {**rows, **changes}
        terminated, truncated = rows["terminated"].astype(bool), rows["truncated"].astype(bool)
        if "done" in changes:
            wanted = rows.pop("done").astype(bool)
            terminated &= wanted | ~done
            done = done | wanted
        # An episode that its env has ended cannot go on, whatever the function says.
        truncated |= done & ~terminated
        rows.update(rew=rows["rew"].astype(np.float64), terminated=terminated, truncated=truncated)
        return rows

    def _call(self, envs: np.ndarray, columns: dict[str, Columns]) -> dict[str, Columns]:
        # The function gets copies, so that editing them in place cannot reach a stored step.
        copies = tree_map(np.copy, columns)
        shown = {key: from_columns(part) for key, part in copies.items()}
        function = self.function
        result = None if function is None else function(**shown, env_id=envs.copy())
        if result is None:
            return {}
        if not isinstance(result, Batch | dict):
            raise TypeError(
                f"preprocess_fn returned a {type(result).__name__}. Return a Batch or a dict of "
                "the keys to replace."
            )
        changes = tree_map(np.copy, read_columns(result))
        check_length(changes, len(envs), "preprocess_fn")
        for key in changes.keys() & _INPUTS.keys():
            if _INPUTS[key] not in self.has_changed and not _same(columns.get(key), changes[key]):
                self.has_changed.add(_INPUTS[key])
        return changes


def _same(one: object, other: object) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return False
    if one.dtype == object or other.dtype == object:
        return fingerprint(one) == fingerprint(other)
    # Policies compute in float32, so a cast to that changes nothing.
    return np.array_equal(one, other) or (
        other.dtype == np.float32 and np.array_equal(one.astype(np.float32), other)
    )
