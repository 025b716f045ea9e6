"""Passing resets and steps through a user's `preprocess_fn`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlkit.data.batch import Batch
from rlkit.data.collecting.rows import check_length, put_rows, read_columns, take_rows
from rlkit.data.conversion import from_columns
from rlkit.env.columnar import Step
from rlkit.spaces import Columns, tree_map

PreprocessFn = Callable[..., Any]


def preprocess_reset(
    function: PreprocessFn, envs: np.ndarray, obs: Columns, info: Columns
) -> tuple[Columns, Columns]:
    changes = _call(function, envs, obs=obs, info=info)
    return changes.get("obs", obs), changes.get("info", info)


def preprocess_step(
    function: PreprocessFn, step: Step, rows: dict[str, Columns]
) -> tuple[Step, dict[str, Columns]]:
    """The edited step, and `rows` (what was decided before it) with the function's other keys.

    Rows that are not real hold first observations, so the function sees those as resets.
    """
    results = {
        "obs_next": step.obs,
        "rew": step.rew,
        "terminated": step.terminated,
        "truncated": step.truncated,
        "info": step.info,
    }
    merged = {**rows, **results}
    if step.real is None:
        merged = _edit_transitions(function, step.ids, merged)
    else:
        size = len(step.ids)
        real, fresh = np.flatnonzero(step.real), np.flatnonzero(~step.real)
        first = take_rows(merged, fresh)
        obs, info = preprocess_reset(function, step.ids[fresh], first["obs_next"], first["info"])
        if len(real):
            edited = _edit_transitions(function, step.ids[real], take_rows(merged, real))
            merged = put_rows(None, real, edited, size)
            merged["obs_next"] = put_rows(merged["obs_next"], fresh, obs, size)
            merged["info"] = put_rows(merged["info"], fresh, info, size)
        else:
            merged.update(obs_next=obs, info=info)
    results = {key: merged.pop(key) for key in results}
    return step._replace(obs=results.pop("obs_next"), **results), merged


def _edit_transitions(
    function: PreprocessFn, envs: np.ndarray, rows: dict[str, Columns]
) -> dict[str, Columns]:
    done = rows["terminated"] | rows["truncated"]
    shown = {key: rows.get(key, {}) for key in ("obs_next", "rew", "info", "policy", "act")}
    changes = _call(function, envs, done=done, **shown)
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


def _call(function: PreprocessFn, envs: np.ndarray, **columns: Columns) -> dict[str, Columns]:
    # The function gets copies, so that editing them in place cannot reach a stored step.
    copies = tree_map(np.copy, columns)
    shown = {key: from_columns(part) for key, part in copies.items()}
    result = function(**shown, env_id=envs.copy())
    if result is None:
        return {}
    if not isinstance(result, Batch | dict):
        raise TypeError(
            f"preprocess_fn returned a {type(result).__name__}. Return a Batch or a dict of the "
            "keys to replace."
        )
    changes = tree_map(np.copy, read_columns(result))
    check_length(changes, len(envs), "preprocess_fn")
    return changes
