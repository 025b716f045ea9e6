"""Hindsight experience replay (Andrychowicz et al. 2017): learn from the goals reached."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlkit.checkpoint import register
from rlkit.checks import check_count, check_number
from rlkit.data.batch.conversion import to_columns, to_numpy
from rlkit.data.batch.core import Batch
from rlkit.data.buffers.infos import Infos, takes_info
from rlkit.data.buffers.kernels import SIZE
from rlkit.data.buffers.prioritized import PrioritizedReplayBuffer
from rlkit.data.buffers.reading import discounted_sum
from rlkit.data.buffers.replay import ReplayBuffer, VectorReplayBuffer
from rlkit.data.buffers.saving import require
from rlkit.errors import NonFiniteError
from rlkit.spaces import Columns, take, tree_map

_STRATEGIES = ("future", "final")
_CHECKED = 256
_GOAL_KEYS = ("achieved_goal", "desired_goal")


class EnvReward(NamedTuple):
    """An env's `compute_reward`, clipped as the collector clips. Nobody has vouched for it."""

    method: Callable[..., Any]
    clip: Callable[[np.ndarray], np.ndarray]

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: Infos) -> np.ndarray:
        return self.clip(to_numpy(self.method(achieved, desired, info)))


@register
class HERReplayBuffer(ReplayBuffer):
    """Samples carry goals that their episode reached later. The stored data never changes.

    Observations are dicts with the arrays `achieved_goal` and `desired_goal`.

    Args:
        compute_reward_fn: gives a reward for each row of `(achieved_goal, desired_goal)`. If it
            has a third parameter, named `info` or with no default, that gets the stored infos.
        horizon: the longest episode; goals come from at most this many steps ahead.
        future_k: relabelled samples for each one that keeps its goal.
        strategy: `"future"` takes the goal from a random later step, `"final"` from the last.

    The other arguments are those of `ReplayBuffer`.
    """

    relabels = True
    _unsaved = ("compute_reward_fn", "_info_keys")
    _info_keys: Columns = None

    def __init__(
        self,
        size: int,
        compute_reward_fn: Callable[..., Any],
        horizon: int,
        future_k: float = 8,
        *,
        strategy: str = "future",
        **kwargs: Any,
    ) -> None:
        if not callable(compute_reward_fn):
            raise TypeError(f"compute_reward_fn must be a function, not {compute_reward_fn!r}.")
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be 'future' or 'final', not {strategy!r}.")
        self.compute_reward_fn = compute_reward_fn
        self.horizon = check_count("horizon", horizon)
        self.future_p = 1 - 1 / (check_number("future_k", future_k, 0) + 1)
        self.strategy = strategy
        super().__init__(check_count("size", size), **kwargs)

    def _after_load(self) -> None:
        super()._after_load()
        check_count("horizon", self.horizon)
        check_number("future_p", self.future_p, 0, 1)
        require(self.strategy in _STRATEGIES, "its strategy is unknown")

    def _write(self, rows: dict[str, Columns], ids: np.ndarray, lenient: bool) -> np.ndarray:
        for key in ("obs", "obs_next"):
            _check_goals(key, rows.get(key))
        return super()._write(rows, ids, lenient)

    def draw_goals(self, slots: np.ndarray) -> "Goals":
        """A goal for each of those slots: for most of them, one that was reached later."""
        _check_goals("obs", self._store.table.columns.get("obs"))
        self._check_new_infos()
        changed, goals = self._rng.random(len(slots)) < self.future_p, self._desired(slots)
        if changed.any():
            reached = self._achieved(self._goal_slots(slots[changed]))
            goals = goals.astype(np.result_type(goals, reached), copy=False)
            goals[changed] = reached
        return Goals(self, goals, changed)

    def relabel(self, slots: np.ndarray) -> dict[str, Columns]:
        """`obs`, the true `obs_next` and `rew` of those slots, most of them with a new goal."""
        goals = self.draw_goals(slots)
        seen = {"obs": self.gather(slots, "obs"), "obs_next": self.gather_next_obs(slots)}
        for obs in seen.values():
            goals.put_in(obs)
        return {**seen, "rew": goals.rewards(slots, 1)[0]}

    def check_rewards(self) -> None:
        """Compare the stored rewards with what the function gives for the stored goals.

        A function that the user chose may differ on purpose, and gets a warning. For the env's own
        it is a `ValueError`, unless it is one step, which may lie on a threshold.
        """
        slots = self.sample_indices(0)[:_CHECKED]
        stored, computed = self.gather(slots, "rew"), self._rewards(slots, self._desired(slots))
        if not len(wrong := np.unique(np.nonzero(~np.isclose(stored, computed, 1e-3, 1e-5))[0])):
            return
        message = (
            f"The env paid {stored[wrong[0]]} for a step for which hindsight computes "
            f"{computed[wrong[0]]}, so real and relabelled goals are rewarded differently. If a "
            "wrapper or preprocess_fn changes rewards, pass a compute_reward_fn that does the "
            "same. If it reads `info`: a key that only some steps have is 0 in all the others."
        )
        if isinstance(self.compute_reward_fn, EnvReward) and len(wrong) > 1:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)

    def _check_new_infos(self) -> None:
        """A key that first appears late is then in every stored info, which may change rewards."""
        keys = tree_map(lambda _: True, self._store.table.columns.get("info", {}))
        if self._info_keys not in (None, keys) and isinstance(self.compute_reward_fn, EnvReward):
            self.check_rewards()
        self._info_keys = keys

    def _goal_slots(self, slots: np.ndarray) -> np.ndarray:
        longest = int(self._store.rings[0, SIZE])
        later = self._store.windows(slots, 0, min(self.horizon, longest) - 1)
        if self.strategy == "final":
            return later[-1]
        steps = 1 + np.count_nonzero(later[1:] != later[:-1], axis=0)
        return later[self._rng.integers(steps), np.arange(len(slots))]

    def _desired(self, slots: np.ndarray) -> np.ndarray:
        return self._store.table.columns["obs"]["desired_goal"][slots]

    def _achieved(self, slots: np.ndarray) -> np.ndarray:
        return self._store.next_frames(slots)["achieved_goal"]

    def _rewards(self, slots: np.ndarray, goals: np.ndarray) -> np.ndarray:
        function, columns = self.compute_reward_fn, self._store.table.columns
        if not callable(function):
            raise TypeError(
                "Code is never saved: pass `compute_reward_fn=...` to load this buffer."
            )
        arguments = [self._achieved(slots), goals]
        if takes_info(function):
            arguments.append(Infos.of(take(columns.get("info", {}), slots), len(slots)))
        rewards = np.asarray(to_numpy(function(*arguments)), float)
        shape = (len(slots), *columns["rew"].shape[1:])
        if rewards.size != np.prod(shape):
            raise ValueError(
                f"compute_reward_fn returned shape {rewards.shape} for {len(slots)} goals; "
                f"it must return one reward per row, shape {shape}."
            )
        if not np.isfinite(rewards).all():
            raise NonFiniteError("compute_reward_fn returned a reward that is NaN or infinite.")
        return rewards.reshape(shape)

    def _read_sample(self, slots: np.ndarray) -> Batch:
        batch = self._read(slots)
        if len(slots):
            Batch.update(batch, self.relabel(slots))
        return batch

    def follow_goals(
        self, batch: Batch, slots: np.ndarray, gamma: float, n_step: int
    ) -> tuple[np.ndarray, "_GoalView"]:
        """Discounted n-step rewards under a sample's goals, and this buffer as seen with them."""
        shown = to_numpy(batch.obs.desired_goal)
        shown = shown if self.stack_num == 1 else shown[:, -1]
        goals = Goals(self, shown, (shown != self._desired(slots)).reshape(len(slots), -1).any(1))
        rewards = goals.rewards(slots, n_step)
        rewards[0] = to_numpy(batch.rew)
        last = self._store.windows(slots, 0, n_step - 1)[-1]
        return discounted_sum(rewards, gamma), _GoalView(goals, last)


@register
class HERVectorReplayBuffer(VectorReplayBuffer, HERReplayBuffer):
    """A hindsight buffer with one ring per env.

    Takes `total_size` and `buffer_num`, then the arguments of `HERReplayBuffer`.
    """


@register
class PrioritizedHERVectorReplayBuffer(HERVectorReplayBuffer, PrioritizedReplayBuffer):
    """A hindsight buffer that draws transitions by priority, and then their goals.

    Takes the arguments of `HERVectorReplayBuffer`, and as keywords those of
    `PrioritizedReplayBuffer`. A priority is for the goal that its transition last had.
    """


class Goals(NamedTuple):
    """A goal for each of n transitions or sequences. Rows are `[n]`, or `[time * n]`."""

    buffer: HERReplayBuffer
    values: np.ndarray
    changed: np.ndarray
    """Where it is not the stored goal."""

    def put_in(self, obs: Batch | dict[str, Columns]) -> None:
        """Replace `desired_goal`, in every frame of a stack."""
        old, new = obs["desired_goal"], self.values[self.changed]
        goals = obs["desired_goal"] = old.astype(np.result_type(old, new), order="C")
        grid = goals.reshape(-1, len(self.values), *old.shape[1:])
        grid[:, self.changed] = new if new.ndim == old.ndim else new[:, None]

    def rewards(self, slots: np.ndarray, n_step: int) -> np.ndarray:
        """`[n_step, row]`: the rewards from each slot on, and 0 past the end of its episode."""
        window, valid = self.buffer.windows(slots, 0, n_step - 1)
        rewards = self.buffer.gather(window, "rew")
        steps, rows = np.nonzero(valid & np.resize(self.changed, len(slots)))
        if len(rows):
            goals = self.values[rows % len(self.values)]
            rewards[steps, rows] = self.buffer._rewards(window[steps, rows], goals)
        rewards[~valid] = 0
        return rewards


class _GoalView:
    """What a target function gets in place of a hindsight buffer: rows with a sample's goals."""

    def __init__(self, goals: Goals, slots: np.ndarray) -> None:
        self._slots, self._rows = slots, goals.buffer[slots]
        self._rows.obs_next = goals.buffer.gather_next_obs(slots)
        goals.put_in(self._rows.obs)
        goals.put_in(self._rows.obs_next)

    def __getitem__(self, slots: np.ndarray) -> Batch:
        if not np.array_equal(slots, self._slots):
            raise IndexError(
                "With hindsight, target_q_fn may read only the slots that it is given."
            )
        return self._rows

    def gather(self, slots: np.ndarray, key: str) -> Columns:
        return to_columns(self[slots][key])

    def gather_next_obs(self, slots: np.ndarray) -> Columns:
        return self.gather(slots, "obs_next")

    def __getattr__(self, key: str) -> Any:
        raise AttributeError(
            f"With hindsight, target_q_fn cannot use buffer.{key}, which has the stored goals. "
            "Read buffer[indices], which has those of the sample."
        )


def _check_goals(name: str, obs: Columns) -> None:
    if type(obs) is not dict or not all(isinstance(obs.get(k), np.ndarray) for k in _GOAL_KEYS):
        raise ValueError(f"Hindsight needs {name!r} to be a dict with the arrays {_GOAL_KEYS}.")
    achieved, desired = (obs[key].shape[1:] for key in _GOAL_KEYS)
    if achieved != desired:
        raise ValueError(
            f"In {name!r}, achieved_goal has shape {achieved}, desired_goal {desired}."
        )
