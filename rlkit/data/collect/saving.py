"""Turning the episodes in flight into plain data for a checkpoint, and back."""

import warnings
from typing import Any

import numpy as np

from rlkit.data.collect.hooks import Episode
from rlkit.data.collect.rollout import Rollout
from rlkit.errors import CheckpointError, InexactResumeWarning
from rlkit.spaces import Columns

_TALLY = ("returns", "lens", "ids", "next_id")
# The latest observation, action, reward and info are replaced before any hook sees them again.
_EPISODE = ("id", "env_id", "length", "total_reward", "data", "metrics")


def save_rollout(rollout: Rollout) -> dict[str, Any]:
    sums = rollout.tally.info_sums
    return {
        **({} if sums is None else {"info_sums": sums.sums}),
        "env": rollout.env.snapshot(),
        "now": {name: getattr(rollout.now, name) for name in rollout.now.FIELDS},
        "tally": {name: getattr(rollout.tally, name) for name in _TALLY},
        "episodes": {
            env: {name: getattr(episode, name) for name in _EPISODE}
            for env, episode in rollout.hooks.episodes.items()
        },
        "held": rollout.hooks.held,
        "has_written": rollout.recorder.has_written,
        "waiting": rollout.waiting,
        "in_flight": rollout.in_flight,
        "rng": rollout.random_actions.rng,
    }


def load_rollout(rollout: Rollout, tree: dict[str, Any]) -> list[int]:
    """Returns the envs that could not be brought back, and so need a reset."""
    saved_envs = len(tree["waiting"])
    if saved_envs != len(rollout.all_envs):
        raise CheckpointError(
            f"The collector was saved with {saved_envs} envs, but this one has "
            f"{len(rollout.all_envs)}. Build it with {saved_envs}."
        )
    _check_counts(tree["tally"], saved_envs)
    reasons = dict.fromkeys(np.flatnonzero(tree["in_flight"]).tolist(), "a step was in flight")
    reasons.update(dict.fromkeys(np.flatnonzero(rollout.in_flight).tolist(), "it is in mid-step"))
    reasons.update(
        dict.fromkeys(_unsaved_rows(tree["now"]["obs"]), "its observation was not saved")
    )
    reasons.update(rollout.env.restore(tree["env"]))
    for name in rollout.now.FIELDS:
        setattr(rollout.now, name, tree["now"][name])
    for name in _TALLY:
        value = tree["tally"][name]
        setattr(rollout.tally, name, value.copy() if isinstance(value, np.ndarray) else value)
    if rollout.tally.info_sums is not None:
        rollout.tally.info_sums.load(tree.get("info_sums", {}))
    rollout.hooks.episodes = {env: Episode(**fields) for env, fields in tree["episodes"].items()}
    rollout.hooks.held = dict(tree["held"])
    rollout.hooks.bind(rollout.hooks.hooks)
    rollout.recorder.has_written = tree["has_written"]
    rollout.waiting = np.array(tree["waiting"], bool)
    rollout.random_actions.rng = tree["rng"]
    if reasons:
        warnings.warn(_explain(reasons), InexactResumeWarning, stacklevel=2)
    return sorted(reasons)


def _check_counts(tally: dict[str, Any], num_envs: int) -> None:
    """Kernels write to these arrays."""
    for name, dtype in (("returns", np.float64), ("lens", np.int64), ("ids", np.int64)):
        array = tally[name]
        fits = type(array) is np.ndarray and array.dtype == dtype and array.shape[:1] == (num_envs,)
        if not fits or (name != "returns" and array.ndim > 1):
            raise CheckpointError(f"The collector is damaged: its {name} do not match its envs.")


def _unsaved_rows(obs: Columns) -> list[int]:
    """Live objects, such as graphs, come back from a checkpoint as None."""
    if isinstance(obs, dict):
        return [row for part in obs.values() for row in _unsaved_rows(part)]
    if obs.dtype != object:
        return []
    return [row for row, item in enumerate(obs) if item is None]


def _explain(reasons: dict[int, str]) -> str:
    envs_by_reason: dict[str, list[int]] = {}
    for env in sorted(reasons):
        envs_by_reason.setdefault(reasons[env].rstrip("."), []).append(env)
    parts = [f"{_name(envs)}: {reason}" for reason, envs in envs_by_reason.items()]
    return (
        "The resume is inexact, because some envs could not be brought back to where they were "
        f"({'; '.join(parts)}). Their open episodes are cut, and they start new ones."
    )


def _name(envs: list[int]) -> str:
    if len(envs) == 1:
        return f"env {envs[0]}"
    if envs[-1] - envs[0] == len(envs) - 1:
        return f"envs {envs[0]} to {envs[-1]}"
    return f"envs {', '.join(map(str, envs))}"
